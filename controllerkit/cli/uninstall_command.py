"""`controllerkit uninstall`."""

import os
import sys
from contextlib import redirect_stdout

import click

from controllerkit._names import DNS_LABEL
from controllerkit._text import printable
from controllerkit.cli.common import connection_options, log_only_errors


@click.command("uninstall")
@click.argument("target", metavar="FILE_OR_MODULE[:NAME]")
@click.option("-n", "--namespace", required=True, metavar="NAME", help="Where the operator ran.")
@click.option("--name", metavar="NAME", help="As given to `controllerkit manifests`.")
@click.option(
    "--watch-namespace",
    "watched",
    multiple=True,
    metavar="NAMES",
    help="As given to `controllerkit manifests`, or to the chart.",
)
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="A kind for the builder.")
@click.option("-y", "--yes", is_flag=True, help="Release the objects without asking.")
@connection_options
def command(
    target: str,
    namespace: str,
    name: str | None,
    watched: tuple[str, ...],
    kinds: tuple[str, ...],
    yes: bool,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """List the objects that hold a removed operator's finalizers, and offer to release them.

    Without its operator, such an object could never be deleted. Releasing runs no clean-up, so
    what an object stands for outside the cluster stays. It refuses while the operator runs, and
    leaves the objects of other installations alone.

    \b
    Example:
      kubectl delete -k deploy
      controllerkit uninstall main.py -n operators
    """
    import asyncio

    from controllerkit._loading import load_manager
    from controllerkit.cli.held_objects import Leftovers
    from controllerkit.client import Client
    from controllerkit.manager import NAMESPACES_VARIABLE
    from controllerkit.objects import as_key

    log_only_errors()
    if names := [name.strip() for each in watched for name in each.split(",")]:
        if names != ["*"] and not all(map(DNS_LABEL.fullmatch, names)):
            raise click.UsageError('--watch-namespace takes names, as in "shop,blog", or "*"')
        # As in the Pod, since the claim on an object depends on the manager's namespaces.
        os.environ[NAMESPACES_VARIABLE] = ",".join(names)
    with redirect_stdout(sys.stderr):
        manager = load_manager(target)
    try:
        if not namespace:
            raise ValueError("the namespace is empty")
        as_key("any", namespace)
        leftovers = Leftovers(manager, namespace, name, kinds)
    except ValueError as error:
        raise click.UsageError(printable(str(error))) from None

    async def look() -> int:
        async with Client(kubeconfig, context) as client:
            for line in await leftovers.find(client):
                click.echo(printable(line))
            await leftovers.refuse_if_running(client)
        return leftovers.count

    async def release() -> None:
        async with Client(kubeconfig, context) as client:
            await leftovers.refuse_if_running(client)  # The question may have been open for long.
            await leftovers.release(client)

    if not (count := asyncio.run(look())):
        click.echo("No object waits for this installation.")
        return
    objects = "1 object" if count == 1 else f"{count} objects"
    if not yes:
        click.confirm(f"Release {objects} without any clean-up?", abort=True)
    asyncio.run(release())
    click.echo(f"Released {objects}.")
