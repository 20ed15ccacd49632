"""Tells what the demo does and what the controllers did, and fails if a claim does not hold."""

import asyncio
import itertools
import re
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple

import click
import structlog
from rich.console import Console
from rich.text import Text

from controllerkit._text import describe, printable
from controllerkit.controller import Context, Controller, Requeue
from controllerkit.errors import Error
from controllerkit.objects import Key
from controllerkit.testing import FaultProxy, Request

PATIENCE_SECONDS = 60.0
_READING_SECONDS = 0.9
_POLL_SECONDS = 0.03
_LULL_SECONDS = 0.15


class _Run(NamedTuple):
    """One reconcile. `outcome` is empty if it did nothing."""

    key: str
    cause: str
    outcome: str
    failed: bool = False


class Narrator:
    """Reconciles only leave a note here. The story's task prints, so it meets a closed pipe."""

    def __init__(self, console: Console) -> None:
        self.checks = 0
        self._console = console
        self._runs: list[_Run] = []
        self._running = 0
        self._ended = 0.0
        self._steps = itertools.count(1)

    def say(self, *parts: str | tuple[str, str]) -> None:
        with self._console.capture() as captured:
            self._console.print(Text.assemble(*parts))
        click.echo(captured.get(), nl=False, color=True)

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
            if await holds() and not self._running and monotonic() - self._ended > _LULL_SECONDS:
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

    def follow(self, controller: Controller, effect: FaultProxy | str) -> Controller:
        """Note each run, with the requests that a proxy saw meanwhile or else with a text."""
        reconcile = controller.reconcile
        requests = [] if isinstance(effect, str) else effect.requests

        async def noted(key: Key, ctx: Context) -> Requeue | None:
            fields, first = structlog.get_context(ctx.log), len(requests)
            # "add of v1/Secret demo/keys" becomes "add of Secret".
            cause = re.sub(r" \S+/(\w+) \S+$", r" \1", fields["woken_by"])
            if fields["attempt"] > 1:
                cause += f", attempt {fields['attempt']}"
            name = f"{controller.name.partition('.')[0].lower()}/{key.name}"
            self._running += 1
            try:
                result: Requeue | None = await reconcile(key, ctx)
            except Exception as error:
                sent = requests[first:]
                refused = any(map(_refusal, sent))
                outcome = _summary(sent) if refused else printable(describe(error))
                self._runs.append(_Run(name, cause, outcome, failed=True))
                raise
            finally:
                self._running, self._ended = self._running - 1, monotonic()
            outcome = effect if isinstance(effect, str) else _summary(requests[first:])
            self._runs.append(_Run(name, cause, outcome))
            return result

        controller.reconcile = noted
        return controller

    def _tell_runs(self, *, idle_too: bool) -> None:
        """Equal runs in a row share a line, so idle ones wait to see if more follow."""
        count = len(self._runs)
        while not idle_too and count and not self._runs[count - 1].outcome:
            count -= 1
        told, self._runs = self._runs[:count], self._runs[count:]
        for run, same in itertools.groupby(told):
            times = len(list(same))
            cause = f"{run.cause} (x{times})" if times > 1 else run.cause
            idle = not run.outcome
            self.say(
                ("   ✗ ", "bold red") if run.failed else ("   → ", "dim" if idle else "cyan"),
                (f"{run.key:<18} ", "dim" if idle else "cyan"),
                (f"{cause:<25} ", "dim" if idle else ""),
                ("no request", "dim") if idle else (run.outcome, "red" if run.failed else "yellow"),
            )


def _refusal(request: Request) -> str:
    return f": HTTP {request.status}" if (request.status or 0) >= 400 else ""


def _summary(requests: list[Request]) -> str:
    words = []
    for request in requests:
        if request.resource:
            applied = "apply-patch" in request.headers.get("content-type", "")
            verb = "apply" if applied else request.verb
            words.append(f"{verb} {request.subresource or request.resource}{_refusal(request)}")
    return printable(", ".join(words))
