import asyncio

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import controllerkit as ck
from controllerkit.controller.loop.tracing import traced
from tests.support import eventually


def test_without_a_provider_the_call_is_left_as_it_is():
    assert traced("jobs", print) is print


async def test_each_run_is_a_span_and_the_parent_of_the_users_own(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)

    async def reconcile(key):
        if key == "broken":
            raise OSError("down")
        if key == "hangs":
            await asyncio.Event().wait()
        with provider.get_tracer("mine").start_as_current_span("step"):
            return ck.Requeue(after=600)

    jobs = ck.Reconciler("jobs", reconcile, workers=1, max_retries=0, timeout=0.05)
    for key in ("good", "broken", "hangs"):
        jobs.enqueue(key)
    async with ck.Manager(jobs):
        await eventually(lambda: len(exporter.get_finished_spans()) == 4)
    step, good, broken, hangs = exporter.get_finished_spans()
    assert (good.name, good.parent, step.parent) == ("reconcile jobs", None, good.context)
    assert good.attributes["controllerkit.key"] == "good"
    assert good.attributes["controllerkit.requeue_after"] == 600
    assert good.status.is_ok
    assert (broken.status.description, hangs.status.description) == ("OSError: down", "cancelled")
