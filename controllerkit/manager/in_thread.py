"""A manager in a thread of its own, for Django, Flask and other programs without an event loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from controllerkit.controller import (
    Health,
    HostThread,
    Portal,
    Reconciler,
    SyncClient,
    blocking_twin,
    sync_client,
)
from controllerkit.manager.manager import Manager
from controllerkit.manager.observability.explanation import Explanation


class SyncManager:
    """A running `Manager` without `await`, as `in_thread` yields it. Any thread may use it."""

    def __init__(self, manager: Manager, thread: HostThread) -> None:
        self._async = manager
        self._thread = thread

    @property
    def _portal(self) -> Portal:
        return self._thread.portal()

    @property
    def client(self) -> SyncClient:
        """It is fenced. A request's handler writes through `client.unfenced()`."""
        return sync_client(self._async.client, self._thread)

    @property
    def is_leader(self) -> bool:
        return self._async.is_leader

    get = blocking_twin(Manager.get)
    list = blocking_twin(Manager.list)
    start = blocking_twin(Manager.start)
    stop = blocking_twin(Manager.stop)
    restart = blocking_twin(Manager.restart)
    set_namespaces = blocking_twin(Manager.set_namespaces)
    wait = blocking_twin(Manager.wait)

    def request_stop(self) -> None:
        self._portal.call(self._async.request_stop)

    def health(self) -> Health:
        return self._portal.call(self._async.health)

    def explain(
        self, controller: Reconciler[Any] | str, key: Any, cluster: str | None = None
    ) -> Explanation:
        return self._portal.call(self._async.explain, controller, key, cluster)


@contextmanager
def in_thread(manager: Manager) -> Iterator[SyncManager]:
    thread = HostThread(manager, "manager")
    thread.open()
    try:
        yield SyncManager(manager, thread)
    except BaseException:
        thread.close(quietly=True)  # As in `async with`, the block's own error comes first.
        raise
    thread.close()
