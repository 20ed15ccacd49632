"""An OpenTelemetry span for each run, if the program has set up a tracer provider."""

import asyncio
import sys
import traceback
from collections.abc import Callable
from typing import Any

from controllerkit._masking import mask, text_of
from controllerkit._text import describe
from controllerkit.controller.loop.run import Requeue, current_run, not_ready


def traced(name: str, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the call of a reconcile. With tracing off this is `call` itself, and imports nothing."""
    if "opentelemetry.trace" not in sys.modules:
        return call
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return call
    tracer = provider.get_tracer("controllerkit")

    async def in_span(key: Any) -> Any:
        run = current_run.get()
        assert run is not None
        attributes = {f"controllerkit.{field}": value for field, value in run.log_fields().items()}
        # The SDK would record an error's text as it is, with any Secret in it.
        with tracer.start_as_current_span(
            f"reconcile {name}",
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                result = await call(key)
            except asyncio.CancelledError:
                # A timeout arrives as this.
                span.set_status(trace.StatusCode.ERROR, "cancelled")
                raise
            except Exception as error:
                if (wait := not_ready(error, cleaning=run.cleaning)) is None:
                    stack = mask("".join(traceback.format_exception(error)))
                    texts = {"exception.message": text_of(error), "exception.stacktrace": stack}
                    span.record_exception(error, texts)
                    span.set_status(trace.StatusCode.ERROR, describe(error))
                    raise
                span.set_attribute("controllerkit.waiting_for", wait.reason)
                raise
            else:
                if isinstance(result, Requeue):
                    after = run.delay_of(result)
                    span.set_attribute("controllerkit.requeue_after", float(after))
                return result

    return in_span
