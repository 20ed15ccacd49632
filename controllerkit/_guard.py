"""Stops the calls by which user code reaches outside the process, and records each one.

It is an audit hook, so it sees what Python's own modules do: sockets, `http.client`, programs and
files. It does not see C libraries, nor what is written to a socket or a file that was open before.
It catches mistakes, and is no sandbox.
"""

import errno
import ipaddress
import os
import socket
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Self
from weakref import WeakSet

from controllerkit._stacks import PACKAGE

_COMMANDS = os.path.join(PACKAGE, "cli", "")
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
# These reach the API server, and run credential plugins and save their tokens.
_TRANSPORT = tuple(os.path.join(PACKAGE, "client", part, "") for part in ("http", "config"))
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CONSOLE = (os.devnull, "/dev/stdout", "/dev/stderr", "/dev/tty")

_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname")
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
# A pooled connection sends without connecting again.
_POOLED = ("http.client.send", "smtplib.send", "ftplib.sendcmd", "imaplib.send", "poplib.putline")
# What each other event does, and which of its arguments says to what.
_LOCAL = {
    "open": ("writes to", 0),
    "sqlite3.connect": ("opens the database", 0),
    "subprocess.Popen": ("runs", 0),
    "os.system": ("runs a shell", None),
    "os.exec": ("runs", 0),
    "os.posix_spawn": ("runs", 0),
    "os.fork": ("forks", None),
    "os.forkpty": ("forks", None),
    "os.kill": ("signals the process", 0),
    "os.killpg": ("signals the process group", 0),
    "os.remove": ("removes", 0),
    "os.rmdir": ("removes", 0),
    "shutil.rmtree": ("removes", 0),
    "os.rename": ("renames", 0),
    "os.mkdir": ("makes", 0),
    "os.link": ("makes", 1),
    "os.symlink": ("makes", 1),
    "os.truncate": ("writes to", 0),
    "os.chmod": ("changes", 0),
    "os.chown": ("changes", 0),
    "os.utime": ("changes", 0),
}
_TEMPORARY = ("tempfile.mkstemp", "tempfile.mkdtemp")
_EVENTS = frozenset(("socket.__new__", *_TEMPORARY, *_LOOKUPS, *_SENDS, *_POOLED, *_LOCAL))

_guards: "list[Guard]" = []
_installed: list[str] = []


class OutsideCall(NamedTuple):
    """`what` is like "connects to db:5432", and `place` is like "main.py:33", or is empty."""

    what: str
    place: str

    def __str__(self) -> str:
        return f"{self.what} ({self.place})" if self.place else self.what


class Stopped(PermissionError):
    """Raised by a call that was stopped. As an `OSError`, it makes libraries close their socket."""


class Guard:
    """While it is entered, outside calls in any thread raise `Stopped`. Our client's pass.

    `calls` has each distinct one, since libraries wrap or swallow the exception. `on_stop` hears of
    every one, in the caller's thread and context. `allow` names hosts that may be reached, as
    `HOST` or `HOST:PORT`. With `local`, so may loopback, and files and programs are not guarded.

    A library may connect in a task of its own, whose stack shows no line of the user's.
    `waits_at()` then gives the places at which the caller waits, as `Run.waits_at` does.
    """

    def __init__(
        self,
        *,
        local: bool = False,
        allow: Iterable[str] = (),
        on_stop: Callable[[OutsideCall], None] = lambda call: None,
        waits_at: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self.calls: list[OutsideCall] = []
        self._local = local
        self._allowed = {address for text in allow for address in _addresses_of(text)}
        self._barred: set[tuple[str, str | None]] = set()
        self._on_stop = on_stop
        self._waits_at = waits_at
        self._our_sockets: WeakSet[socket.socket] = WeakSet()
        # The code may do as it likes with the temporary files and folders that it makes.
        self._temporary_root = Path(tempfile.gettempdir())
        self._temporary: set[Path] = set()

    def __enter__(self) -> Self:
        _install()
        _guards.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _guards.remove(self)

    def bar(self, address: str) -> None:
        """Leave this `HOST:PORT` to our client alone, whatever is allowed."""
        if self._allowed:
            self._barred |= _addresses_of(address)

    def _judge(self, event: str, args: tuple[Any, ...], frame: FrameType) -> None:
        if event == "socket.__new__":
            # Where a name has several addresses, each is tried in a task that has no frame of ours.
            if isinstance(args[0], socket.socket) and _caller(frame) is None:
                self._our_sockets.add(args[0])
            return
        if event in _TEMPORARY:
            if (path := _path(args[0])).parent == self._temporary_root:
                self._temporary.add(path)
            return
        what = self._local_call(event, args, frame) if event in _LOCAL else self._call(event, args)
        if what is None or (place := _caller(frame)) is None:
            return
        if event in _LOOKUPS and not place and not self._local:
            return  # An event loop's thread may do this for our client. The connect is judged.
        call = OutsideCall(what, short_place(place) if place else users_wait(self._waits_at()))
        if call not in self.calls:
            self.calls.append(call)
        self._on_stop(call)
        raise Stopped(errno.EPERM, f"controllerkit stopped a call that {what}")

    def _call(self, event: str, args: tuple[Any, ...]) -> str | None:
        """What a call to the network does, unless it may."""
        if event in _LOOKUPS:
            host, port = args[0], args[1] if len(args) > 1 else None
            if not host or _ip_address(host) is not None:
                return None  # This asks nobody.
        elif event in _POOLED:
            host, port = getattr(args[0], "host", "a server"), getattr(args[0], "port", None)
        elif args[1] is None or (
            isinstance(args[0], socket.socket) and args[0] in self._our_sockets
        ):
            return None
        elif isinstance(args[1], tuple):
            host, port = args[1][:2]
        else:
            return None if self._local else f"connects to {_text(args[1])}"
        host = _text(host).lower()
        is_allowed = (self._local and _is_loopback(host)) or any(
            host == name and (only is None or port is None or str(port) == only)
            for name, only in self._allowed
        )
        if is_allowed and (host, str(port)) not in self._barred:
            return None
        return f"connects to {host}:{port}" if port else f"connects to {host}"

    def _local_call(self, event: str, args: tuple[Any, ...], frame: FrameType) -> str | None:
        """What a call does to this machine, unless it may."""
        if self._local or _is_harmless(event, args):
            return None
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return None  # It caches bytecode.
        if (
            event in ("os.remove", "os.rmdir")
            and frame.f_globals["__name__"] == "shutil"
            and args[1] != -1
        ):
            return None  # Its `rmtree` has been judged.
        verb, index = _LOCAL[event]
        paths = args[:2] if event in ("os.rename", "os.link", "os.symlink") else args[:1]
        if verb != "runs" and paths and all(map(self._is_temporary, paths)):
            return None
        return verb if index is None else f"{verb} {_text(args[index])}"

    def _is_temporary(self, given: Any) -> bool:
        path = _path(given)
        return not self._temporary.isdisjoint((path, *path.parents))


def count_as_the_users(module: str) -> None:
    """The operator's own package is no library, even if it is installed among them."""
    package = module.partition(".")[0]
    _installed.extend(folder + package + end for folder in _LIBRARIES for end in (os.sep, ".py"))


def is_the_users(file: str) -> bool:
    """Whether this file is in no library."""
    if file.startswith((PACKAGE, "<")):
        return False
    return not file.startswith(_LIBRARIES) or file.startswith(tuple(_installed))


def users_place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these frames and lines that is in no library, like "main.py:33", or nothing."""
    for frame, line in frames:
        if is_the_users(file := frame.f_code.co_filename):
            return short_place(f"{file}:{line}")
    return ""


def users_wait(places: Iterable[str]) -> str:
    """The same for the places of `Run.waits_at`, which are outermost first."""
    lines = (each.rpartition(" in ")[0] for each in reversed(list(places)))
    return next((short_place(line) for line in lines if line and is_the_users(line)), "")


def short_place(place: str) -> str:
    """The place without the working directory."""
    return place.removeprefix(os.getcwd() + os.sep)


@cache
def _install() -> None:
    """An audit hook cannot be removed, so there is one for the life of the process."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _guards and event in _EVENTS:
            for guard in tuple(_guards):
                guard._judge(event, args, sys._getframe(1))

    sys.addaudithook(hook)


def _caller(innermost: FrameType) -> str | None:
    """The user's line that led to this frame, or nothing if there is none. `None` if we did."""
    for frame, line in traceback.walk_stack(innermost):
        file = frame.f_code.co_filename
        if file.startswith(_TRANSPORT):
            return None
        if file.startswith(_COMMANDS):
            break  # Beyond it lies only the script that pip has made for the command.
        if is_the_users(file):
            return f"{file}:{line}"
    return ""


def _is_harmless(event: str, args: tuple[Any, ...]) -> bool:
    if event == "open":
        if isinstance(args[0], int) or not args[2] & _WRITING:
            return True
        # A folder is opened to make a temporary file that has no name.
        return _text(args[0]) in _CONSOLE or os.path.isdir(args[0])
    if event == "sqlite3.connect":
        return _text(args[0]) == ":memory:"
    if event == "os.kill":
        return bool(args[1] == 0 or args[0] == os.getpid())
    return event == "os.mkdir" and os.path.isdir(args[0])


def _addresses_of(text: str) -> set[tuple[str, str | None]]:
    """An allowed host under its name and under each of its addresses, with its port."""
    host, _, port = text.rpartition(":")
    if _ip_address(text) is not None or not host:
        host, port = text, ""
    host = host.strip("[]").lower()
    if not host or "/" in text or (port and not port.isdigit()):
        raise ValueError(f"a host to allow is like HOST or HOST:PORT, got {text!r}")
    try:
        found = [str(each[4][0]) for each in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        found = []  # The code's own call then fails in the same way.
    return {(name, port or None) for name in (host, *found)}


def _is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return host == "localhost" or bool(address and (address.is_loopback or address.is_unspecified))


def _ip_address(host: Any) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(_text(host))
    except ValueError:
        return None


def _path(value: Any) -> Path:
    return Path(os.path.abspath(_text(value)))


def _text(value: Any) -> str:
    return os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else str(value)
