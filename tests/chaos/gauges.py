"""Watches the process itself: its levels of tasks, sockets and memory, and what it logs."""

import asyncio
import ctypes
import gc
import linecache
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import psutil
import structlog

from controllerkit.testing import FaultProxy
from tests.chaos.world import Levels, Report

# Idle connections stay in the client's pool for a while, and error paths load modules late.
SLACK = Levels(tasks=0, sockets=24, blocks=30_000, rss=40_000_000)


class Gauges:
    """Holds each reading against the first, which is taken after one storm has warmed things up."""

    def __init__(self, proxy: FaultProxy, report: Report, patience: float) -> None:
        self._proxy, self._report, self._patience = proxy, report, patience
        self._limits: Levels | None = None
        self._first_tasks: Counter[str] = Counter()

    async def check(self) -> None:
        deadline = time.monotonic() + self._patience
        levels = self._read()
        limits = self._limits or _plus_slack(levels)
        self._first_tasks = self._first_tasks or _tasks()
        while _over(levels, limits) and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
            levels = self._read()
        self._report.levels.append(levels)
        for name in _over(levels, limits):
            first, now = getattr(self._report.levels[0], name), getattr(levels, name)
            more = f", by {dict(_tasks() - self._first_tasks)}" if name == "tasks" else ""
            self._report.found("level", name, f"rose from {first} to {now}{more}")
            limits = limits._replace(**{name: getattr(_plus_slack(levels), name)})
        self._limits = limits

    def _read(self) -> Levels:
        """The proxy's tasks, sockets and record of requests are not the product's."""
        self._proxy.requests.clear()
        linecache.clearcache()  # Python keeps the source of each file that a traceback has shown.
        gc.collect()
        _return_free_memory()
        process, port = psutil.Process(), urlsplit(self._proxy.server).port
        return Levels(
            tasks=_tasks().total(),
            sockets=sum(c.raddr[1:] == (port,) for c in process.net_connections("tcp4")),
            blocks=sys.getallocatedblocks(),
            rss=process.memory_info().rss,
        )


def _return_free_memory() -> None:
    """glibc keeps freed pages, so the resident size would show the worst storm so far."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _plus_slack(levels: Levels) -> Levels:
    return Levels(*map(sum, zip(levels, SLACK, strict=True)))


def _over(levels: Levels, limits: Levels) -> list[str]:
    return [name for name in Levels._fields if getattr(levels, name) > getattr(limits, name)]


def _tasks() -> Counter[str]:
    ours = (task for task in asyncio.all_tasks() if not _is_the_proxys(task))
    return Counter(task.get_coro().__qualname__ for task in ours)


def _is_the_proxys(task: asyncio.Task[Any]) -> bool:
    step: Any = task.get_coro()
    while frame := getattr(step, "cr_frame", None):
        if frame.f_globals["__name__"].startswith(
            ("controllerkit.testing.", "tests.chaos.balancer")
        ):
            return True
        step = step.cr_await
    return False


@contextmanager
def listening(report: Report) -> Iterator[deque[str]]:
    """Keep the last log lines, and report each crash that was only logged."""
    lines: deque[str] = deque(maxlen=40)
    seen: set[str] = set()

    def crashed(event: str, detail: str) -> None:
        if (identity := event + detail.rpartition("\n")[2][:40]) not in seen:
            seen.add(identity)
            report.found("crash", event, detail)

    def hear(_: object, level: str, fields: Any) -> str:
        trace = fields.pop("exception", None)
        if trace and "the reconcile ran longer than" not in trace:
            crashed(fields["event"], trace)
        if "bad luck" not in fields.get("error", ""):
            lines.append(f"{time.strftime('%T')} {level} {fields}")
        raise structlog.DropEvent

    loop = asyncio.get_running_loop()
    handler, config = loop.get_exception_handler(), structlog.get_config()
    loop.set_exception_handler(lambda _, context: crashed(context["message"], repr(context)))
    structlog.configure(processors=[hear])
    try:
        yield lines
    finally:
        structlog.configure(**config)
        loop.set_exception_handler(handler)
