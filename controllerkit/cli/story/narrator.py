"""Tells what the demo does and what the controllers did, and fails if a claim does not hold."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic

from rich.console import Console

from controllerkit.cli.common import say
from controllerkit.cli.trace import Line, line_of
from controllerkit.controller import Controller, RunReport, reporting, wrapping_runs
from controllerkit.errors import Error
from controllerkit.manager import Manager, snapshot_of

PATIENCE_SECONDS = 60.0
_READING_SECONDS = 0.9
_POLL_SECONDS = 0.03
_LULL_SECONDS = 0.15


class Narrator:
    """Collects reconciles and prints them from the demo's own task, so a closed pipe ends that."""

    def __init__(self, console: Console) -> None:
        self.checks = 0
        self._console = console
        self._manager: Manager | None = None
        self._lines: list[Line] = []
        self._effects: dict[str, str] = {}
        self._ended = 0.0
        self._steps = itertools.count(1)

    def say(self, *parts: str | tuple[str, str]) -> None:
        say(self._console, *parts)

    def act(self, title: str, subtitle: str) -> None:
        self.say("\n", (title, "bold magenta"), (f"  {subtitle}", "dim"))

    async def step(self, text: str) -> None:
        if self._console.is_terminal:
            await asyncio.sleep(_READING_SECONDS)
        self._tell_runs(idle_too=True)
        self.say("\n", (f"{next(self._steps)}. {text}", "bold"))

    async def expect(self, claim: str, holds: Callable[[], Awaitable[object]]) -> None:
        """Show reconciles until the claim holds and they have come to a lull.

        `settle` would list every kind again, and the story is about which requests are sent.
        """
        deadline = monotonic() + PATIENCE_SECONDS
        while monotonic() < deadline:
            if await holds() and self._in_lull():
                break
            await asyncio.sleep(_POLL_SECONDS)
            self._tell_runs(idle_too=False)
        self._tell_runs(idle_too=True)
        self.check(claim, await holds())

    def check(self, claim: str, holds: object) -> None:
        if not holds:
            raise Error(f"the demo went wrong; this is not so: {claim}")
        self.checks += 1
        self.say(("   ✓ ", "bold green"), (claim, "green"))

    @asynccontextmanager
    async def following(self, manager: Manager) -> AsyncIterator[None]:
        """Run the manager, and note each of its reconciles."""
        home = manager.namespaces[0] if manager.namespaces else None

        def note(report: RunReport) -> None:
            line = line_of(report, home)
            if report.controller in self._effects and line.idle:
                line = line._replace(writes=self._effects[report.controller])
            self._lines.append(line)
            self._ended = monotonic()

        with wrapping_runs(reporting(note)):
            async with manager as self._manager:
                yield

    def label(self, controller: Controller, effect: str) -> Controller:
        """Say what each run of this controller does outside the cluster."""
        self._effects[controller.name] = effect
        return controller

    def _in_lull(self) -> bool:
        controllers = snapshot_of(self._manager).controllers if self._manager else []
        running = any(each.runs for each in controllers)
        return not running and monotonic() - self._ended > _LULL_SECONDS

    def _tell_runs(self, *, idle_too: bool) -> None:
        """Print the collected runs. Repeats share a line, so trailing idle ones may be held."""
        count = len(self._lines)
        while not idle_too and count and self._lines[count - 1].idle:
            count -= 1
        told, self._lines = self._lines[:count], self._lines[count:]
        for line, same in itertools.groupby(told):
            if (times := len(list(same))) > 1:
                line = line._replace(cause=f"{line.cause} (x{times})")
            self.say("   ", *line.parts())
