"""No verdict depends on the speed of the machine. Each test makes one thing slow on purpose."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.queue import ExponentialBackoff
from controllerkit.testing import CheckFailed, check
from controllerkit.testing._check import stage, tap
from tests.check import bugs
from tests.check.parts import App, app, config, operator, secret


async def test_a_retry_that_comes_due_while_the_state_is_read_still_runs(plane):
    failures = []

    async def act(app, ctx):
        failures.append(None)
        with suppress(ck.AlreadyExists):
            await ctx.client.create(config("settings"))
        failures.clear()

    async def probe():
        await asyncio.sleep(0.4 * bool(failures))

    make = partial(operator, act, rate_limiter=ExponentialBackoff(0.3))
    report = await check(make, app(), probe=probe, only="lost", control_plane=plane)
    assert report.trials == ["lost:1:1"]


async def test_an_operator_that_polls_faster_than_it_runs_comes_to_rest(plane):
    async def act(app, ctx):
        await asyncio.sleep(0.03)
        await ctx.apply(config(app.metadata.name), owner=app)
        return ck.Requeue(after=0.02)

    other = App(metadata=ck.ObjectMeta(name="other"), spec=app().spec)
    report = await check(partial(operator, act), [app(), other], only="crash", control_plane=plane)
    assert report.trials == ["crash:1:1", "crash:1:2"]


async def test_a_run_that_waits_for_the_requeue_of_another_key_ends(plane):
    def make():
        polls, is_done = [], asyncio.Event()

        async def act(app, ctx):
            if app.metadata.name == "demo":
                await is_done.wait()
            elif not polls:
                polls.append(None)
                return ck.Requeue(after=0.5)
            is_done.set()
            return None

        return operator(act, workers=2)

    other = App(metadata=ck.ObjectMeta(name="other"), spec=app().spec)
    await check(make, [app(), other], only="restart", skip="restart", control_plane=plane)


async def test_a_cache_stays_stale_for_a_slow_run(plane):
    async def act(app, ctx):
        await asyncio.sleep(0.3)
        wanted = config(app.metadata.name, tls=bool(await ctx.get(Secret, "tls")))
        await ctx.create_if_missing(wanted, owner=app)

    make, step = partial(operator, act, reads=[Secret]), [secret("tls", a="b"), app()]
    with pytest.raises(CheckFailed, match='tls is "False"'):
        await check(make, step, only="stale:1:Secret", control_plane=plane)


async def test_a_watch_that_is_late_is_not_taken_for_the_operators_fault(plane, monkeypatch):
    monkeypatch.setattr(tap._Lagging, "read", lambda self: asyncio.Future())
    monkeypatch.setattr(stage, "_CATCH_UP_SECONDS", 0)
    make = partial(bugs.skipped_once_the_generation_is_observed, False)
    assert (await check(make, app(), only="remove", control_plane=plane)).trials == ["remove:1:1"]


async def test_a_duration_in_the_status_is_no_finding_if_a_restart_is_slow(plane):
    began = {}

    async def act(app, ctx):
        await ctx.apply(config(app.metadata.name), owner=app)
        async with ctx.status(app) as status:
            since = began.setdefault(app.metadata.uid, time.monotonic())
            status.notes["age"] = int(time.monotonic() - since)

    async def cleanup(app, ctx):
        began.clear()

    def make():
        time.sleep(bool(began))
        return operator(act, owns=[ConfigMap], cleanup=cleanup, when=ck.generation_changed)

    report = await check(make, app(), only="restart", control_plane=plane)
    assert "App: status.notes.age" in report.not_compared
