"""`controllerkit run`."""

import os

import click

from controllerkit.cli._common import connection_options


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
    from controllerkit.cli._target import load_target
    from controllerkit.cli._trace import traced
    from controllerkit.client import Client
    from controllerkit.manager import Manager, given_client, run

    if kubeconfig is not None:
        os.environ["KUBECONFIG"] = kubeconfig  # For clients that the operator makes itself.
    found = load_target(target)
    if isinstance(found, Manager) and given_client(found) is None:
        # The operator's code may hold on to `manager.client`, so that must stay the same client.
        found.client.raw.link.redirect(Client(kubeconfig, context).raw.link.load)
    elif context is not None:
        raise click.UsageError(f"{target} chooses its own client, so --context cannot apply")
    run(traced(found) if trace else found)
