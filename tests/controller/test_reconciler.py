"""Reconcilers need no cluster, so these run on virtual time."""

import asyncio
import itertools
import threading

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.queue import ExponentialBackoff
from tests.support import eventually, virtual_time

SECONDS = ExponentialBackoff(1, 100, jitter=0)


def now():
    return round(asyncio.get_running_loop().time(), 3)


def gaps(times):
    return [round(later - earlier, 2) for earlier, later in itertools.pairwise(times)]


async def run_for(seconds, reconcile, keys=("a",), **options):
    reconciler = ck.Reconciler("test", reconcile, rate_limiter=SECONDS, **options)
    for key in keys:
        reconciler.enqueue(key)
    async with ck.Manager(reconciler):
        await asyncio.sleep(seconds)


@virtual_time
async def test_workers_run_that_many_keys_at_once():
    active, most, done = set(), 0, []

    async def reconcile(key):
        nonlocal most
        active.add(key)
        most = max(most, len(active))
        await asyncio.sleep(1)
        active.remove(key)
        done.append(key)

    await run_for(100, reconcile, range(20), workers=3)
    assert (most, sorted(done)) == (3, list(range(20)))


@virtual_time
async def test_error_is_retried_with_backoff_and_success_resets_it():
    times = []

    async def reconcile(key):
        times.append(now())
        if len(times) == 4:
            return ck.Requeue(after=30)
        if len(times) < 6:
            raise OSError("not yet")
        return None

    await run_for(1000, reconcile)
    assert gaps(times) == [1, 2, 4, 30, 1]


@pytest.mark.parametrize(("error", "runs"), [(OSError("no"), 3), (ck.PermanentError("no"), 1)])
@virtual_time
async def test_giving_up_calls_on_give_up_once(error, runs):
    seen, given_up = [], []

    async def reconcile(key):
        seen.append(key)
        raise error

    await run_for(1000, reconcile, max_retries=2, on_give_up=lambda *args: given_up.append(args))
    assert (len(seen), given_up) == (runs, [("a", error)])


@virtual_time
async def test_timeout_cancels_a_reconcile_that_never_returns():
    starts, cleaned = [], []

    async def reconcile(key):
        starts.append(now())
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(1)
            cleaned.append(key)

    await run_for(1000, reconcile, timeout=10, max_retries=1)
    assert (gaps(starts), cleaned) == ([12], ["a", "a"])


async def test_reconcile_that_never_returns_is_reported_with_where_it_waits(timings):
    timings(stuck=0.02)

    async def waits_for_ever(key):
        await asyncio.Event().wait()

    reconciler = ck.Reconciler("test", waits_for_ever)
    reconciler.enqueue("a")
    with capture_logs() as logs:
        async with ck.Manager(reconciler, drain_timeout=0):
            await eventually(lambda: logs)
    assert logs[0]["key"] == "a"
    assert "waits_for_ever" in logs[0]["at"][0]


@virtual_time
async def test_cancelled_error_that_leaks_from_a_callback_is_an_ordinary_failure():
    seen = []

    async def reconcile(key):
        seen.append(key)
        if len(seen) < 3:
            raise asyncio.CancelledError

    await run_for(100, reconcile, workers=1)
    assert seen == ["a"] * 3


@virtual_time
async def test_wrong_return_value_is_reported():
    async def reconcile(key):
        return 30

    with capture_logs() as logs:
        await run_for(100, reconcile)
    assert [line["error"] for line in logs] == [
        "PermanentError: a reconcile returns None or Requeue, not int"
    ]


@virtual_time
async def test_failure_is_logged_with_its_place_and_without_local_variables(capsys):
    async def reconcile(key):
        password = "".join(["hun", "ter2"])
        raise OSError(len(password))

    await run_for(2, reconcile)
    output = capsys.readouterr().out
    assert output.count("in reconcile") == 1
    assert "attempt=2" in output
    assert "hunter2" not in output


async def test_callbacks_that_never_wait_leave_timers_their_turns():
    runs = 0

    async def reconcile(key):
        nonlocal runs
        runs += 1
        return ck.Requeue() if runs < 1_000_000 else None

    await run_for(0.01, reconcile)
    assert 0 < runs < 1_000_000


async def test_plain_function_runs_in_a_thread_and_keys_come_from_any_thread():
    threads = {}
    reconciler = ck.Reconciler("test", lambda key: threads.update({key: threading.get_ident()}))
    await asyncio.to_thread(reconciler.enqueue, "before")
    async with ck.Manager(reconciler):
        await asyncio.to_thread(reconciler.enqueue, "during")
        await asyncio.to_thread(reconciler.enqueue_after, "later", 0.01)
        await eventually(lambda: len(threads) == 3)
    assert threading.get_ident() not in threads.values()


async def test_thread_that_outlasts_its_timeout_keeps_its_key():
    release, entered = threading.Event(), []

    def reconcile(key):
        entered.append(key)
        if key == "slow":
            release.wait(30)

    reconciler = ck.Reconciler("test", reconcile, timeout=0.01)
    reconciler.enqueue("slow")
    async with ck.Manager(reconciler):
        reconciler.enqueue_after("marker", 0.2)
        await eventually(lambda: "marker" in entered)
        assert entered.count("slow") == 1
        release.set()
        await eventually(lambda: entered.count("slow") > 1)


async def no_key(): ...
async def three(key, ctx, extra): ...
async def good(key): ...
def sync_with_context(key, ctx): ...


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ck.Reconciler("a", good, workers=0), "workers must be at least 1"),
        (lambda: ck.Reconciler("a", good, timeout=0), "timeout must be a positive"),
        (lambda: ck.Reconciler("", good), "a name is"),
        (lambda: ck.Reconciler("a", no_key), r"reconcile\(key\) or reconcile\(key, ctx\).*is \(\)"),
        (lambda: ck.Reconciler("a", three), r"is \(key, ctx, extra\)"),
        (lambda: ck.Reconciler("a", "good"), "it is a str"),
        (lambda: ck.Controller("pods", good, when=good), r"when\(old, new\)"),
        (lambda: ck.Controller("pods", good, owns="services"), r"owns=\[...\]"),
        (lambda: ck.Controller("pods", good, options={"labels": "a"}), "must be a ListOptions"),
        (lambda: ck.Controller("pods", good, rbac=[{"verbs": "get"}]), "an rbac rule is like"),
        (lambda: ck.Finalizer("clean up", sync_with_context), "example.com/cleanup"),
        (lambda: ck.Requeue(after=-1), "0 or more"),
        (lambda: ck.Manager(*(ck.Controller("pods", good) for _ in "ab")), 'named "pods"'),
        (lambda: ck.Manager([ck.Controller("pods", good)]), "not list"),
        (lambda: ck.Manager(namespaces=[]), "at least one"),
    ],
)
def test_bad_arguments_are_refused_at_once_with_their_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
