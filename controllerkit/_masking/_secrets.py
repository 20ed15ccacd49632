"""The Secrets that the present run knows, and masking them in text, errors and log lines."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from controllerkit._masking._copies import values_in, without_values
from controllerkit._masking._search import HIDDEN, Finder

Line = MutableMapping[str, Any]

# A task may read Secrets for months. Past these, notes are reduced to their distinct values.
_NOTED_BYTES, _DICT_BYTES = 2**25, 2**12
_DEEPEST = 32
_MASKED_TEXT = "_controllerkit_text"
_lock = threading.RLock()  # A plain function masks in its thread while the event loop notes.


class Secrets:
    """The Secrets that one run has read or written. `any` is false until there is one."""

    __slots__ = ("_bytes", "_finder", "_notes", "_values", "any")

    def __init__(self) -> None:
        self.any = False
        self._notes: dict[Hashable, Any] = {}
        self._bytes = 0
        self._values: set[bytes] = set()
        self._finder: Finder | None = None

    def __repr__(self) -> str:
        return "<Secrets>"

    def note(self, secret: Any) -> None:
        with _lock:
            if not self.any:
                self.any = True
                _cover_other_loggers()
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
                self.any = True
                self._learn(other._values)

    def hide(self, data: bytes) -> bytes:
        with _lock:
            self._parse()
            if self._finder is None:
                self._finder = Finder()
                for value in self._values:
                    self._finder.add(value)
            return self._finder.hide(data)

    def _parse(self) -> None:
        notes, self._notes, self._bytes = self._notes, {}, 0
        self._learn({value for secret in notes.values() for value in values_in(secret)})

    def _learn(self, values: set[bytes]) -> None:
        if self._finder is not None:
            for value in values - self._values:
                self._finder.add(value)
        self._values |= values


_current: ContextVar[Secrets | None] = ContextVar("controllerkit_secrets", default=None)
current_secrets = _current.get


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


def _knows_any() -> bool:
    return (secrets := _current.get()) is not None and secrets.any


def mask(text: str) -> str:
    """Hide the present run's Secrets. Call it before cutting text short, which may split one."""
    if (secrets := _current.get()) is None or not secrets.any:
        return text
    data = text.encode(errors="surrogatepass")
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


def mask_error(error: BaseException) -> None:
    """Mask an error and its causes in place, since it outlives the run that knows the Secrets."""
    if not _knows_any():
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


def mask_line(logger: object, method: str, line: Line, secrets: Secrets | None = None) -> Line:
    """A structlog processor. It turns `exc_info` into text, as renderers print local variables.

    `secrets` are those of the logger's run, for a thread that has not inherited the run's context.
    """
    if secrets is not None and _current.get() is None:
        with masking(secrets):
            return mask_line(logger, method, line)
    if raised := line.pop("exc_info", method == "exception"):
        if isinstance(raised, tuple):
            raised = raised[1]
        if error := raised if isinstance(raised, BaseException) else sys.exception():
            line["exception"] = "".join(traceback.format_exception(error)).rstrip()
    if method == "exception":
        line["exc_info"] = False  # Or a later processor would fetch the error again.
    line.update({name: mask_value(value) for name, value in line.items()})
    return line


def insert_processor(processors: list[Any], processor: Callable[..., Line]) -> None:
    """Put it ahead of all that may render, and after what adds the context's fields."""
    from structlog.contextvars import merge_contextvars

    if merge_contextvars in processors:
        processors.insert(processors.index(merge_contextvars) + 1, processor)
    if processors[:1] != [merge_contextvars]:
        processors.insert(0, processor)


def is_masking(processor: object) -> bool:
    return processor is mask_line or processor is _mask_line_of_run


def _cover_other_loggers() -> None:
    """Hook into structlog and `logging`. The hooks act only in a run that knows a Secret.

    Each such run checks for them, since a program may configure its logging at any time.
    """
    if not isinstance(factory := logging.getLogRecordFactory(), _MaskingFactory):
        logging.setLogRecordFactory(_MaskingFactory(factory))
    if (structlog := sys.modules.get("structlog")) and hasattr(structlog, "get_config"):
        processors = structlog.get_config()["processors"]
        if any(map(is_masking, processors)):
            return
        if not isinstance(processors, list):
            structlog.configure(processors=(processors := list(processors)))
        insert_processor(processors, _mask_line_of_run)  # In place, for loggers that are cached.


def _mask_line_of_run(logger: object, method: str, line: Line) -> Line:
    return mask_line(logger, method, line) if _knows_any() else line


class _MaskingFactory:
    def __init__(self, make: Callable[..., logging.LogRecord]) -> None:
        self._make = make

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make(*args, **kwargs)
        if not _knows_any():
            return record
        record.args = mask_value(record.args) if isinstance(record.args, dict) else record.args
        if isinstance(record.args, tuple):
            record.args = tuple(map(without_values, record.args))
        if not record.args:
            record.msg = mask_value(record.msg)
        try:
            if (masked := mask(text := record.getMessage())) is not text:
                record.msg, record.args = masked, ()
        except Exception:  # `logging` reports a bad format by printing the arguments.
            record.msg, record.args = mask_value(record.msg), mask_value(record.args)
        if record.exc_info and (error := record.exc_info[1]) is not None:
            text = "".join(traceback.format_exception(error)).rstrip()
            if (masked := mask(text)) is not text:
                record.exc_info, record.exc_text = None, masked
        record.__dict__ = _MaskedFields(record.__dict__)
        return record


class _MaskedFields(dict[str, Any]):
    """A record's attributes. `logging` adds those of `extra=` after the factory has returned."""

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, mask_value(value))
