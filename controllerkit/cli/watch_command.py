"""`controllerkit watch`: print each change to a kind as it happens."""

import json
import os
import select
import signal
import stat
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from controllerkit._json import field_at
from controllerkit._text import abridged, printable
from controllerkit.cli.common import connection_options, console, log_only_errors, note
from controllerkit.cli.selection import selected, selection_options
from controllerkit.errors import DecodeError, Error

if TYPE_CHECKING:
    from controllerkit.client import Client
    from controllerkit.objects import FieldPath, ListOptions
    from controllerkit.watch import Cache, Change

_COLOURS = {"ADD": "green", "UPDATE": "yellow", "DELETE": "red"}
_MOST_FIELDS = 8
_LONGEST_VALUE = 40
_NO_FIELD = object()


@click.command("watch")
@click.argument("kind")
@click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json"]),
    default="text",
    help="json prints JSON Lines, each with the whole object.",
)
@selection_options
@connection_options
def command(kind: str, output: str, **given: Any) -> None:
    """Print a line for each object of KIND, then one for each change, until interrupted.

    KIND is a name that kubectl takes, or group/version/Kind. Text lines never show the values of
    a Secret; JSON lines do.

    \b
    Example:
      controllerkit watch deployments -n shop -l app=checkout
      controllerkit watch pods -A -o json | jq -r .object.status.phase
    """
    import asyncio

    from controllerkit.objects import gvk_of

    try:
        gvk_of(kind)
        client, options = selected(given)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    log_only_errors()
    coloured = console().color_system is not None
    render = _as_json if output == "json" else lambda change: _as_text(change, coloured)
    asyncio.run(_watch(client, kind, options, render))


async def _watch(
    client: "Client", kind: str, options: "ListOptions", render: Callable[["Change[Any]"], str]
) -> None:
    from controllerkit.manager import changes

    async with client:
        resource = await client.resolve(kind)
        if not {"list", "watch"} <= resource.verbs:
            raise Error(f"the server cannot list and watch {resource}")
        async with changes(client, resource.gvk, options) as stream:
            if not len(stream):
                note(f"No {resource} yet; watching")
            _report_trouble(stream.cache)
            _when_reader_leaves(stream.close)
            async for change in stream:
                _write(render(change) + "\n")


def _report_trouble(cache: "Cache") -> None:
    """Say when the watch fails, so that no output is not mistaken for no changes."""
    said = ""

    def report() -> None:
        nonlocal said
        trouble = str(cache.error or "")
        if trouble != said:
            said = trouble
            note(f"Still trying: {trouble}" if trouble else "Watching again")

    cache.observe(report)


def _when_reader_leaves(end: Callable[[], None]) -> None:
    """Call `end` when the output pipe closes, or `watch | head -1` would wait for a change."""
    import asyncio

    loop, out = asyncio.get_running_loop(), sys.stdout.fileno()
    if sys.platform != "linux" or not stat.S_ISFIFO(os.fstat(out).st_mode):
        return

    def check() -> None:
        loop.remove_reader(out)
        errors = select.poll()
        errors.register(out, select.POLLERR)
        if errors.poll(0):
            end()

    loop.add_reader(out, check)


def _write(line: str) -> None:
    """Write without a buffer, and let Ctrl-C interrupt. asyncio would wait for a full pipe."""
    data = memoryview(line.encode(sys.stdout.encoding, "backslashreplace"))
    handler = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler if callable(handler) else handler)
    try:
        while data:
            try:
                data = data[os.write(sys.stdout.fileno(), data) :]
            except BlockingIOError:
                select.select([], [sys.stdout], [])
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write the output: {error.strerror}") from None
    finally:
        signal.signal(signal.SIGINT, handler)


def _changed(change: "Change[Any]") -> list["FieldPath"]:
    from controllerkit.objects import changed_paths

    return [] if change.old is None else list(changed_paths(change.old, change.object))


def _as_json(change: "Change[Any]") -> str:
    """One line of JSON, escaped to ASCII so that no control character reaches the terminal."""
    record = {
        "type": change.type,
        "kind": str(change.gvk),
        "namespace": change.key.namespace,
        "name": change.key.name,
        "initial": change.initial,
    }
    try:
        return json.dumps({**record, "changed": _changed(change), "object": change.object})
    except (DecodeError, RecursionError) as error:
        return json.dumps({**record, "changed": [], "object": None, "error": str(error)})


def _as_text(change: "Change[Any]", coloured: bool) -> str:
    try:
        fields = abridged([_field(change, path) for path in _changed(change)], _MOST_FIELDS)
    except DecodeError as error:
        fields = [str(error)]
    parts: list[tuple[str, dict[str, Any]]] = [
        (time.strftime("%H:%M:%S"), {"dim": True}),
        (f"{change.type:6}", {"fg": _COLOURS[change.type]}),
        (printable(str(change.key)), {"bold": True}),
        (printable(", ".join(fields)), {"reset": False}),
    ]
    return "  ".join(click.style(text, **how) if coloured else text for text, how in parts if text)


def _field(change: "Change[Any]", path: "FieldPath") -> str:
    """The field's name, and its two values if they are short and not a Secret's."""
    name = ".".join(path)
    # Annotations count too: `kubectl apply` keeps a copy of the whole Secret in one.
    if str(change.gvk) == "v1/Secret":
        return name
    old, new = (_short_value(obj, path) for obj in (change.old, change.object))
    return f"{name}: {old} -> {new}" if old and new else name


def _short_value(obj: Any, path: "FieldPath") -> str | None:
    if (value := field_at(obj, path, _NO_FIELD)) is _NO_FIELD:
        return "(none)"
    if isinstance(value, dict | list):
        return None
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else None
