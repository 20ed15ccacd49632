"""`controllerkit variant`: plan, apply, inspect, stop and tear down the variant in a file."""

import asyncio
import functools
import io
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from controllerkit._checks import check_positive
from controllerkit._text import printable
from controllerkit.cli.common import connection_options, console
from controllerkit.errors import Error

if TYPE_CHECKING:
    from controllerkit.variants import Plan, Provisioner, Readiness

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_STATE_STYLES = {"stopped": "dim", "ready": "green", "progressing": "yellow", "failed": "red"}
_NOT_APPLIED = "the variant has no Deployments; apply it first"


@click.group("variant")
def command() -> None:
    """Run a changed copy of a Deployment beside the original.

    \b
    Example:
      controllerkit variant plan more-cpu.yaml
      controllerkit variant apply --wait more-cpu.yaml
      controllerkit variant teardown more-cpu.yaml
    """
    # A Deployment may hold text that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _step(step: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Make a command's body of `step(provisioner, **options)`."""

    @click.argument("file", type=click.Path(allow_dash=True, readable=False))
    @connection_options
    @functools.wraps(step)
    def run(
        file: str,
        kubeconfig: str | None,
        context: str | None,
        allow: tuple[str, ...] = (),
        **options: Any,
    ) -> None:
        from controllerkit.client import Client
        from controllerkit.variants import Provisioner

        client = Client(kubeconfig, context)
        allowed = [w.strip() for w in ",".join(allow).split(",") if w.strip()] if allow else None
        try:
            source = sys.stdin.buffer if file == "-" else file
            provisioner = Provisioner.from_file(source, client, allowed)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--allow") from None

        async def connected() -> None:
            async with client:
                await step(provisioner, **options)

        asyncio.run(connected())

    return run


def _positive(ctx: click.Context, param: click.Parameter, seconds: float | None) -> float | None:
    try:
        check_positive("--timeout", seconds, optional=True)
    except ValueError as error:
        raise click.UsageError(str(error), ctx) from None
    return seconds


_allow = click.option(
    "--allow",
    metavar="CHANGES",
    multiple=True,
    help="Allow only these, with commas between: replicas, image, env, resources, command, args, "
    "labels, annotations, nodeSelector, tolerations.",
)
_timeout = click.option(
    "--timeout",
    type=float,
    callback=_positive,
    metavar="SECONDS",
    help="Give up waiting after this long.",
)


@command.command("plan")
@_allow
@_step
async def _plan(provisioner: "Provisioner") -> None:
    """Show how the variant differs from its source. Nothing is changed.

    \b
    Example:
      controllerkit variant plan --allow image,env more-cpu.yaml
    """
    out = console()
    for plan in await provisioner.plan():
        for line in plan.diff.split("\n"):
            out.print(printable(line), style=_DIFF_STYLES.get(line[:1]))
        out.print()
        verb = {"unchanged": "is up to date", "create": "will be created"}
        out.print(f"{plan.variant} {verb.get(plan.action, 'will be updated')}", style="bold")
        _show_traffic(plan)


@command.command("apply")
@click.option("--wait", is_flag=True, help="Show progress until the variant is ready.")
@_timeout
@_allow
@_step
async def _apply(provisioner: "Provisioner", wait: bool, timeout: float | None) -> None:
    """Create or update the variant. Ctrl-C, or a write that fails, undoes this run.

    \b
    Example:
      controllerkit variant apply --wait --timeout 300 more-cpu.yaml
    """
    if timeout is not None and not wait:
        raise click.UsageError("--timeout needs --wait")
    plans = await provisioner.plan()
    applied = False
    try:
        await provisioner.apply()
        applied = True
        for plan in plans:
            done = plan.action if plan.action == "unchanged" else f"{plan.action}d"
            console().print(f"{plan.variant} {done}", style="bold")
            _show_traffic(plan)
        if wait:
            with _progress() as show:
                await provisioner.await_readiness(timeout, on_progress=show)
    except asyncio.CancelledError:
        await _undo(provisioner)
        raise
    except Error:
        # A variant that does not become ready stays, for its logs and events.
        if not applied:
            await _undo(provisioner)
        raise


@command.command("status")
@_step
async def _status(provisioner: "Provisioner") -> None:
    """Say whether the variant is ready, and if not, why. Exits with 1 unless it is ready.

    \b
    Example:
      controllerkit variant status more-cpu.yaml
    """
    readiness = await provisioner.probe_readiness()
    if not readiness.rollouts:
        raise click.ClickException(_NOT_APPLIED)
    for each in readiness.rollouts:
        line = f"{each.name} {each.state} {each.available}/{each.desired}: {each.message}"
        console().print(printable(line), style=_STATE_STYLES[each.state])
    if not readiness.ready:
        raise click.exceptions.Exit(1)


@command.command("stop")
@_step
async def _stop(provisioner: "Provisioner") -> None:
    """Scale the variant to zero. Apply it to start it again.

    \b
    Example:
      controllerkit variant stop more-cpu.yaml
    """
    if not (stopped := await provisioner.stop()):
        raise click.ClickException(_NOT_APPLIED)
    for each in stopped:
        console().print(f"{each.metadata.namespace}/{each.metadata.name} stopped")


@command.command("teardown")
@_timeout
@_step
async def _teardown(provisioner: "Provisioner", timeout: float | None) -> None:
    """Delete the variant, and wait until its Pods are gone.

    \b
    Example:
      controllerkit variant teardown more-cpu.yaml
    """
    removed = await provisioner.teardown(timeout)
    console().print("\n".join(f"{key} deleted" for key in removed) or "nothing to delete")


def _show_traffic(plan: "Plan") -> None:
    services = ", ".join(f"Service {name}" for name in plan.services) or "no Service"
    console().print(f"traffic: {plan.traffic}; selected by {services}")
    for warning in plan.warnings:
        console().print(printable(f"warning: {warning}"), style="yellow")


async def _undo(provisioner: "Provisioner") -> None:
    err = console(stderr=True)
    try:
        for key in await provisioner.cancel(timeout=60):
            err.print(f"{key} rolled back")
    except Error as error:
        err.print(printable(f"could not roll back, so run teardown: {error}"), style="red")


@contextmanager
def _progress() -> Iterator[Callable[["Readiness"], None]]:
    """Bars on a terminal, and elsewhere a line for each change."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

    out = console()
    name, message = (
        TextColumn(t, markup=False) for t in ("{task.description}", "{task.fields[m]}")
    )
    bars = Progress(name, BarColumn(20), MofNCompleteColumn(), message, console=out)
    tasks: dict[str, TaskID] = {}
    shown: dict[str, str] = {}

    def show(readiness: "Readiness") -> None:
        for each in readiness.rollouts:
            text = printable(each.message)
            if out.is_terminal:
                if each.name not in tasks:
                    tasks[each.name] = bars.add_task(each.name, m=text)
                done = min(each.available, each.updated)
                bars.update(tasks[each.name], total=each.desired, completed=done, m=text)
            elif shown.get(each.name) != text:
                out.print(f"{each.name}: {text}")
            shown[each.name] = text

    if out.is_terminal:
        with bars:
            yield show
    else:
        yield show
