"""Users who have a manager's generated RBAC, and nothing more."""

import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from controllerkit.client import Client
from controllerkit.manager import Manager, Roles, connect, given_client, wait_until_granted
from controllerkit.objects import Kind

# `ControlPlane.client`, or the same through a proxy.
Connect = Callable[..., Client]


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
    async with direct(user=user) as client:
        await wait_until_granted(client, list(rights.permissions), user)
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
