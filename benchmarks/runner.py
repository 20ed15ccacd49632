"""Runs benchmarks: the contenders take turns, and one that fails does not stop the others."""

import compileall
import contextlib
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path

import aiohttp

import controllerkit
from benchmarks import machine
from benchmarks.cluster import Cluster
from benchmarks.model import Benchmark, Failed
from benchmarks.peers import Unavailable
from benchmarks.results import Invocation, Outcome, Results, Series
from benchmarks.rig import ROOT, Options, Rig

Connect = Callable[[], contextlib.AbstractAsyncContextManager[Cluster]]


class Runner:
    """Runs those contenders that are `chosen`. `connect` is called on first need."""

    def __init__(
        self, options: Options, chosen: Collection[str], connect: Connect, command: str
    ) -> None:
        self._options = options
        self._chosen = chosen
        self._connect = connect
        self._cluster: Cluster | None = None
        now = datetime.now(UTC)
        self._id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        self._invocation = Invocation(
            command, f"{now:%Y-%m-%d}", machine.hardware(), machine.own_versions()
        )

    async def run(self, benchmarks: Sequence[Benchmark], emit: Callable[[Results], None]) -> None:
        """Give each benchmark's results to `emit` as soon as they are whole."""
        # pip compiled the peers when it installed them.
        for folder in (Path(controllerkit.__file__).parent, ROOT / "benchmarks", ROOT / "examples"):
            compileall.compile_dir(folder, quiet=2)
        async with contextlib.AsyncExitStack() as stack:
            shared = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmarks-")))
            programs = {each.name: self._programs(each) for each in benchmarks}
            plane = await stack.enter_async_context(contextlib.AsyncExitStack())
            for benchmark in benchmarks:
                if not programs[benchmark.name]:
                    continue
                if benchmark.needs_cluster and (self._cluster is None or benchmark.fresh_cluster):
                    await plane.aclose()
                    self._cluster = await plane.enter_async_context(self._connect())
                    self._invocation.versions |= await machine.cluster_versions(self._cluster)
                outcome = await self._measure(benchmark, programs[benchmark.name], shared)
                emit(Results({self._id: self._invocation}, {benchmark.name: outcome}))

    def _programs(self, benchmark: Benchmark) -> dict[str, str | Path]:
        """The program, or the interpreter, of each contender that can run."""
        found: dict[str, str | Path] = {}
        for name, contender in benchmark.contenders.items():
            if name not in self._chosen:
                continue
            try:
                if (peer := contender.peer) is None:
                    found[name] = sys.executable
                else:
                    found[name] = peer.program()
                    self._invocation.versions[peer.name] = peer.versions()
            except Unavailable as error:
                print(f"Leaving {name} out of {benchmark.name}: {error}", file=sys.stderr)
        return found

    async def _measure(
        self, benchmark: Benchmark, programs: dict[str, str | Path], shared: Path
    ) -> Outcome:
        options, names = self._options, list(programs)
        settings = benchmark.scaled(options.scale)
        if benchmark.name == "queue":
            settings |= options.queue
        outcome = Outcome(settings, {name: Series(self._id) for name in names})
        cluster = self._cluster if benchmark.needs_cluster else None
        for run in range(options.runs_of.get(benchmark.name, options.runs)):
            # Every other round goes backwards: neighbours stay so, and neither always leads.
            for name in reversed(names) if run % 2 else names:
                if (series := outcome.contenders[name]).problem or (run and name in options.once):
                    continue
                started, label = time.monotonic(), f"{benchmark.name}-{name}"
                contender, program = benchmark.contenders[name], programs[name]
                try:
                    with Rig(label, settings, shared, options, program, cluster) as rig:
                        series.runs.append(await contender.run(rig))
                    news = f"took {time.monotonic() - started:.1f} s"
                except (Failed, aiohttp.ClientError, OSError, controllerkit.Error) as error:
                    series.runs, series.problem = [], str(error) or type(error).__name__
                    news = f"FAILED: {series.problem}"
                print(f"{benchmark.name}: {name}, run {run + 1} {news}", file=sys.stderr)
        return outcome
