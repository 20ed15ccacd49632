"""A real Kubernetes control plane on loopback, which leaves no process or file behind."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from controllerkit._checks import check_positive
from controllerkit._tasks import finish
from controllerkit.client import Client
from controllerkit.errors import ConfigError
from controllerkit.manager import Manager
from controllerkit.objects import Kind
from controllerkit.testing._assets import (
    API_SERVER,
    Pause,
    choose_version,
    find_assets,
    require_extra,
)
from controllerkit.testing._grants import client_for, grant

if TYPE_CHECKING:
    from controllerkit.testing._servers import Servers

T = TypeVar("T")

_POLL_SECONDS = 0.1


class ControlPlane:
    """Runs etcd and kube-apiserver, with RBAC on, inside a `with` or `async with` block.

    `controllers=True` adds kube-controller-manager, for garbage collection, namespace deletion,
    Deployments, ReplicaSets, StatefulSets, DaemonSets, Jobs, CronJobs, Endpoints, EndpointSlices,
    service accounts, quotas and aggregated ClusterRoles. `version` is a Kubernetes version such as
    "1.30"; by default `CONTROLLERKIT_KUBERNETES_VERSION`, else "1.34". `api_server_flags` come
    after the built-in flags. `timeout` is how many seconds each program may take to start.

    The programs come from the folder `KUBEBUILDER_ASSETS` if that is set, whatever `version` says.
    It needs `etcd` and `kube-apiserver`, and with `controllers` also `kube-controller-manager`.
    Otherwise they are installed from conda-forge on first use. No process or file of a control
    plane is left behind, even when the process that started it is killed.
    """

    def __init__(
        self,
        controllers: bool = False,
        version: str | None = None,
        *,
        api_server_flags: Sequence[str] = (),
        timeout: float = 180,
    ) -> None:
        if isinstance(api_server_flags, str):
            raise TypeError(f"api_server_flags must be a list, such as [{api_server_flags!r}]")
        check_positive("timeout", timeout)
        self.controllers = controllers
        self._version = choose_version(version)
        self._flags = tuple(api_server_flags)
        self._timeout = timeout
        self._stack = contextlib.ExitStack()
        self._running: Servers | None = None
        self._busy = threading.Lock()

    def __enter__(self) -> Self:
        self._start(lambda: time.sleep(_POLL_SECONDS))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._running = None
        self._stack.close()

    async def __aenter__(self) -> Self:
        self._refuse_second_start()
        try:
            await self._in_thread(self._start)
        except asyncio.CancelledError:
            # The start may have succeeded just as it was cancelled.
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await finish(self._in_thread(lambda _: self.__exit__()))

    @property
    def server(self) -> str:
        """The API server's URL, which restarts do not change."""
        return self._servers.url

    @property
    def kubeconfig(self) -> Path:
        """The administrator's kubeconfig. The programs' logs are in the same folder."""
        return self._servers.kubeconfig

    @property
    def assets(self) -> Path:
        """The folder of the programs."""
        return self._servers.assets

    @property
    def kubectl(self) -> Path:
        """The kubectl that came with the programs."""
        return self.assets / "kubectl"

    def kubeconfig_for(
        self, user: str | None = None, *, groups: Sequence[str] = (), namespace: str | None = None
    ) -> Path:
        """A kubeconfig for a user who has no rights until RBAC grants them.

        Without `user` it is the administrator's. `namespace` is its default namespace.
        """
        return self._servers.credentials.kubeconfig(self.server, user, groups, namespace)

    def client(
        self, *, user: str | None = None, namespace: str | None = None, **options: Any
    ) -> Client:
        """A client, not yet entered, for the administrator or `user`. `options` go to `Client`."""
        return Client(self.kubeconfig_for(user, namespace=namespace), **options)

    async def grant(
        self, manager: Manager, *, namespace: str | None = None, kinds: Iterable[Kind] = ()
    ) -> str:
        """Make a user with only the manager's generated RBAC, and return the user's name.

        `namespace` is where the manager would be deployed: by default its client's, else the first
        of its `namespaces`, else `default`. `kinds` are those that its builder will be given.
        """
        return await grant(self.client, manager, namespace, kinds)

    def client_for(
        self,
        manager: Manager,
        *,
        namespace: str | None = None,
        kinds: Iterable[Kind] = (),
        **options: Any,
    ) -> contextlib.AbstractAsyncContextManager[Client]:
        """Give a client with the rights of `grant`, and make the manager use it.

        Enter this before the manager. `options` go to `Client`.
        """
        return client_for(self.client, manager, namespace, kinds, partial(self.client, **options))

    async def stop_api_server(self) -> None:
        """Kill the API server, as a crash would. etcd keeps its data."""
        await self._in_thread(lambda _: self._servers.group.kill(API_SERVER))

    async def start_api_server(self) -> None:
        """Start the API server again, unless it runs, and wait until it is ready."""
        await self._in_thread(self._servers.start_api_server)

    async def restart_api_server(self) -> None:
        """Kill and start the API server. Its watch cache forgets all earlier versions."""
        await self.stop_api_server()
        await self.start_api_server()

    async def compact(self) -> None:
        """Make etcd forget every version so far.

        The API server still serves what its watch cache holds, until it is restarted. With the
        flag `--watch-cache=false`, old versions and continue tokens expire at once.
        """
        await self._in_thread(lambda _: self._servers.compact())

    async def snapshot(self) -> Path:
        """Save etcd's state for `restore`. No connection is cut."""
        return await self._in_thread(lambda _: self._servers.snapshot())

    async def restore(self, snapshot: Path) -> None:
        """Take etcd back to a snapshot, resource versions included, and restart the programs."""
        await self._in_thread(lambda pause: self._servers.restore(snapshot, pause))

    def check_alive(self) -> None:
        """Raise `ConfigError`, with the end of its log, if one of the programs has crashed."""
        self._servers.check()

    @property
    def _servers(self) -> "Servers":
        if self._running is None:
            raise RuntimeError("this ControlPlane is not running; enter it with `with` first")
        return self._running

    def _refuse_second_start(self) -> None:
        if self._running is not None:
            raise RuntimeError("this ControlPlane is already running")

    def _start(self, pause: Pause) -> None:
        self._refuse_second_start()
        if os.name != "posix":
            raise ConfigError("the local control plane needs Linux or macOS")
        require_extra("cryptography")
        assets = find_assets(self._version, self.controllers, pause)
        from controllerkit.testing._servers import Servers

        with contextlib.ExitStack() as stack:
            servers = Servers(
                stack,
                assets,
                controllers=self.controllers,
                flags=self._flags,
                timeout=self._timeout,
            )
            servers.start(pause)
            self._stack, self._running = stack.pop_all(), servers

    async def _in_thread(self, work: Callable[[Pause], T]) -> T:
        """Run blocking work, one piece at a time. A cancellation ends it at its next pause."""
        given_up = threading.Event()

        def pause() -> None:
            if given_up.wait(_POLL_SECONDS):
                raise asyncio.CancelledError

        def run() -> T:
            with self._busy:
                return work(pause)

        async def ended() -> None:
            await asyncio.gather(thread, return_exceptions=True)

        thread = asyncio.get_running_loop().run_in_executor(None, run)
        try:
            await asyncio.wait([thread])
        except asyncio.CancelledError:
            given_up.set()
            await finish(ended())
            raise
        return thread.result()
