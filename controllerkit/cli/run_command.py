"""`controllerkit run`."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING

import click

from controllerkit.cli.common import connection_options
from controllerkit.errors import ConfigError

if TYPE_CHECKING:
    from controllerkit.manager import Manager


@click.command("run")
@click.argument("target", metavar="FILE_OR_MODULE[:NAME]")
@connection_options
@click.option("--trace", is_flag=True, help="Print each reconcile's key, cause and writes.")
def command(target: str, kubeconfig: str | None, context: str | None, trace: bool) -> None:
    """Run an operator until SIGTERM or Ctrl-C.

    NAME is a Manager, a Controller, or a function that returns one. Without it, the file's one
    Manager is used, or else all of its controllers.

    \b
    Example:
      controllerkit run operator/main.py:manager --context staging
    """
    from controllerkit._loading import load_target
    from controllerkit.cli.trace import traced
    from controllerkit.manager import Manager, run

    if kubeconfig is not None:
        # For the programs that the operator starts.
        os.environ["KUBECONFIG"] = os.path.abspath(os.path.expanduser(kubeconfig))
    found = load_target(target)
    if kubeconfig is not None or context is not None:
        if isinstance(found, Manager):
            check_cluster(target, found)
        else:
            found = _checking_cluster(target, found)
    run(traced(found) if trace else found)


def check_cluster(target: str, manager: "Manager") -> None:
    from controllerkit.client import Client
    from controllerkit.manager import given_client

    if (client := given_client(manager)) and client.raw.session.route != Client().raw.session.route:
        raise ConfigError(
            f"{target} chooses another cluster or user than --context and --kubeconfig do; "
            "leave them out, or give the manager a ck.Client() that names none"
        )


@asynccontextmanager
async def _checking_cluster(
    target: str, found: AbstractAsyncContextManager["Manager"]
) -> AsyncIterator["Manager"]:
    async with found as manager:
        check_cluster(target, manager)
        yield manager
