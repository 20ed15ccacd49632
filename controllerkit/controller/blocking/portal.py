"""Calling a plain function in a thread, and letting it call back into the event loop.

A thread cannot be cancelled, so its run stays until it ends. It is revoked instead: the calls that
it waits for are cancelled, later ones raise, and the fence refuses its writes by any other way.
"""

import asyncio
import concurrent.futures
import contextvars
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from queue import SimpleQueue
from threading import Lock, get_ident
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from controllerkit._tasks import call, finish
from controllerkit.controller.loop.run import Revoked, Run, as_failure, current_run
from controllerkit.errors import PermanentError

if TYPE_CHECKING:
    from controllerkit.controller.context.status import StatusEdit

P = ParamSpec("P")
T = TypeVar("T")

_Answers = SimpleQueue[tuple[Any, BaseException | None]]  # A call's result, or its error.

_END: Any = object()
_RUN_ENDED = "this context's run has ended; long work belongs in ensure_task"


class Portal:
    """Lets any thread make calls on the event loop until `close`. Each call is a task there.

    It serves one `run`, or the length of a `with` block. Later calls raise with the text `ended`.
    """

    def __init__(self, run: Run | None, ended: str = _RUN_ENDED) -> None:
        self._run = run
        self._ended = ended
        self._closing = Lock()  # No call is posted after `close`, when the loop may stop.
        self._loop = asyncio.get_running_loop()
        self._loop_thread = get_ident()
        # Calls run in this context, so that the fence and the tracker find the run even if the call
        # comes from a thread that the user started.
        self._context = contextvars.copy_context()
        self._calls: dict[asyncio.Task[Any], _Answers] = {}
        self._generators: set[AsyncGenerator[Any, None]] = set()
        self._blocks: list[StatusEdit] = []  # Those that a thread is inside, outermost first.
        self._closed = False

    def wait(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` on the event loop, and block until its result has been awaited."""
        result: T = self._submit(partial(function, *args, **kwargs))
        return result

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a plain function that touches the event loop's state."""
        result: T = self._submit(partial(function, *args, **kwargs))
        return result

    @contextmanager
    def enter(
        self, make: Callable[[], "StatusEdit"], on_entry: Callable[[], None]
    ) -> Iterator[Any]:
        async def begin() -> tuple["StatusEdit", Any]:
            value = await (block := make()).__aenter__()
            self._blocks.append(block)
            return block, value

        async def end(error: BaseException | None) -> None:
            self._blocks.remove(block)
            await block.__aexit__(None, error, None)

        on_entry()
        block, value = self.wait(begin)
        try:
            yield value
        except BaseException as error:
            self.wait(end, error)
            raise
        self.wait(end, None)

    async def outlast(self, thread: Awaitable[None]) -> None:
        """Wait for a cancelled thread. It may never end, so its open blocks are recorded first."""
        try:
            for block in self._blocks[::-1]:
                await block.interrupt()
            await thread
        finally:
            while self._blocks:
                await self._blocks.pop().__aexit__(None, asyncio.CancelledError(), None)

    def iterate(self, make: Callable[[], AsyncGenerator[T, None]]) -> Generator[T, None, None]:
        """Iterate over an async generator. If the thread leaves it open, `close` closes it."""

        def begin() -> AsyncGenerator[T, None]:
            self._generators.add(source := make())
            return source

        async def end() -> None:
            await source.aclose()
            self._generators.discard(source)

        source = self.call(begin)
        try:
            while (item := self.wait(lambda: anext(source, _END))) is not _END:
                yield item
        finally:
            with suppress(Revoked, RuntimeError):
                self.wait(end)

    def cancel_calls(self) -> None:
        for task, answers in self._calls.items():
            task.cancel()
            # A task that is cancelled before it starts never answers, and its thread would hang.
            task.add_done_callback(partial(self._refuse, answers))

    def _refuse(self, answers: _Answers, _: object) -> None:
        answers.put((None, self._refusal() or Revoked()))

    async def close(self) -> None:
        with self._closing:
            self._closed = True
        if self._calls or self._generators:
            await finish(self._end_leftovers())

    async def _end_leftovers(self) -> None:
        self.cancel_calls()
        if self._calls:
            await asyncio.wait(list(self._calls))
        while self._generators:
            await self._generators.pop().aclose()

    def _refusal(self) -> Exception | None:
        if self._closed:
            return RuntimeError(self._ended)
        return Revoked() if self._run is not None and self._run.revoked else None

    def _submit(self, function: Callable[[], Any]) -> Any:
        answers: _Answers = SimpleQueue()
        with self._closing:
            if (refusal := self._refusal()) is not None:
                raise refusal
            if get_ident() == self._loop_thread:
                raise RuntimeError("this call blocks, so it cannot be made from async code")
            self._loop.call_soon_threadsafe(self._start, function, answers, context=self._context)
        try:
            result, error = answers.get()
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(self._cancel, answers)
            raise
        if error is not None:
            raise error
        return result

    def _cancel(self, answers: _Answers) -> None:
        for task in [task for task, its in self._calls.items() if its is answers]:
            task.cancel()

    def _start(self, function: Callable[[], Any], answers: _Answers) -> None:
        if (refusal := self._refusal()) is not None:
            answers.put((None, refusal))
        else:
            self._calls[self._loop.create_task(self._answer(function, answers))] = answers

    async def _answer(self, function: Callable[[], Any], answers: _Answers) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            answers.put((await call(function), None))
        except asyncio.CancelledError:
            self._refuse(answers, task)
        except (Exception, SystemExit) as error:
            answers.put((None, error))
        finally:
            self._calls.pop(task, None)


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking twin of an async method, with its overloads and its docstring.

    It is for a class that keeps the object in `_async`, and a `Portal` in `_portal`.
    """
    name = method.__name__

    @wraps(method, updated=())  # Its attributes would mark this function as async.
    def mirror(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._portal.wait(getattr(self._async, name), *args, **kwargs)
        return result

    return mirror


async def in_thread(function: Callable[..., Any], *args: Any, portal: Portal | None = None) -> Any:
    """Call `function` for the current run. A cancellation is raised once the thread has ended."""
    run = current_run.get()
    assert run is not None
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def enter() -> None:
        if outcome.set_running_or_notify_cancel():
            run.thread = get_ident()
            try:
                outcome.set_result(function(*args))
            except StopIteration as error:  # It could not pass through a coroutine.
                outcome.set_exception(RuntimeError(f"the function raised {error!r}"))
            except BaseException as error:
                outcome.set_exception(as_failure(error))

    run.thread = 0
    try:
        await run.keys.runtime.threads.run(enter)
    except asyncio.CancelledError:
        run.revoked = True
        if portal is not None:
            portal.cancel_calls()
        if not outcome.cancel():
            await finish(portal.outlast(_outlast(outcome)) if portal else _outlast(outcome))
        raise
    finally:
        run.thread, run.revoked = None, False
        if portal is not None:
            await portal.close()
    result = outcome.result()
    if not inspect.iscoroutine(result):
        return result
    if portal is None:
        return await result
    result.close()
    raise PermanentError(
        f"{getattr(function, '__name__', 'the function')} is a plain function, so its context "
        "blocks, yet it returned a coroutine; make it `async def`"
    )


async def _outlast(outcome: concurrent.futures.Future[Any]) -> None:
    with suppress(Revoked):
        if inspect.iscoroutine(result := await asyncio.wrap_future(outcome)):
            result.close()
