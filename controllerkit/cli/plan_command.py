"""`controllerkit plan`."""

import io
import json
import os
import sys
import threading
import traceback
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from controllerkit._masking import mask
from controllerkit._names import DNS_LABEL
from controllerkit._text import printable
from controllerkit.cli.common import (
    connection_options,
    console,
    log_only_errors,
    progress,
    reported_errors,
    say,
)

if TYPE_CHECKING:
    from controllerkit.manager import Manager

_GRACE_SECONDS = 20


@click.command("plan")
@click.argument("target", metavar="FILE_OR_MODULE[:NAME]")
@connection_options
@click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    metavar="FILE",
    type=Path,
    help="Lay these edited objects over the cluster first.",
)
@click.option(
    "-n",
    "--namespace",
    "namespaces",
    multiple=True,
    metavar="NAME",
    help="Plan only the objects of this namespace.",
)
@click.option(
    "--operator-namespace",
    metavar="NAME",
    help="Where the operator runs. By default, where its Deployment or Lease is.",
)
@click.option(
    "--skip",
    multiple=True,
    metavar="NAME",
    help="Count the plan as complete without this controller, service, task or reason to wait.",
)
@click.option("--allow", multiple=True, metavar="HOST[:PORT]", help="Let the code reach this host.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=600,
    metavar="SECONDS",
    help="Give up after this long. [default: 600]",
)
@click.option("--status", is_flag=True, help="Also show and count changes of status.")
@click.option(
    "-v", "--verbose", is_flag=True, help="Show every name, whole values and new objects."
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as data.")
def command(
    target: str,
    kubeconfig: str | None,
    context: str | None,
    files: tuple[Path, ...],
    namespaces: tuple[str, ...],
    operator_namespace: str | None,
    skip: tuple[str, ...],
    allow: tuple[str, ...],
    timeout: float,
    status: bool,
    verbose: bool,
    as_json: bool,
) -> None:
    """Show what an operator would do to a cluster, and write nothing.

    It runs the controllers that have side_effects=False beside the running operator. It takes no
    Lease, and sends each write as a dry run.

    \b
    Example:
      controllerkit plan main.py --context prod

    Exit codes: 0 no changes, 1 changes, 2 incomplete or it could not run.
    """
    import asyncio

    from controllerkit._guard import count_as_the_users
    from controllerkit._loading import load_manager
    from controllerkit.cli.run_command import check_cluster
    from controllerkit.plan import Settings, as_data, as_lines, exit_code, make_plan

    for name in (*namespaces, operator_namespace):
        if name is not None and not DNS_LABEL.fullmatch(name):
            raise click.BadParameter(f"{name!r} is not the name of a namespace")

    def load() -> "Manager":
        count_as_the_users(target.partition(":")[0])
        manager = load_manager(target)
        if kubeconfig is not None or context is not None:
            check_cluster(target, manager)
        return manager

    settings = Settings(
        files=list(files),
        namespaces=namespaces,
        operator_namespace=operator_namespace,
        skip=skip,
        allow=allow,
        timeout=timeout,
    )
    # Logs would report as done what is only planned, and the plan names each failure itself.
    log_only_errors("error" if verbose else "critical")
    overdue = threading.Timer(timeout + _GRACE_SECONDS, _give_up)
    overdue.daemon = True
    overdue.start()
    # No other ending may pass for 0 or 1, which say that the plan is whole.
    try:
        with reported_errors(), progress() as show, redirect_stdout(_Printed()):
            plan = make_plan(load, settings, show)
    except click.ClickException as error:
        error.show()
        _end(2)
    except SystemExit as error:
        if error.code == 130:
            raise
        step = 'if that is `ck.run`, put it under `if __name__ == "__main__":`'
        click.echo(f"Error: the code called sys.exit({error.code!r}); {step}", err=True)
        _end(2)
    except (Exception, asyncio.CancelledError):
        traceback.print_exc()
        _end(2)
    overdue.cancel()
    with suppress(SystemExit), reported_errors():  # A closed pipe leaves the exit code as it is.
        if as_json:
            click.echo(json.dumps(as_data(plan, status=status), indent=2))
        else:
            out = console()
            for line in as_lines(plan, status=status, verbose=verbose):
                say(out, *line)
    _end(exit_code(plan, status=status))


class _Printed(io.StringIO):
    """What the code prints goes to standard error, without the Secrets that its run has read."""

    def write(self, text: str) -> int:
        sys.stderr.write("\n".join(map(printable, mask(text).split("\n"))))
        return len(text)


def _give_up() -> None:
    """Code that blocks, at its import or on the event loop, can be timed out in no other way."""
    click.echo("Error: the plan has not ended within --timeout; the code may be blocking", err=True)
    os._exit(2)


def _end(code: int) -> NoReturn:
    """The interpreter would wait for a thread that the code has started and never stops."""
    if any(
        not each.daemon for each in threading.enumerate() if each is not threading.main_thread()
    ):
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
    sys.exit(code)
