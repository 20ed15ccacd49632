"""Users who have a manager's generated RBAC, and nothing more."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from controllerkit.client import Client
from controllerkit.errors import WaitTimeout
from controllerkit.manager import Manager, Roles, connect, given_client, lacking
from controllerkit.objects import Kind

# `ControlPlane.client`, or the same through a proxy.
Connect = Callable[..., Client]

_TIMEOUT_SECONDS = 60


def home_of(manager: Manager, namespace: str | None) -> str:
    """The namespace in which the manager is taken to be deployed."""
    if not isinstance(manager, Manager):
        raise TypeError(f"expected a Manager, not {type(manager).__name__}")
    if namespace is not None:
        return namespace
    if given_client(manager) is not None:
        return manager.client.namespace
    return manager.namespaces[0] if manager.namespaces else "default"


async def grant(
    direct: Connect, manager: Manager, namespace: str | None, kinds: Iterable[Kind]
) -> str:
    home, account = home_of(manager, namespace), f"operator-{secrets.token_hex(4)}"
    rights = await Roles.of(manager, home, kinds)
    user = f"system:serviceaccount:{home}:{account}"
    async with direct() as admin:
        for each in rights.objects(account):
            await admin.create(each)
    # The API server authorizes from a cache of the roles.
    deadline = asyncio.get_running_loop().time() + _TIMEOUT_SECONDS
    async with direct(user=user) as client:
        while missing := await lacking(client, list(rights.permissions)):
            if asyncio.get_running_loop().time() > deadline:
                raise WaitTimeout(f"the roles of {user} did not take effect", missing)
            await asyncio.sleep(0.02)
    return user


@asynccontextmanager
async def client_for(
    direct: Connect,
    manager: Manager,
    namespace: str | None,
    kinds: Iterable[Kind],
    make_client: Connect,
) -> AsyncIterator[Client]:
    home = home_of(manager, namespace)
    if manager.started_at is not None:
        raise RuntimeError("the manager has started already; enter client_for(manager) first")
    user = await grant(direct, manager, home, kinds)
    async with make_client(user=user, namespace=home) as client:
        connect(manager, client)
        yield client
