"""The process that runs one version of the operator's code, on the session's control plane.

It installs what `controllerkit manifests` would, and runs the manager as that service account.
No client in this process can connect to another server.
"""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, MutableMapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import structlog
from structlog.processors import CallsiteParameter, CallsiteParameterAdder

from controllerkit._loading import load_manager
from controllerkit._stacks import PACKAGE
from controllerkit._tasks import together
from controllerkit._text import printable
from controllerkit.apply import apply_set, delete_set
from controllerkit.cli.common import console, say
from controllerkit.cli.dev_command.source_files import import_folders
from controllerkit.cli.trace import say_with_time, traced
from controllerkit.client import Client, confine_to
from controllerkit.errors import AlreadyExists, Error
from controllerkit.manager import (
    GROUP_LABEL,
    CustomKinds,
    Manager,
    Roles,
    parse_address,
    run,
    wait_until_granted,
)
from controllerkit.objects import Key, ListOptions
from controllerkit.testing import install, register_webhooks

HOME = "default"
ACCOUNT = "operator"

_CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"
_INSTALLER = "controllerkit-dev"
_LEASE = "coordination.k8s.io/v1/Lease"
_SECONDS_BETWEEN_REPORTS = 1


class _Session:
    """The socket to the parent process. It tells where the code is, and when that has started."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lock = threading.Lock()
        threading.Thread(target=self._attend, daemon=True).start()

    def report(self, *, started: bool = False) -> None:
        message = json.dumps({"folders": import_folders(), "started": started})
        with self._lock, suppress(OSError):
            self._socket.sendall(f"{message}\n".encode())

    def _attend(self) -> None:
        """Report new import folders, also while an import hangs. Exit if the parent has died."""
        self._socket.settimeout(_SECONDS_BETWEEN_REPORTS)
        known = 0
        while True:
            try:
                self._socket.recv(1)
            except TimeoutError:
                if known != (known := len(sys.path_importer_cache)):
                    self.report()
                continue
            except OSError:
                pass
            os.kill(os.getpid(), signal.SIGKILL)


def main(descriptor: str, kubeconfig: str, target: str, *kinds: str) -> None:
    session, admin = _Session(int(descriptor)), Client(kubeconfig)
    confine_to(admin.server)
    # Python takes a file for unchanged if it has the same size and was saved in the same second.
    sys.dont_write_bytecode = True
    try:
        manager = load_manager(target)
    except Error as error:
        for line in str(error).split("\n"):
            say_with_time(console(), ("✗ ", "bold red"), (printable(line), "red"))
        sys.exit(1)
    finally:
        session.report()
    # Whichever cluster the code chose for its manager, it gets this one.
    manager.client.raw.session.redirect(Client(os.environ["KUBECONFIG"]).raw.session.load)
    run(traced(_installed(manager, admin, kinds, session), HOME))


@asynccontextmanager
async def _installed(
    manager: Manager, admin: Client, kinds: Sequence[str], session: _Session
) -> AsyncIterator[Manager]:
    _quieten_library()
    roles = await Roles.of(manager, HOME, kinds)
    async with admin, AsyncExitStack() as claims:
        manager.http = manager.http and _on_loopback(manager.http, claims)
        manager.metrics = manager.metrics and _on_loopback(manager.metrics, claims)
        await together(
            [_define(admin, manager, roles), _grant(admin, roles), _free_leases(admin, manager)]
        )
        if manager.builder is not None and not kinds:
            say(console(), ("note: give the kinds of the builder's controllers with --kind", "dim"))
        async with register_webhooks(admin, manager), manager:
            served = "probes" if manager.metrics else "probes and metrics"
            where = f"; {served} at http://{manager.http}" if manager.http else ""
            where += f"; metrics at https://{manager.metrics}" if manager.metrics else ""
            say_with_time(console(), (f"{manager.name} is running", "green"), (where, "dim"))
            session.report(started=True)
            yield manager


async def _define(admin: Client, manager: Manager, roles: Roles) -> None:
    """Install the manager's `crds`. Converted kinds are left to `register_webhooks`.

    Without `crds`, its own classes get a CRD, unless somebody else has installed one.
    """
    kinds = CustomKinds(roles.runnables, roles.catalogue.classes)
    wanted = kinds.unconverted(kinds.possibly_ours() if manager.crds is None else manager.crds)
    if manager.crds is None:
        wanted = [each for each in wanted if not await _is_foreign(admin, each["metadata"]["name"])]
    await install(admin.view(field_manager=_INSTALLER), *wanted)


async def _is_foreign(admin: Client, definition: str) -> bool:
    stored = await admin.get(_CRD, definition)
    return stored is not None and not any(
        each["manager"] == _INSTALLER and "f:versions" in each["fieldsV1"].get("f:spec", {})
        for each in stored["metadata"].get("managedFields", ())
    )


async def _grant(admin: Client, roles: Roles) -> None:
    """Make these the account's only roles, and wait until the API server goes by them."""
    objects = roles.objects(ACCOUNT)
    for name in {obj["metadata"].get("namespace") or HOME for obj in objects} - {HOME}:
        with suppress(AlreadyExists):
            await admin.create(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
            )
    if not objects:
        await delete_set(admin, ACCOUNT, record_namespace="kube-system")
        return
    result = await apply_set(admin, ACCOUNT, objects, record_namespace="kube-system")
    if result.created or result.changed:
        async with Client() as operator:
            await wait_until_granted(operator, list(roles.permissions), "the operator")


async def _free_leases(admin: Client, manager: Manager) -> None:
    """Delete the previous process's Leases. If it was killed, this one would wait them out."""
    if (lease := manager.lease) is not None:
        await admin.delete(_LEASE, Key(lease.namespace or HOME, lease.name))
    if (shards := manager.shards) is not None:
        group = ListOptions(shards.namespace or HOME, labels={GROUP_LABEL: shards.name})
        for each in await admin.list(_LEASE, group):
            await admin.delete(_LEASE, Key.of(each))


def _on_loopback(address: str, claims: AsyncExitStack) -> str:
    """The operator's own port, or any other if that is taken.

    The manager binds it only later, and another session may find it free meanwhile. So sessions
    claim the UDP port of the same number, which only one of them can get.
    """
    try:
        # The claim comes first, or our probe could be in the way of the session that has it.
        wanted = ("127.0.0.1", parse_address(address).port)
        claims.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(wanted)
        with socket.create_server(wanted) as free:
            return f"127.0.0.1:{free.getsockname()[1]}"
    except OSError:
        return "127.0.0.1:0"


def _quieten_library() -> None:
    """Drop controllerkit's routine log lines, and those that the trace repeats."""

    def drop(logger: object, method: str, line: MutableMapping[str, Any]) -> Any:
        failed_run = method == "error" and "woken_by" in line and "exception" not in line
        if line.pop("pathname").startswith(PACKAGE) and (method == "info" or failed_run):
            raise structlog.DropEvent
        return line

    if not os.environ.get("CONTROLLERKIT_LOG_LEVEL"):
        caller = CallsiteParameterAdder([CallsiteParameter.PATHNAME])
        structlog.configure(processors=[caller, drop, *structlog.get_config()["processors"]])


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(*sys.argv[1:])
