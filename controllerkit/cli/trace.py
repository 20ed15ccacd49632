"""One line for each reconcile: its key, what woke it, and what it wrote."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Literal, NamedTuple

from controllerkit._masking import mask
from controllerkit._text import abridged, describe, printable
from controllerkit.cli.common import console, say
from controllerkit.controller import (
    ObjectChange,
    Requeue,
    RunReport,
    reporting,
    wrapping_runs,
)
from controllerkit.errors import Error
from controllerkit.manager import Manager
from controllerkit.objects import Key

if TYPE_CHECKING:
    from rich.console import Console

_GROUPS_OF_WRITES = 8
_LONGEST_ENDING = 300


class Line(NamedTuple):
    """`writes` and `ending` are empty for a run that wrote nothing and simply returned."""

    key: str
    cause: str
    writes: str
    ending: str
    state: Literal["done", "waiting", "failed"]

    @property
    def idle(self) -> bool:
        return not (self.writes or self.ending)

    def parts(self) -> list[tuple[str, str]]:
        """The line's pieces of text, each with its style."""
        idle, failed = self.idle, self.state == "failed"
        parts = [
            ("✗ ", "bold red") if failed else ("→ ", "dim" if idle else "cyan"),
            (f"{self.key:<18} ", "dim" if idle else "cyan"),
            (f"{self.cause:<25} ", "dim" if idle else ""),
            ("no write", "dim") if idle else (self.writes, "yellow"),
        ]
        if self.ending:
            style = {"done": "dim", "waiting": "magenta", "failed": "red"}[self.state]
            parts.append((f"; {self.ending}" if self.writes else self.ending, style))
        return parts


def line_of(report: RunReport, home: str | None = None) -> Line:
    """The namespace `home` is left out, and so is the name of an object that has the key's."""
    key = report.key
    name = key.name if isinstance(key, Key) and key.namespace == home else str(key)
    if report.cluster is not None:
        name += f" in {report.cluster}"
    cause = str(report.cause)
    if isinstance(change := report.cause, ObjectChange):
        cause = f"{change.verb} of {change.kind.rpartition('/')[2]}{_other(change.key, key)}"
    if report.attempt > 1:
        cause += f", attempt {report.attempt}"
    ending = mask(_ending(report))
    if len(ending) > _LONGEST_ENDING:
        ending = f"{ending[:_LONGEST_ENDING]}..."
    return Line(
        printable(f"{report.controller.partition('.')[0].lower()}/{name}"),
        printable(cause),
        printable(mask(_writes(report))),
        printable(ending),
        "failed" if report.error else "waiting" if report.waiting else "done",
    )


@asynccontextmanager
async def traced(
    target: AbstractAsyncContextManager[Manager], home: str | None = None
) -> AsyncIterator[Manager]:
    """Enter `target`, and print the runs of its manager."""
    out = console()

    def show(report: RunReport) -> None:
        # A reader that has gone away must not fail the operator's reconciles.
        with suppress(OSError):
            say_with_time(out, *line_of(report, home).parts(), crop=bool(report.waiting))

    with wrapping_runs(reporting(show)):
        async with target as manager:
            yield manager


def say_with_time(out: "Console", *parts: tuple[str, str], crop: bool = False) -> None:
    say(out, (time.strftime("%H:%M:%S "), "dim"), *parts, crop=crop)


def _other(other: Key, key: object) -> str:
    """How to name `other` on the line of `key`."""
    if not isinstance(key, Key) or other.namespace not in ("", key.namespace):
        return f" {other}"
    return "" if other.name == key.name else f" {other.name}"


def _writes(report: RunReport) -> str:
    groups: dict[str, dict[str, None]] = {}
    for reply in report.writes:
        write, name = reply.write, _other(reply.key, report.key)
        what = write.resource.gvk.kind
        if write.subresource:
            what = f"{write.subresource} of {what}" if name else write.subresource
        groups.setdefault(f"{write.verb} {what}", {})[name] = None
    words = [
        f"{what} (x{len(names)})" if len(names) > 1 else what + next(iter(names))
        for what, names in groups.items()
    ]
    return ", ".join(abridged(words, _GROUPS_OF_WRITES))


def _ending(report: RunReport) -> str:
    if isinstance(report.error, asyncio.CancelledError):
        return "cancelled or timed out"
    if report.error is not None:
        return str(report.error) if isinstance(report.error, Error) else describe(report.error)
    if report.waiting is not None:
        return f"waits: {report.waiting}"
    if isinstance(report.result, Requeue):
        if (moment := report.result.at) is not None:
            return f"again at {moment.isoformat(' ', 'seconds')}"
        return f"again in {report.result.after:.4g} s"
    return ""
