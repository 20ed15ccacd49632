"""What the commands share: kubectl's flags, the console, and how errors end a command."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import click

from controllerkit._text import printable
from controllerkit.errors import Error

if TYPE_CHECKING:
    from rich.console import Console

F = TypeVar("F", bound=Callable[..., Any])


def connection_options(command: F) -> F:
    """Add `--kubeconfig` and `--context`, which also hold for clients that user code makes."""
    for name, metavar, text in (
        ("--context", "NAME", "The kubeconfig's context to use."),
        ("--kubeconfig", "FILE", "The kubeconfig to use."),
    ):
        command = click.option(name, metavar=metavar, help=text, callback=_as_default)(command)
    return command


def _as_default(running: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    from controllerkit.client.config import by_default

    if not value:  # An unset shell variable must not lead to the current context.
        raise click.BadParameter("it is empty")
    # The code may change its working directory.
    chosen = os.path.abspath(os.path.expanduser(value)) if option.name == "kubeconfig" else value
    running.with_resource(by_default(**{str(option.name): chosen}))
    return value


def console(*, stderr: bool = False) -> "Console":
    """A console that reads no markup in text, and is plain when piped or under `NO_COLOR`."""
    from rich.console import Console

    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=True,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
    )


def say(out: "Console", *parts: str | tuple[str, str], crop: bool = False) -> None:
    """Print a line of styled pieces. A closed pipe raises, where rich by itself would exit.

    With `crop`, what does not fit a terminal's width is left out.
    """
    from rich.text import Text

    text = Text.assemble(*parts)
    if crop and out.is_terminal:
        text.truncate(max(out.width, 100), overflow="ellipsis")
    with out.capture() as captured:
        out.print(text)
    click.echo(captured.get(), nl=False, color=True)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Give a function that shows one passing line on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda text: None
        return
    from rich.text import Text

    with console(stderr=True).status("") as status:
        yield lambda text: status.update(Text(printable(text), no_wrap=True, overflow="ellipsis"))


def log_only_errors(level: str = "error") -> None:
    """For a command that reports trouble itself, which the library's warnings would repeat."""
    import structlog

    structlog.configure(
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )


def note(text: str) -> None:
    """Print a line to standard error, with any control characters escaped."""
    click.echo(printable(text), err=True)


@contextmanager
def reported_errors() -> Iterator[None]:
    """Turn expected errors into a message and an exit code, with no traceback."""
    try:
        yield
    except Error as error:
        message = "\n".join(printable(line) for line in str(error).split("\n"))
        raise click.ClickException(message) from None
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python flushes stdout once more at exit, which would report the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)


class _Stopped(SystemExit):
    """A signal asked for an orderly end. An event loop lets a `SystemExit` pass."""


@contextmanager
def until_signalled() -> Iterator[None]:
    """End the block quietly on SIGTERM or SIGHUP."""
    import asyncio

    def end() -> None:
        raise _Stopped

    def stop(*_: object) -> None:
        # Raised inside whichever task the signal interrupts, it could end that task alone.
        with suppress(RuntimeError):
            asyncio.get_running_loop().call_soon_threadsafe(end)
            return
        end()

    # A signal that our starter ignores, as nohup does, stays ignored.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        with suppress(_Stopped):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
