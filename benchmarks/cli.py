"""The commands of `python -m benchmarks`."""

import asyncio
import math
import os
import shlex
import signal
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import click

from benchmarks import against, cluster, page, pods, results, tables
from benchmarks.model import Failed
from benchmarks.rig import ROOT, Options
from benchmarks.runner import Runner
from benchmarks.suites import BENCHMARKS
from controllerkit.errors import Error


class _Range(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number", param, ctx)
        return number


_FILE = click.Path(dir_okay=False, path_type=Path)
_COUNT, _SHARE = click.IntRange(1), _Range(0, 1)
_POSITIVE = _Range(0, 10**6, min_open=True)
_scale = click.option(
    "--scale", type=_Range(0, 10, min_open=True), default=1.0, help="Multiply each size."
)
_LISTING = "\b\nBenchmarks and their contenders:\n" + "\n".join(
    f"  {name:15} {', '.join(each.contenders)}" for name, each in BENCHMARKS.items()
)


@click.command(epilog=_LISTING, context_settings={"show_default": True})
@click.argument("names", nargs=-1, metavar="[NAME[:RUNS]]...")
@click.option("--runs", type=_COUNT, default=3, help="Runs of each contender.")
@_scale
@click.option("--json", "file", type=_FILE, help="Merge the results into this file.")
@click.option("--only", multiple=True, metavar="A,B", help="Run only these contenders.")
@click.option("--skip", multiple=True, metavar="A,B", help="Leave these contenders out.")
@click.option("--once", multiple=True, metavar="A,B", help="Run these in the first round only.")
@click.option(
    "--against",
    "checkout",
    type=click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True),
    help="Also run our contenders from this other checkout, and compare.",
)
@click.option("--this-python", is_flag=True, help="Run ours here, not on conda-forge's Python.")
@click.option("--reuse", is_flag=True, help="Use the control plane that `hold` keeps up.")
@click.option("--show-commands", is_flag=True, help="Print each contender's command line.")
@click.option(
    "--profile",
    type=click.Path(file_okay=False, path_type=Path, resolve_path=True),
    help="Run Python contenders under cProfile, and write their profiles here.",
)
@click.option("--timeout", type=_POSITIVE, default=600, help="Seconds for one run.")
@click.option("--keys", type=_COUNT, help="queue: the number of keys, whatever the scale.")
@click.option("--workers", type=_COUNT, default=8, help="queue: the number of workers.")
@click.option("--burst", type=_COUNT, help="queue: keys added at a time.  [default: all]")
@click.option("--duplicates", type=_SHARE, default=0.0, help="queue: share of keys added twice.")
@click.option("--failures", type=_SHARE, default=0.0, help="queue: share of keys that fail once.")
@click.option(
    "--limiter",
    type=click.Choice(["exponential", "bucket", "both"]),
    default="exponential",
    help="queue: what delays a failed key.",
)
def run(
    names: tuple[str, ...],
    runs: int,
    scale: float,
    file: Path | None,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    once: tuple[str, ...],
    checkout: Path | None,
    this_python: bool,
    reuse: bool,
    show_commands: bool,
    profile: Path | None,
    timeout: float,
    **queue: Any,
) -> None:
    """Run the benchmarks NAME..., or all. The exit code is 1 if a contender failed its work.

    NAME:RUNS gives one its own number of runs, and the name `all` stands for the others.
    `hold` keeps a filled control plane up, and `report FILE` puts results into the READMEs.
    """
    runs_of = dict(_named(text, runs) for text in names)
    if names and "all" not in runs_of:
        benchmarks = [each for name, each in BENCHMARKS.items() if name in runs_of]
    else:
        benchmarks, runs = list(BENCHMARKS.values()), runs_of.get("all", runs)
    known = {name for benchmark in benchmarks for name in benchmark.contenders}
    chosen = (_contenders(only, known) or known) - _contenders(skip, known)
    first_round = _contenders(once, known)
    if not chosen:
        raise click.UsageError("--only and --skip leave no contender")
    if checkout:
        if missing := [each for each in against.NEEDED if not (checkout / each).exists()]:
            raise click.UsageError(
                f"--against takes a checkout, and {checkout} has no {missing[0]}"
            )
        benchmarks = [against.with_twins(each, chosen, checkout) for each in benchmarks]
        chosen |= set(map(against.twin, chosen))
    by_name = {each.name: each for each in benchmarks}
    if profile and file:
        raise click.UsageError("--profile slows the contenders, so it does not go with --json")
    if profile:
        profile.mkdir(parents=True, exist_ok=True)
    if queue["keys"] is None:
        del queue["keys"]
    if file:
        _store(file, results.Results({}, {}))  # A bad file should fail now, not after the runs.
    everything = results.Results({}, {})

    def emit(new: results.Results) -> None:
        everything.merge(new)
        if file:
            _store(file, new)
        for name, outcome in new.benchmarks.items():
            print(f"\n{tables.figures_table(by_name[name], outcome)}\n", flush=True)

    options = Options(
        runs, scale, timeout, queue, show_commands, profile, runs_of, first_round, not this_python
    )
    command = shlex.join(["python", "-m", "benchmarks", *_without_paths(sys.argv[1:])])
    runner = Runner(options, chosen, cluster.reused if reuse else cluster.started, command)
    _until_signal(runner.run(benchmarks, emit))
    shown = results.load(file) if file else everything
    found = (tables.judge(by_name[name], shown.benchmarks[name]) for name in everything.benchmarks)
    print(tables.targets_table([v for each in found for v in each if v.result != "not measured"]))
    if any(s.problem for each in everything.benchmarks.values() for s in each.contenders.values()):
        sys.exit(1)


@click.command(context_settings={"show_default": True})
@_scale
@click.option("--minutes", type=_POSITIVE, default=60, help="Stop after this long.")
def hold(scale: float, minutes: float) -> None:
    """Keep a control plane up, filled with Pods, for runs with --reuse."""

    async def keep() -> None:
        async with cluster.holding() as held:
            await pods.fill(held, BENCHMARKS["cache"].scaled(scale)["pods"])
            cluster.offer(held)
            print(f"Ready for --reuse, for {minutes:g} minutes, as process {os.getpid()}")
            print(f"KUBECONFIG={held.address.kubeconfig}", flush=True)
            await asyncio.sleep(minutes * 60)

    _until_signal(keep())


@click.command()
@click.argument("file", type=_FILE)
@click.option("--page", "path", type=_FILE, help="Write the tables here, and nothing else.")
def report(file: Path, path: Path | None) -> None:
    """Write the results in FILE into both READMEs, and draw the manual's chart."""
    found = results.load(file)
    if len({each.versions.get("controllerkit") for each in found.invocations.values()}) > 1:
        print("Warning: these figures were not all measured on one commit", file=sys.stderr)
    if path:
        page.write_tables(path, found)
    else:
        page.write_all(ROOT, found)


def _named(text: str, runs: int) -> tuple[str, int]:
    name, colon, count = text.partition(":")
    click.Choice([*BENCHMARKS, "all"]).convert(name, None, None)
    return name, _COUNT.convert(count, None, None) if colon else runs


def _contenders(given: tuple[str, ...], known: set[str]) -> set[str]:
    names = {name for text in given for name in text.split(",")}
    if unknown := names - known:
        raise click.UsageError(
            f"no contender is called {min(unknown)!r}; choose from {', '.join(sorted(known))}"
        )
    return names


def _without_paths(arguments: list[str]) -> list[str]:
    """The command goes into the manual, where one machine's folders mean nothing."""
    return [
        f"--json={Path(word).name}"
        if word.startswith("--json=/")
        else Path(word).name
        if word.startswith("/")
        else word
        for word in arguments
    ]


def _store(file: Path, new: results.Results) -> None:
    stored = results.load(file) if file.exists() else results.Results({}, {})
    stored.merge(new)
    for name in stored.benchmarks.keys() & BENCHMARKS.keys():
        stored.benchmarks[name].ratios = [
            {"comparison": v.target.label, "value": v.value, "target": v.goal, "result": v.result}
            for v in tables.verdicts(stored, [name])
        ]
    results.save(file, stored)


def _until_signal(work: Coroutine[Any, Any, None]) -> None:
    async def cancellable() -> None:
        task = asyncio.ensure_future(work)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await task

    try:
        asyncio.run(cancellable())
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)


def main() -> None:
    if sys.platform != "linux":
        sys.exit("Error: the benchmarks read /proc, so they need Linux")
    name, arguments, command = "python -m benchmarks", sys.argv[1:], run
    if arguments and (other := {"hold": hold, "report": report}.get(arguments[0])):
        name, arguments, command = f"{name} {arguments[0]}", arguments[1:], other
    try:
        command(arguments, prog_name=name)
    except (Error, Failed, OSError) as error:
        sys.exit(f"Error: {error}")
