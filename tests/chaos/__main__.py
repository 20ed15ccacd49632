"""The long run, on a control plane of its own."""

import asyncio
import secrets
from functools import partial

import click

from controllerkit.testing import ControlPlane
from tests.chaos.run import Plan, run


def _above_zero(_: click.Context, __: click.Parameter, minutes: float) -> float:
    if not minutes > 0:
        raise click.BadParameter(f"must be above 0, not {minutes:g}")
    return minutes


@click.command()
@click.option(
    "--minutes",
    default=30.0,
    show_default=True,
    callback=_above_zero,
    help="Begin no round after this long.",
)
@click.option("--seed", type=int, help="Repeat the choices of an earlier run.")
@click.option(
    "--protocol",
    "protocols",
    type=click.Choice(["http2", "http1"]),
    multiple=True,
    default=["http2", "http1"],
    help="That of the fault proxy. By default each has half of the time.",
)
def main(minutes: float, seed: int | None, protocols: tuple[str, ...]) -> None:
    """Run controllers, change streams, an inventory and replicas through random writes and faults.

    Exits with 1 if a check failed. Example: python -m tests.chaos --minutes 5 --seed 7
    """
    seed, failed = secrets.randbelow(10**9) if seed is None else seed, False
    for protocol in protocols:
        plan = Plan(seed, seconds=minutes * 60 / len(protocols), http2=protocol == "http2")
        click.echo(f"protocol {protocol}")
        try:
            with ControlPlane() as plane:
                report = asyncio.run(run(plane, plan, partial(print, flush=True)))
        except BaseException:
            click.echo(f"the run with seed {seed} was cut short", err=True)
            raise
        click.echo(report)
        failed = failed or bool(report.findings)
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main(prog_name="python -m tests.chaos")
