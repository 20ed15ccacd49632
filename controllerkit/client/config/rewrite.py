"""Stores new settings of a user's auth-provider in a kubeconfig file, and changes nothing else.

The new text is read back before it is used, and replaces the file in one step. Only a file that
cannot be replaced, such as one with a hard link, is written in place, as kubectl writes any.
"""

import errno
import json
import os
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from controllerkit.client.config.kubeconfig import read_file
from controllerkit.errors import ConfigError
from controllerkit.objects import YamlError, as_text, first_document

# kubectl holds its lock only while it writes. One that lasts longer was left by a crash.
_KUBECTL_LOCK_SECONDS = 2
# The file is mounted by itself, is another user's, or lies in a folder that we cannot write.
_NOT_REPLACEABLE = (errno.EBUSY, errno.EPERM, errno.EACCES, errno.EROFS)


@contextmanager
def one_process_at_a_time(path: str, patience: float) -> Iterator[None]:
    """Lock the file's folder, since the file itself gets replaced. A crash leaves no lock behind.

    Where there are no such locks, the block runs all the same.
    """
    with ExitStack() as stack:
        if path and sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                folder = os.open(os.path.dirname(os.path.realpath(path)), os.O_RDONLY)
                stack.callback(os.close, folder)
                if not _acquire(
                    lambda: fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB), patience
                ):
                    raise ConfigError("another process has been refreshing it for too long")
        yield


def store(path: str, user: str, old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """Replace the settings `old` by `new`, unless they have changed meanwhile.

    Raises `OSError` or `ConfigError`, and then the file is as it was.
    """
    with _kubectls_lock(path):
        content = read_file(path, "the kubeconfig")
        try:
            document = first_document(text := as_text(content))
            at = [(each or {}).get("name") for each in document["users"]].index(user)
            settings = _settings(document, at)
        except (YamlError, LookupError, TypeError, ValueError, AttributeError):
            raise ConfigError("it no longer has this user") from None
        if any((settings.get(name) or "") != value for name, value in old.items()):
            return
        changes = {name: value for name, value in new.items() if value != old[name]}
        for spelling in _spellings(text, at, old, changes):
            with suppress(YamlError, LookupError, TypeError):
                edited = first_document(spelling)
                # A value that the file did not have is one that can be fetched again.
                is_done = all(_settings(edited, at).get(n) == new[n] for n in new if old[n])
                if is_done and _apart_from(edited, old, new) == _apart_from(document, old, new):
                    _write(os.path.realpath(path), spelling.encode(json.detect_encoding(content)))
                    return
        raise ConfigError("its tokens cannot be replaced without changing more")


def _settings(document: Any, at: int) -> Any:
    return document["users"][at]["user"]["auth-provider"]["config"]


def _apart_from(value: Any, old: Mapping[str, str], new: Mapping[str, str]) -> Any:
    """A document without these settings. Through an alias, other users may share them."""
    if isinstance(value, list):
        return [_apart_from(each, old, new) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _apart_from(each, old, new)
        for name, each in value.items()
        if name not in new or (each or "") not in (old[name], new[name])
    }


def _spellings(
    text: str, at: int, old: Mapping[str, str], changes: Mapping[str, str]
) -> Iterator[str]:
    """The text with only these values replaced, in two ways."""
    import yaml

    with suppress(yaml.YAMLError, LookupError, TypeError, ValueError):
        edited = text
        for name, value in changes.items():
            edited = _with_value(edited, at, name, value)
        yield edited
    # This suits a value that is a block scalar, has an anchor or comes through a merge key.
    for name, value in changes.items():
        text = text.replace(old[name], value) if old[name] else text
    yield text


def _with_value(text: str, at: int, name: str, value: str) -> str:
    import yaml

    def members(node: Any) -> dict[str, Any]:
        return {key.value: member for key, member in node.value}

    node = members(next(yaml.compose_all(text, yaml.SafeLoader)))["users"].value[at]
    for step in ("user", "auth-provider", "config"):
        node = members(node)[step]
    quoted = json.dumps(value)
    if (old := members(node).get(name)) is not None:
        start, end = old.start_mark.index, old.end_mark.index
        return text[:start] + (quoted if start < end else f" {quoted}") + text[end:]
    first = node.value[0][0].start_mark
    line_end = "\r\n" if "\r\n" in text else "\n"
    member = f"{name}: {quoted}{line_end}{' ' * first.column}"
    if node.flow_style:
        member = f'"{name}": {quoted}, '
    return text[: first.index] + member + text[first.index :]


def _write(path: str, content: bytes) -> None:
    before = os.stat(path)
    if not (stat.S_ISREG(before.st_mode) and before.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise ConfigError("it is read-only")
    if before.st_nlink == 1:
        try:
            _replace(path, content, before)
            return
        except OSError as error:
            if error.errno not in _NOT_REPLACEABLE:
                raise
    # The old refresh token is spent, so a file that stays as it is would log the user out.
    with open(path, "r+b") as file:
        # Blank lines keep the file valid after each step, and a full disk fails at the first.
        file.seek(0, os.SEEK_END)
        file.write(b"\n" * (len(content) - before.st_size))
        file.seek(0)
        file.write(content.ljust(before.st_size, b"\n"))
        file.truncate(len(content))
        os.fsync(file.fileno())


def _replace(path: str, content: bytes, before: os.stat_result) -> None:
    folder, name = os.path.split(path)
    descriptor, temporary = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        made = os.stat(temporary)
        if (made.st_uid, made.st_gid) != (before.st_uid, before.st_gid):
            os.chown(temporary, before.st_uid, before.st_gid)
        os.chmod(temporary, stat.S_IMODE(before.st_mode))
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


@contextmanager
def _kubectls_lock(path: str) -> Iterator[None]:
    lock = f"{path}.lock"
    is_ours = False
    with suppress(OSError):  # The folder of a link may be read-only, unlike that of its target.
        is_ours = _acquire(
            lambda: os.close(os.open(lock, os.O_CREAT | os.O_EXCL, 0)), _KUBECTL_LOCK_SECONDS
        )
    try:
        yield
    finally:
        if is_ours:
            with suppress(OSError):
                os.unlink(lock)


def _acquire(attempt: Callable[[], None], patience: float) -> bool:
    end = time.monotonic() + patience
    while time.monotonic() < end:
        with suppress(BlockingIOError, FileExistsError):
            attempt()
            return True
        time.sleep(0.02)
    return False
