"""`controllerkit migrate`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from controllerkit._text import printable
from controllerkit.cli.common import connection_options, console

_CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"
_LINES = 10


@click.command("migrate")
@click.argument("kind")
@connection_options
def command(kind: str, kubeconfig: str | None, context: str | None) -> None:
    """Rewrite a custom kind's objects in its storage version.

    Afterwards the other versions can be dropped from its CRD. It covers every namespace, changes no
    object's content, and can be interrupted and run again. The conversion webhook must be running.

    \b
    Example:
      controllerkit migrate webapps.example.com
    """
    import asyncio

    from controllerkit.client import Client
    from controllerkit.migration import migrate_storage
    from controllerkit.objects import gvk_of

    try:
        gvk_of(kind)
    except ValueError as error:
        raise click.BadParameter(printable(str(error)), param_hint="KIND") from None

    async def migrate() -> None:
        async with Client(kubeconfig, context) as client:
            name = printable(str(await client.resolve(kind)))
            with _progress(name) as progress:
                count = await migrate_storage(client, kind, progress=progress)
            definition = await client.get(_CRD, name)
        versions = definition["spec"]["versions"] if definition else []
        for version in sorted(versions, key=lambda version: not version["storage"]):
            if version["storage"]:
                objects = "1 object is" if count == 1 else f"{count} objects are"
                click.echo(f"{name}: {objects} stored as {version['name']}")
            elif version["served"]:
                click.echo(
                    f"{version['name']} is still served. Before you drop it, stop serving it and "
                    "migrate once more: a write through it ties the object to it again."
                )
            else:
                click.echo(f"{version['name']} can be dropped from the CRD")

    asyncio.run(migrate())


@contextmanager
def _progress(name: str) -> Iterator[Callable[[int, int], object]]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    errors = console(stderr=True)

    def line(done: int, total: int) -> None:
        if not done or done * _LINES // total > (done - 1) * _LINES // total:
            errors.print(f"{name}: {done} of {total}")

    if not errors.is_terminal:
        yield line
        return
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress("{task.description}", *columns, console=errors, transient=True) as bar:
        task = bar.add_task(name, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
