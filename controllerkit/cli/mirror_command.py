"""`controllerkit mirror`: keep a SQLite copy of some kinds."""

import contextlib
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from controllerkit._checks import check_positive
from controllerkit._text import printable
from controllerkit.cli.common import connection_options, console, log_only_errors, note
from controllerkit.cli.selection import selected, selection_options

if TYPE_CHECKING:
    from controllerkit.inventory import Collector, Container, KubernetesCollector, Server

_TOKEN = "CONTROLLERKIT_MIRROR_TOKEN"


@click.command("mirror")
@click.argument("kinds", nargs=-1, required=True, metavar="KIND...")
@click.option("--db", "path", required=True, metavar="FILE", help="The SQLite file to keep.")
@click.option("--once", is_flag=True, help="Stop as soon as the file has parity.")
@click.option("--serve", "address", metavar="ADDRESS", help="Serve HTTP on PORT or HOST:PORT.")
@click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help=f"Holds the token that --serve demands; or set {_TOKEN}. By default one is made.",
)
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="Fail if the first parity takes longer.",
)
@click.option("--secret-values", is_flag=True, help="Also store the values of Secrets.")
@click.option("--adopt", is_flag=True, help="Empty and take over another cluster's file.")
@selection_options
@connection_options
def command(kinds: tuple[str, ...], **given: Any) -> None:
    """Mirror kinds into a SQLite file, and keep it equal to the cluster.

    The file holds exactly the kinds named. A later run resumes where this one stopped.

    \b
    Example:
      controllerkit mirror pods deployments -A --db cluster.db --once
      sqlite3 cluster.db "SELECT kind, count(*) FROM objects GROUP BY kind"
    """
    import asyncio

    from controllerkit.inventory import Container, KubernetesCollector, Server

    address = given["address"]
    if given["once"] and address is not None:
        raise click.UsageError("--once would end --serve at once; use one of them")
    if given["token_file"] and address is None:
        raise click.UsageError("--token-file is for --serve")
    container, server = Container(), None
    if address is not None:
        server = Server(container, address, token=_token(given["token_file"]))
    names = [name for kind in kinds for name in kind.split(",")]
    try:
        check_positive("--timeout", given["timeout"], optional=True)
        client, options = selected(given)
        collector = KubernetesCollector(
            "mirror",
            client,
            names,
            os.path.expanduser(given["path"]),
            options,
            secret_values=given["secret_values"],
            adopt=given["adopt"],
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    log_only_errors()
    asyncio.run(_mirror(container, collector, server, given["once"], given["timeout"]))


async def _mirror(
    container: "Container",
    collector: "KubernetesCollector",
    server: "Server | None",
    once: bool,
    timeout: float | None,
) -> None:
    import asyncio

    from controllerkit._tasks import deadline
    from controllerkit.errors import Error

    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    terminated = asyncio.Event()

    def terminate() -> None:
        terminated.set()
        task.cancel()

    def overdue() -> Error:
        why = collector.reason if container.list() else "the cluster has not answered"
        return Error(f"no parity after {timeout:g} s: {why}")

    with contextlib.suppress(NotImplementedError):
        loop.add_signal_handler(signal.SIGTERM, terminate)
    try:
        async with container, server or contextlib.nullcontext():
            async with deadline(timeout, overdue):
                await collector.test()
                await container.add(collector)
                if server is not None:
                    note(f"Serving {server.url}/collectors/{collector.name}")
                    if server.token_file is not None:
                        note(f"Its token is in {server.token_file}")
                unsubscribe = collector.subscribe(_say_trouble)
                await _show_progress(collector)
            db = collector.db
            held = ", ".join([f"{await db.count(kind):,} {kind}" for kind in await db.kinds()])
            click.echo(printable(f"{db.path} has parity: {held}"))
            unsubscribe()
            if not once:
                unsubscribe = collector.subscribe(_say_parity)
                try:
                    await asyncio.Event().wait()
                finally:
                    unsubscribe()
    except asyncio.CancelledError:
        if not terminated.is_set():
            raise
        if once:
            raise Error("terminated before the file had parity") from None


async def _show_progress(collector: "KubernetesCollector") -> None:
    """Return at parity. Until then a terminal shows how many kinds and objects have come."""
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    from controllerkit.errors import WaitTimeout

    terminal = console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:,} objects"),
        TimeElapsedColumn(),
        console=terminal,
        transient=True,
        auto_refresh=False,
        disable=not terminal.is_terminal,
    ) as progress:
        bars: dict[str, TaskID] = {}
        done = False
        while not done:
            with contextlib.suppress(WaitTimeout):
                await collector.wait_for_parity(0.1)
                done = True
            for kind, (listed, whole) in collector.progress.items():
                if kind not in bars:
                    bars[kind] = progress.add_task(printable(kind), total=None)
                progress.update(bars[kind], completed=listed, total=listed if whole else None)
            progress.refresh()


def _say_trouble(collector: "Collector") -> None:
    from controllerkit.inventory import InventoryError

    # Trouble with the file ends the command, which then names it.
    if collector.error is not None and not isinstance(collector.error, InventoryError):
        note(f"Still trying: {collector.reason}")


def _say_parity(collector: "Collector") -> None:
    note("Parity again" if collector.has_parity else f"No parity: {collector.reason}")


def _token(path: Path | None) -> str | None:
    """The token from a file or the environment. An argument would be visible to every user."""
    if path is None:
        return os.environ.get(_TOKEN) or None
    try:
        data = path.read_bytes()
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None
    wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if wide else "utf-8-sig", "replace").strip()
