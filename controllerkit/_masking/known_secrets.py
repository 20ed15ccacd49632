"""The Secrets that the present run knows, and masking them in text and errors."""

import re
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from controllerkit._masking.copies import values_in, without_values
from controllerkit._masking.finder import HIDDEN, SHORTEST, Finder

# A task may read Secrets for months. Past these, notes are reduced to their distinct values.
_NOTED_BYTES, _DICT_BYTES = 2**25, 2**12
_DEEPEST = 32
_MOST_CLEAN, _LONGEST_CLEAN = 256, 4096
# We write these reasons and know a condition by them. An idle run emits no other text.
_OUR_REASONS = frozenset({"Reconciled", "TimedOut", "Cancelled", "NeverAwaited", "CleanupFailed"})
_MASKED_TEXT = "_controllerkit_text"
_FIELD_FOR_PROSE = re.compile(r"(?:message|msg|error|reason|failure|warning|detail)s?$", re.I)
_lock = threading.RLock()  # A plain function masks in its thread while the event loop notes.


class Secrets:
    """The Secrets that one run has read or written. `any` is false until there is one."""

    __slots__ = ("__weakref__", "_bytes", "_clean", "_finder", "_notes", "_values", "any")

    def __init__(self) -> None:
        self.any = False
        self._notes: dict[Hashable, Any] = {}
        self._bytes = 0
        self._values: set[bytes] = set()
        self._finder: Finder | None = None
        self._clean: set[bytes] = set()  # One text is emitted in many ways, and searched once.

    def __repr__(self) -> str:
        return "<Secrets>"

    def note(self, secret: Any) -> None:
        with _lock:
            if not self.any:
                self._begin()
            is_json = isinstance(secret, bytes)
            if (identity := secret if is_json else id(secret)) not in self._notes:
                self._notes[identity] = secret
                self._bytes += len(secret) if is_json else _DICT_BYTES
            if self._bytes > _NOTED_BYTES:
                self._parse()

    def include(self, other: "Secrets") -> None:
        """Also mask what `other` knows now."""
        if other.any:
            with _lock:
                for secret in list(other._notes.values()):
                    self.note(secret)
                if not self.any:
                    self._begin()
                self._learn(other._values)

    def hide(self, data: bytes) -> bytes:
        with _lock:
            if self._notes:
                self._parse()
            if data in self._clean:
                return data
            if self._finder is None:
                self._finder = Finder()
                for value in self._values:
                    self._finder.add(value)
            masked = self._finder.hide(data)
            if masked is data and len(data) < _LONGEST_CLEAN and len(self._clean) < _MOST_CLEAN:
                self._clean.add(data)
            return masked

    def _begin(self) -> None:
        self.any = True
        _under_way.add(weakref.ref(self, _under_way.discard))
        for prepare in on_first_secret:
            prepare()

    def _parse(self) -> None:
        notes, self._notes, self._bytes = self._notes, {}, 0
        self._learn({value for secret in notes.values() for value in values_in(secret)})

    def _learn(self, values: set[bytes]) -> None:
        if self._finder is not None:
            for value in values - self._values:
                self._finder.add(value)
                self._clean.clear()
        self._values |= values


_current: ContextVar[Secrets | None] = ContextVar("controllerkit_secrets", default=None)
current_secrets = _current.get
# Called when a run meets its first Secret.
on_first_secret: list[Callable[[], None]] = []
# A run counts for as long as a task or a logger of its own keeps its `Secrets`.
_under_way: set[weakref.ref[Secrets]] = set()
_of_all: weakref.WeakKeyDictionary[Secrets, Secrets] = weakref.WeakKeyDictionary()


def secrets_of_all_runs() -> Secrets | None:
    """For a log line that cannot be traced to its run. No tenant sees it, so any run's will do."""
    with _lock:
        if not (runs := [each for ref in _under_way.copy() if (each := ref())]):
            return None
        for run in runs:
            run._parse()
        values = set().union(*(run._values for run in runs))
        # Indexing is slow, so the last result is kept, but no longer than one of its runs.
        merged = next(iter(_of_all.values()), None)
        if merged is None or merged._values != values:
            merged = Secrets()
            merged.any, merged._values = True, values
            _of_all.clear()
            _of_all[runs[0]] = merged
        return merged


def begin_masking(secrets: Secrets | None = None) -> Secrets:
    """Give this asyncio task, and those that it starts from now on, these Secrets or none."""
    _current.set(secrets := secrets or Secrets())
    return secrets


def share_secrets(of_task: Secrets) -> None:
    """A task and the present run pass values to each other, so each masks those of both."""
    if (of_run := _current.get()) is not None:
        of_run.include(of_task)
        of_task.include(of_run)


@contextmanager
def masking(secrets: Secrets | None = None) -> Iterator[Secrets]:
    """Mask the Secrets that this block reads or writes, also in an error that leaves it."""
    token = _current.set(secrets := secrets or Secrets())
    try:
        yield secrets
    except Exception as error:
        mask_error(error)
        raise
    finally:
        _current.reset(token)


@contextmanager
def masking_objects(*objects: bytes | None) -> Iterator[None]:
    """For logging the failure of a callback that got these objects, as JSON, outside any run."""
    with masking():
        for data in objects:
            if data and b'"kind":"Secret"' in data:
                note_secret(data)
        yield


def note_secret(secret: Any) -> None:
    """Note a Secret, a list of them or a patch to one, as JSON bytes or a dict, by reference."""
    if secret and (secrets := _current.get()) is not None:
        secrets.note(secret)


def knows_secrets() -> bool:
    return (secrets := _current.get()) is not None and secrets.any


def mask(text: str) -> str:
    """Hide the present run's Secrets. Call it before cutting text short, which may split one."""
    if (secrets := _current.get()) is None or not secrets.any:
        return text
    data = text.encode(errors="surrogatepass")
    if len(data) < SHORTEST or text in _OUR_REASONS:
        return text
    masked = secrets.hide(data)
    return text if masked is data else masked.decode(errors="replace")


def mask_value(value: Any, within: tuple[int, ...] = ()) -> Any:
    """`value` itself if it shows no Secret. Otherwise a masked copy, or its masked text."""
    if isinstance(value, str):
        return mask(value)
    if value is None or isinstance(value, bool):
        return value
    value = without_values(value)
    is_dict = isinstance(value, dict)
    if (is_dict or type(value) in (list, tuple)) and len(within) < _DEEPEST:
        if id(value) in within:
            return "..."
        parts = [part for pair in value.items() for part in pair] if is_dict else value
        masked = [mask_value(part, (*within, id(value))) for part in parts]
        if all(new is old for new, old in zip(masked, parts, strict=True)):
            return value
        return dict(zip(masked[::2], masked[1::2], strict=True)) if is_dict else type(value)(masked)
    if (secrets := _current.get()) is None or not secrets.any:
        return value
    if isinstance(value, bytes):
        return secrets.hide(value)
    try:
        texts = repr(value), str(value)
    except Exception:
        return HIDDEN
    return value if all(mask(text) is text for text in texts) else mask(texts[0])


def mask_status(status: Any, stored: Any = None) -> Any:
    """A status as JSON, with the prose masked that differs from what is `stored`.

    Prose is text with a space, or in a field such as `message`. An ID or a host name stays, since
    code reads those back, and would lose track of what it has made.
    """
    return _mask_prose(status, stored, "") if knows_secrets() else status


def _mask_prose(status: Any, stored: Any, name: str) -> Any:
    if status == stored:
        return status
    if isinstance(status, dict):
        stored = stored if isinstance(stored, dict) else {}
        return {key: _mask_prose(each, stored.get(key), key) for key, each in status.items()}
    if isinstance(status, list):
        kept = stored if isinstance(stored, list) else ()
        return [each if each in kept else _mask_prose(each, None, name) for each in status]
    if not isinstance(status, str):
        return status
    if len(status.split(maxsplit=1)) > 1:
        return mask(status)
    if name == "reason":  # That of a condition can have no brackets.
        return status if mask(status) is status else "Hidden"
    return mask(status) if _FIELD_FOR_PROSE.search(name) else status


def mask_error(error: BaseException) -> None:
    """Mask an error and its causes in place, since it outlives the run that knows the Secrets."""
    if not knows_secrets():
        return
    todo: list[BaseException | None] = [error]
    seen = set()
    while todo:
        if (each := todo.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        todo += [each.__cause__, each.__context__]
        with suppress(Exception):  # A class may refuse changes, or fail to print itself.
            if isinstance(each, BaseExceptionGroup):
                todo += each.exceptions
            _mask_fields(each)
            if (masked := mask(text := str(each))) is not text:
                vars(each)[_MASKED_TEXT] = masked
                cls: Any = type(each)
                each.__class__ = _with_masked_text(cls)


@lru_cache(256)
def _with_masked_text(cls: type[BaseException]) -> type[BaseException]:
    """For an error whose text cannot be changed, as that of an `ExceptionGroup` cannot."""
    members = {
        "__str__": lambda self: vars(self).get(_MASKED_TEXT) or cls.__str__(self),
        "__repr__": lambda self: f"{cls.__name__}({str(self)!r})",
        "__module__": cls.__module__,
        "__slots__": (),
    }
    return type(cls.__name__, (cls,), members)


def _mask_fields(error: BaseException) -> None:
    """Other objects than plain data stay, since the error's class or a handler may need them."""

    def masked(value: Any) -> Any:
        return mask_value(value) if type(value) in (str, bytes, list, tuple, dict) else value

    if not isinstance(error, BaseExceptionGroup):
        error.args = tuple(map(masked, error.args))
    vars(error).update({name: masked(value) for name, value in vars(error).items()})
    for name in ("strerror", "filename", "filename2") if isinstance(error, OSError) else ():
        if (value := getattr(error, name)) is not None:
            setattr(error, name, masked(value))


def text_of(error: BaseException) -> str:
    """`str(error)`, without the Secrets of the present run or of the one that raised it."""
    return mask(vars(error).get(_MASKED_TEXT) or str(error))
