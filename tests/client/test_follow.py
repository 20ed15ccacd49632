"""A followed log goes on while its container runs, against a mock that reads like a kubelet."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

import controllerkit as ck
from controllerkit._backoff import Backoff

START = datetime(2026, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def short_pauses(timings):
    timings(log_backoff=Backoff(0.001, 2))


class Container:
    """Each followed stream gets some more of `future`, and ends early in one way or another."""

    def __init__(self, server, rng, past, future, fate="terminated"):
        self.rng, self.log, self.future, self.fate = rng, past, future, fate
        self.is_over, self.may_get_pod, self.has_answered = False, True, False
        server.handler = self.handle

    def pod(self):
        state = "terminated" if self.is_over and self.fate == "terminated" else "running"
        restarts = int(self.is_over and self.fate == "restarted")
        status = {"name": "main", "restartCount": restarts, "state": {state: {}}}
        return {"metadata": {"uid": "1"}, "status": {"containerStatuses": [status]}}

    async def handle(self, request):
        query, rng = request.query, self.rng
        if not request.path.endswith("/log"):
            return web.json_response(self.pod(), status=200 if self.may_get_pod else 403)
        lines = list(self.log)
        if self.is_over and self.fate == "restarted" and "previous" not in query:
            lines = [(START + timedelta(days=1), "of the next container")]
        if "tailLines" in query:
            lines = lines[max(0, len(lines) - int(query["tailLines"])) :]
        known = len(lines)
        if "follow" in query:
            count = rng.randint(1, 6)
            lines += self.future[:count]
            self.log += self.future[:count]
            del self.future[:count]
            self.is_over = not self.future
        since = datetime.fromisoformat(query.get("sinceTime", START.isoformat()))
        assert query["timestamps"] == "true" and not since.microsecond
        sent = [f"{when.isoformat()} {text}\n" * (when >= since) for when, text in lines]
        body = "".join(sent).encode()
        if "follow" not in query or not self.may_get_pod:
            return web.Response(body=body)
        least = len("".join(sent[:known]))
        return web.Response(body=body[: rng.randint(least, len(body))])


def random_log(rng):
    """Lines repeat, share their times, and are slightly out of order."""
    when, lines = START + timedelta(seconds=5), []
    for at in range(40):
        when += timedelta(seconds=rng.choice([0, 0, 0.001, 0.4, 3]))
        early = timedelta(milliseconds=rng.choice([0, 0, 2]) if at > 20 else 0)
        lines.append((when - early, rng.choice(["tick", "tick", "", f"line {at}"])))
    return lines


@pytest.mark.parametrize("seed", range(24))
async def test_no_line_is_lost_or_repeated_wherever_streams_end(server, seed):
    rng = random.Random(seed)
    lines, tail = random_log(rng), [None, 0, 3][seed % 3]
    Container(server, rng, lines[:10], lines[10:], rng.choice(["terminated", "restarted"]))
    async with server.client() as client:
        got = [each async for each in client.logs("db", follow=True, tail=tail, timestamps=True)]
    wanted = lines if tail is None else lines[10 - tail :]
    assert got == [f"{when.isoformat()} {text}" for when, text in wanted]


async def test_follow_needs_no_right_to_get_the_pod(server):
    lines = random_log(rng := random.Random(0))
    Container(server, rng, [], list(lines)).may_get_pod = False
    async with server.client() as client:
        assert [each async for each in client.logs("db", follow=True)] == [t for _, t in lines]


@pytest.mark.parametrize("trouble", ["cut", "refused", "empty"])
async def test_follow_outlasts_a_fault_but_raises_if_it_stays(server, trouble):
    lines = random_log(rng := random.Random(0))
    container, faults = Container(server, rng, lines[:1], lines[1:]), []

    async def handle(request):
        if not (faults and request.path.endswith("/log")):
            return await container.handle(request)
        faults.pop()
        if trouble == "cut":
            request.transport.abort()
        return web.Response(status=500 if trouble == "refused" else 200)

    server.handler, got = handle, []
    async with server.client(timeout=1) as client:
        with pytest.raises(ck.Error, match=r"cannot read the log|no answer"):
            async for line in client.logs("db", follow=True):
                got.append(line)
                faults += [None] * {1: 2, 20: 10_000}.get(len(got), 0)
    assert len(got) >= 20 and got == [text for _, text in lines[: len(got)]]


@pytest.mark.parametrize(
    ("since", "cause"), [(datetime(2026, 1, 1), "time zone"), (0, "since"), ("1h", "since")]
)
async def test_bad_since_is_named(server, since, cause):
    async with server.client() as client:
        with pytest.raises((ValueError, TypeError), match=cause):
            await anext(client.logs("db", since=since))
