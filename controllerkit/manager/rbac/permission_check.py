"""The check at the start, which names every missing permission at once.

It fails the start only for a permission that the cluster has denied. If the check itself fails, the
start goes on, and whichever step meets the same problem reports it.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec

from controllerkit._log import log
from controllerkit._tasks import for_each
from controllerkit.client import Client, Granted, granted_in, review
from controllerkit.errors import Error, Forbidden, KindNotServed, WaitTimeout
from controllerkit.manager.manager import Manager
from controllerkit.manager.rbac.rules import (
    Necessity,
    Permission,
    Rules,
    Served,
    declared_kinds,
    runnables_of,
)
from controllerkit.manager.webhook_server import WebhookServer, endpoints_of
from controllerkit.objects import Kind, ListOptions

_LONGEST_SECONDS = 15
_GRANT_SECONDS = 60
_SINGLE_REVIEWS = 200
_EVERYTHING = Permission(None, "*", "*", "", "*")


class _User(msgspec.Struct):
    username: str = ""


class _Identity(msgspec.Struct, rename="camel"):
    user_info: _User = msgspec.field(default_factory=_User)


class _Decision(msgspec.Struct):
    allowed: bool = False


async def check_permissions(manager: Manager) -> None:
    """Raise `Forbidden` for what the manager is certain to need, and warn of what it may need."""
    client, user = manager.client, ""
    try:
        async with asyncio.timeout(min(_LONGEST_SECONDS, manager.sync_timeout / 2)):
            needs, instead = await _needs_of(manager)
            checked = sorted((each for each in needs if needs[each]), key=lambda each: -needs[each])
            least = dict.fromkeys(other for each in checked for other in sorted(instead[each]))
            denied = set(await lacking(client, list(least)))
            missing = [each for each in checked if not denied.isdisjoint(instead[each])]
            if certain := [each for each in missing if needs[each] is Necessity.CERTAIN]:
                with suppress(Error):
                    user = await user_of(client)
    except (Error, TimeoutError):
        return
    if certain:
        possible = [each for each in missing if needs[each] is Necessity.POSSIBLE]
        lines = [f'forbidden for {user or "this user"}, who runs the manager "{manager.name}":']
        lines += [f"  {line}" for line in _sentences(certain)]
        if possible:
            lines += ["it may also need these:", *(f"  {line}" for line in _sentences(possible))]
        lines.append("grant these; `controllerkit manifests` prints the roles")
        raise Forbidden("\n".join(lines), 403, "Forbidden")
    if missing:
        log.warning("lacking permissions that a reconcile may need", missing=_sentences(missing))


async def _needs_of(
    manager: Manager,
) -> tuple[dict[Permission, Necessity], dict[Permission, set[Permission]]]:
    client, runnables = manager.client, runnables_of(manager.runnables, members=False)
    declared = dict.fromkeys(declared_kinds(runnables))
    has_rules = any(getattr(each, "rbac", None) for each in runnables)
    selects = isinstance(manager._scope, ListOptions)
    has_rules |= any(endpoints_of(x).self_signed for x in runnables if isinstance(x, WebhookServer))
    if not (declared or has_rules or selects or manager.fleet or manager.lease or manager.shards):
        return {}, {}
    places: dict[Kind, Served] = {}

    async def locate(kind: Kind) -> None:
        try:
            found = await client.resolve(kind)
        except KindNotServed:
            if kind in declared:
                raise
        else:
            has_status = "status" in found.subresources
            places[kind] = Served(found.gvk.group, found.plural, found.namespaced, has_status)

    await for_each(declared | dict.fromkeys(cache.kind for cache in manager.caches), locate)
    rules = Rules(manager, runnables, places, lambda: client.namespace)
    any_certain = Necessity.CERTAIN in rules.permissions.values()
    return rules.permissions if any_certain else {}, rules.instead


async def user_of(client: Client) -> str:
    """The name under which the API server knows this client."""
    found = await review(client, "authentication", "SelfSubjectReview", {}, _Identity)
    return found.user_info.username


async def wait_until_granted(client: Client, wanted: Sequence[Permission], user: str) -> None:
    """Wait for new roles to take effect. The API server authorizes from a cache of them."""
    now = asyncio.get_running_loop().time
    deadline = now() + _GRANT_SECONDS
    while missing := await lacking(client, wanted):
        if now() > deadline:
            raise WaitTimeout(f"the roles of {user} did not take effect", missing)
        await asyncio.sleep(0.02)


async def lacking(client: Client, wanted: Sequence[Permission]) -> list[Permission]:
    """Those of `wanted` that the cluster denies. Under RBAC this takes a request a namespace."""
    left, complete = dict.fromkeys(wanted), True

    async def strike_allowed(namespace: str | None) -> None:
        nonlocal complete
        granted = await granted_in(client, namespace)
        complete = complete and not granted.incomplete
        for each in list(left):
            if namespace in (None, each.namespace) and _is_granted(granted, each):
                del left[each]

    if left:
        await strike_allowed(None)
    await for_each({each.namespace for each in left} - {None}, strike_allowed)
    # The rules leave out what a privileged group, or an authorizer other than RBAC, allows.
    if not left or (complete and not await _is_allowed(client, next(iter(left)))):
        return list(left)
    if await _is_allowed(client, _EVERYTHING):
        return []
    denied = set()

    async def ask(each: Permission) -> None:
        if not await _is_allowed(client, each):
            denied.add(each)

    await for_each(list(left)[:_SINGLE_REVIEWS], ask)
    return [each for each in left if each in denied]


def _is_granted(granted: Granted, wanted: Permission) -> bool:
    if wanted.group is None:
        return granted.allows_url(wanted.verb, wanted.resource)
    return granted.allows(wanted.verb, wanted.group, wanted.resource, wanted.name)


async def _is_allowed(client: Client, wanted: Permission) -> bool:
    resource, _, subresource = wanted.resource.partition("/")
    attributes = wanted._asdict() | {"resource": resource, "subresource": subresource}
    spec = {"resourceAttributes": attributes | {"namespace": wanted.namespace or ""}}
    if wanted.group is None:
        spec = {"nonResourceAttributes": {"path": wanted.resource, "verb": wanted.verb}}
    return (
        await review(client, "authorization", "SelfSubjectAccessReview", spec, _Decision)
    ).allowed


def _sentences(permissions: Iterable[Permission]) -> list[str]:
    """Such as: cannot list secrets in namespace "shop", nor watch or get them."""
    verbs: dict[str, list[str]] = {}
    for namespace, group, resource, name, verb in permissions:
        plural, slash, subresource = resource.partition("/")
        what = f"{plural}.{group}{slash}{subresource}" if group else resource
        what += f' "{name}"' if name else ""
        if group is not None:
            what += f' in namespace "{namespace}"' if namespace else " in the whole cluster"
        verbs.setdefault(what, []).append(verb)
    return [
        f"cannot {first} {what}" + (f", nor {' or '.join(others)} them" if others else "")
        for what, (first, *others) in verbs.items()
    ]
