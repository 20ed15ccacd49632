"""The base of all collectors: one file, one supervised task, and parity that is never assumed."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from controllerkit._backoff import Backoff
from controllerkit._calls import Calls, current_calls
from controllerkit._log import Logger
from controllerkit._masking import Secrets, begin_masking, current_secrets, mask, mask_error
from controllerkit._signal import Signal
from controllerkit._tasks import Supervisor, deadline, finish
from controllerkit._text import describe
from controllerkit.errors import Error, WaitTimeout
from controllerkit.inventory._database import Database
from controllerkit.inventory._parity import ParityRecord
from controllerkit.inventory._records import Writer
from controllerkit.inventory._sqlite_file import InventoryError, unusable
from controllerkit.inventory._writer import Store
from controllerkit.objects import Key, gvk_of, kind_of, metadata_of

# The task that runs `collect`, as seen from it and from the tasks that it starts.
_collecting: ContextVar[asyncio.Task[Any] | None] = ContextVar("collecting", default=None)


class OwnerId(NamedTuple):
    """An owner's kind, in any of its versions, with its UID or else its key."""

    kind: str
    uid: str
    key: Key | None

    def __str__(self) -> str:
        return f"{self.kind} {self.uid or self.key}".lstrip()


def key_of(owner: Any) -> Key:
    return Key("", owner) if isinstance(owner, str) else Key.of(owner)


def identify(owner: Any) -> OwnerId:
    if isinstance(owner, str):
        kind, uid, key = "", "", Key("", owner)
    else:
        gvk, metadata = gvk_of(kind_of(owner)), metadata_of(owner)
        assert gvk is not None
        kind = f"{gvk.kind}.{gvk.group}".rstrip(".")
        uid, key = metadata.uid or "", Key(metadata.namespace, metadata.name)
    if not (uid or key.name):
        raise ValueError("an owner needs a UID or a name")
    return OwnerId(kind, uid, None if uid else key)


class Collector(ABC):
    """Keeps the file at `path` equal to one source. Subclasses write `collect` and `test`.

    `owner` is the object that the collector works for, or just a name. `source` says in the file
    where its rows came from, and defaults to the owner's kind and key. Another source's file is
    refused, unless `adopt` allows emptying it. Outside a Container, use `async with collector`.

    It has the attributes `owner`, `name` (by default the owner's key) and `db`, its `Database`.
    """

    _backoff = Backoff(0.25, 15.0, jitter=0.5)

    def __init__(
        self,
        owner: Any,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        source: str | None = None,
        adopt: bool = False,
    ) -> None:
        kind = identify(owner).kind
        key = owner if isinstance(owner, str) else str(Key.of(owner))
        self.owner = owner
        self.name = name or key
        self.db = Database(path)
        self.db._never_had_parity = True
        self.reason = "not started"
        """Why there is no parity; empty while there is."""
        self.error: BaseException | None = None
        """The failure behind `reason`, if there was one."""
        self._source = "records from " + (source or f"{kind} {key}".lstrip())
        self._adopt = adopt
        self._reset_until_parity = False
        self._halting = False
        self._failures = 0
        self._handlers: dict[object, Callable[[Any], object]] = {}
        self._changed = Signal()
        self._calls = Calls()
        # Its credentials often come from a Secret that the reconcile which makes it has read.
        self._secrets = Secrets()
        self._secrets.include(current_secrets() or self._secrets)
        self._log = Logger(collector=self.name)
        self._tasks: Supervisor[str] = Supervisor(lambda _, error: self._failed(error))
        self._start_stop_lock = asyncio.Lock()
        self._running: tuple[Store, AsyncExitStack] | None = None

    @abstractmethod
    async def collect(self, writer: Writer) -> None:
        """Bring the file to parity and keep it there, calling `set_parity`, until cancelled.

        If it raises or returns, parity is lost and it is called again after a growing pause.
        Neither it nor a task that it starts can `reset`, `shutdown`, `replace` or `delete` this
        collector. Those calls wait for it to end, so they raise `RuntimeError`.
        """

    @abstractmethod
    async def test(self) -> None:
        """Raise unless the source answers and takes the credentials. This changes nothing."""

    @property
    def has_parity(self) -> bool:
        """Whether the file holds all that the source does, and is following it."""
        return not self.reason

    def set_parity(self, value: bool, reason: str = "") -> None:
        """For `collect`: say whether the file is equal to the source, and if not, why."""
        if value:
            self._calls.sweep()  # This raises if a write was never awaited.
        if not self._halting:
            self._report("" if value else mask(reason) or "collecting")

    def subscribe(self, handler: Callable[[Self], object]) -> Callable[[], None]:
        """Call `handler(collector)` when parity or its reason changes. Returns how to stop that."""
        token = object()
        self._handlers[token] = handler

        def unsubscribe() -> None:
            self._handlers.pop(token, None)

        return unsubscribe

    async def start(self) -> None:
        """Check and lock the file, and start collecting. This does not wait for the source."""
        async with self._start_stop_lock:
            if self._running is not None:
                raise RuntimeError(f"the collector {self.name} is already running")
            async with AsyncExitStack() as stack:
                # First, so that a start that fails here has emptied no file.
                await self._open_source(stack)
                store = await self.db._open_for_writing(stack)
                found = (await store.meta()).get("source", self._source)
                if found != self._source:
                    self._refuse_unless_adopting(found, self._source)
                await store.claim({"source": self._source}, clear=found != self._source)
                self.db._record = ParityRecord(store, lambda: self.reason)
                await stack.enter_async_context(self.db._record)
                self._running = store, stack.pop_all()
            self._launch(store)

    async def shutdown(self) -> None:
        """Stop collecting and close the file. It may be called twice, and finishes if cancelled."""
        self._refuse_from_collect()
        await finish(self._shutdown())

    async def reset(self) -> None:
        """Drop parity and collect from scratch, taking the file over if it is another source's.

        Readers see this source's old rows until the new listing commits. On a collector that is
        not running, this applies to the next start.
        """
        self._refuse_from_collect()
        await finish(self._reset())

    async def wait_for_parity(self, timeout: float | None = None) -> None:
        """Return at parity. Raises `WaitTimeout`, or `InventoryError` if the file is at fault."""

        def overdue() -> WaitTimeout:
            message = f"{self.name} has no parity after {timeout:g} s: {self.reason}"
            return WaitTimeout(message, self.reason)

        async with deadline(timeout, overdue):
            await self._changed.until(
                lambda: self.has_parity or isinstance(self.error, InventoryError)
            )
        if not self.has_parity:
            raise InventoryError(self.reason)
        if self.db._record is not None:
            await self.db._record.flush()  # So that readers of the file see it too.

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    async def _open_source(self, stack: AsyncExitStack) -> None:  # noqa: B027
        """A hook for the built-in collectors to open their source during `start`."""

    def _is_ours(self, meta: dict[str, str]) -> bool:
        """Whether a file with this `meta` holds this collector's source."""
        return meta.get("source", self._source) == self._source

    async def _remove_files(self) -> None:
        def check(meta: dict[str, str]) -> None:
            if not self._is_ours(meta):
                raise unusable(self.db.path, "it belongs to another source, so it was not removed")

        await self.db._remove(check)

    def _refuse_unless_adopting(self, found: str, wanted: str) -> None:
        if not (self._adopt or self._reset_until_parity):
            raise unusable(
                self.db.path,
                f"it belongs to another source ({found}, not {wanted}); choose another file, or"
                " adopt this one to replace what it holds",
            )

    def _refuse_from_collect(self) -> None:
        """Raise if called from `collect`: stopping waits for `collect`, so it would deadlock."""
        if any(self._tasks[each] is _collecting.get() for each in self._tasks):
            raise RuntimeError(
                "collect cannot stop its own collector; raise or return to be called again"
            )

    def _launch(self, store: Store) -> None:
        self._failures, self._halting = 0, False
        self._tasks.spawn(self.name, self._run(store))
        self.set_parity(False)

    async def _halt(self, reason: str, error: Error | None = None) -> None:
        self._halting = True
        self._report(reason, error)
        await self._tasks.close()

    async def _shutdown(self) -> None:
        async with self._start_stop_lock:
            if self._running is not None:
                (_, stack), self._running = self._running, None
                async with stack:
                    gone = InventoryError(f"the collector {self.name} has been shut down")
                    await self._halt(str(gone), gone)

    async def _reset(self) -> None:
        async with self._start_stop_lock:
            self._reset_until_parity = True
            if self._running is not None:
                await self._halt("collecting")
                self._launch(self._running[0])

    async def _run(self, store: Store) -> None:
        task = asyncio.current_task()
        assert task is not None
        _collecting.set(task)
        begin_masking(self._secrets)
        while True:
            self._calls = Calls(daemon=True)
            current_calls.set(self._calls)
            try:
                if self._reset_until_parity:
                    await store.forget_versions()
                await self.collect(Writer(store))
                raise Error("the collector stopped following its source: collect returned")
            except (Exception, asyncio.CancelledError) as error:
                # The user's code may turn our cancellation into an error, or leak one of its own.
                if self._halting:
                    return
                if isinstance(error, asyncio.CancelledError) and task.cancelling():
                    raise
                self._failed(error)
            await asyncio.sleep(self._backoff.delay(self._failures))

    def _failed(self, error: BaseException) -> None:
        self._failures += 1
        mask_error(error)
        reason = (isinstance(error, Error) and str(error)) or describe(error)
        if self._failures in (2, 16) or self._failures % 128 == 0:
            self._log.warning("cannot collect; still trying", reason=reason)
        self._report(reason, error)

    def _report(self, reason: str, error: BaseException | None = None) -> None:
        self.error = error
        if not reason:
            self._failures, self._reset_until_parity, self.db._never_had_parity = 0, False, False
        if reason == self.reason:
            return
        self.reason = reason
        self._changed.notify()
        if self.db._record is not None:
            self.db._record.changed()
        token = _collecting.set(None)  # A task that a handler starts is not one of collect's.
        for handler in list(self._handlers.values()):
            try:
                handler(self)
            except Exception as failure:
                self._log.failure("a parity handler failed", failure)
        _collecting.reset(token)
