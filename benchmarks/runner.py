"""Runs benchmarks: the contenders take turns, and one that fails does not stop the others."""

import compileall
import contextlib
import secrets
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path

import aiohttp

import controllerkit
from benchmarks import machine, peers
from benchmarks.cluster import Cluster
from benchmarks.model import Benchmark, Contender, Failed
from benchmarks.peers import Unavailable
from benchmarks.results import Invocation, Outcome, Results, Series
from benchmarks.rig import ROOT, Options, Rig

Connect = Callable[[], contextlib.AbstractAsyncContextManager[Cluster]]


class Runner:
    """Runs those contenders that are `chosen`. Each run calls `connect` for its cluster."""

    def __init__(
        self, options: Options, chosen: Collection[str], connect: Connect, command: str
    ) -> None:
        self._options = options
        self._chosen = chosen
        self._connect = connect
        now = datetime.now(UTC)
        self._id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        self._invocation = Invocation(command, f"{now:%Y-%m-%d}", machine.hardware(), {})

    async def run(self, benchmarks: Sequence[Benchmark], emit: Callable[[Results], None]) -> None:
        """Give each benchmark's results to `emit` as soon as they are whole."""
        checkouts = {c.checkout or ROOT for each in benchmarks for c in each.contenders.values()}
        # pip compiled the peers when it installed them.
        for checkout in checkouts:
            for folder in ("controllerkit", "benchmarks", "examples"):
                compileall.compile_dir(checkout / folder, quiet=2)
        programs = {each.name: self._programs(each) for each in benchmarks}
        with tempfile.TemporaryDirectory(prefix="benchmarks-") as shared:
            for benchmark in benchmarks:
                if programs[benchmark.name]:
                    outcome = await self._measure(benchmark, programs[benchmark.name], Path(shared))
                    emit(Results({self._id: self._invocation}, {benchmark.name: outcome}))

    def _programs(self, benchmark: Benchmark) -> dict[str, str | Path]:
        """The program, or the interpreter, of each contender that can run."""
        found: dict[str, str | Path] = {}
        for name, contender in benchmark.contenders.items():
            if name not in self._chosen:
                continue
            if (peer := contender.peer) is None:
                found[name] = self._own_python(contender)
                continue
            try:
                found[name] = peer.program()
                self._invocation.versions[peer.name] = peer.versions()
            except Unavailable as error:
                print(f"Leaving {name} out of {benchmark.name}: {error}", file=sys.stderr)
        return found

    def _own_python(self, contender: Contender) -> str | Path:
        checkout, python = contender.checkout or ROOT, Path(sys.executable)
        if self._options.optimised:
            try:
                python = peers.environment_of(checkout).program()
            except Unavailable as error:
                raise Failed(f"{error}; --this-python needs no download") from None
        name = "the other checkout" if contender.checkout else "controllerkit"
        if name not in self._invocation.versions:
            self._invocation.versions[name] = machine.own_versions(checkout, python)
        return python

    @contextlib.asynccontextmanager
    async def _cluster_for(self, benchmark: Benchmark) -> AsyncIterator[Cluster | None]:
        if not benchmark.needs_cluster:
            yield None
            return
        async with self._connect() as cluster:
            self._invocation.versions |= await machine.cluster_versions(cluster)
            yield cluster

    async def _measure(
        self, benchmark: Benchmark, programs: dict[str, str | Path], shared: Path
    ) -> Outcome:
        options, names = self._options, list(programs)
        settings = benchmark.scaled(options.scale)
        if benchmark.name == "queue":
            settings |= options.queue
        outcome = Outcome(settings, {name: Series(self._id) for name in names})
        for run in range(options.runs_of.get(benchmark.name, options.runs)):
            # Every other round goes backwards: neighbours stay so, and neither always leads.
            for name in reversed(names) if run % 2 else names:
                if (series := outcome.contenders[name]).problem or (run and name in options.once):
                    continue
                started, label = time.monotonic(), f"{benchmark.name}-{name}"
                contender = benchmark.contenders[name]
                rig = Rig(
                    label,
                    settings,
                    shared,
                    options,
                    programs[name],
                    checkout=contender.checkout or ROOT,
                )
                try:
                    async with self._cluster_for(benchmark) as rig.connected:
                        with rig:
                            series.runs.append(await contender.run(rig))
                    news = f"took {time.monotonic() - started:.1f} s"
                except (Failed, aiohttp.ClientError, OSError, controllerkit.Error) as error:
                    series.runs, series.problem = [], str(error) or type(error).__name__
                    news = f"FAILED: {series.problem}"
                print(f"{benchmark.name}: {name}, run {run + 1} {news}", file=sys.stderr)
        return outcome
