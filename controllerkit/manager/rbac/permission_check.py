"""The check at the start, which names every missing permission at once.

It fails the start only for a permission that the cluster has denied. If the check itself fails, the
start goes on, and whichever step meets the same problem reports it.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from controllerkit._log import log
from controllerkit._tasks import for_each
from controllerkit.client import Client
from controllerkit.errors import DecodeError, Error, Forbidden, KindNotServed, WaitTimeout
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
# A SelfSubjectRulesReview needs a namespace. For one that cannot exist, it returns only the
# cluster-wide rules.
_NO_NAMESPACE = "controllerkit.no-namespace"
_EVERYTHING = Permission(None, "*", "*", "", "*")


class _Rule(msgspec.Struct, rename="camel"):
    verbs: list[str] | None = None
    api_groups: list[str] | None = None
    resources: list[str] | None = None
    resource_names: list[str] | None = None
    urls: list[str] | None = msgspec.field(default=None, name="nonResourceURLs")

    def allows(self, wanted: Permission) -> bool:
        if not _has(self.verbs, wanted.verb):
            return False
        if wanted.group is None:
            return any(
                url == wanted.resource or (url[-1:] == "*" and wanted.resource.startswith(url[:-1]))
                for url in self.urls or ()
            )
        subresource = wanted.resource.partition("/")[2]
        return (
            _has(self.api_groups, wanted.group)
            and (_has(self.resources, wanted.resource) or _has(self.resources, f"*/{subresource}"))
            and (not self.resource_names or wanted.name in self.resource_names)
        )


class _User(msgspec.Struct):
    username: str = ""


class _Status(msgspec.Struct, rename="camel"):
    """The answer to any of the three reviews."""

    resource_rules: list[_Rule] | None = None
    non_resource_rules: list[_Rule] | None = None
    incomplete: bool = False
    allowed: bool = False
    user_info: _User | None = None


class _Review(msgspec.Struct):
    status: _Status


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
    status = await _review(client, "authentication.k8s.io", "SelfSubjectReview", {})
    return status.user_info.username if status.user_info else ""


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
        spec = {"namespace": namespace or _NO_NAMESPACE}
        status = await _review(client, "authorization.k8s.io", "SelfSubjectRulesReview", spec)
        complete = complete and not status.incomplete
        rules = [*(status.resource_rules or ()), *(status.non_resource_rules or ())]
        for each in list(left):
            if namespace in (None, each.namespace) and any(rule.allows(each) for rule in rules):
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


async def _is_allowed(client: Client, wanted: Permission) -> bool:
    resource, _, subresource = wanted.resource.partition("/")
    attributes = wanted._asdict() | {"resource": resource, "subresource": subresource}
    spec = {"resourceAttributes": attributes | {"namespace": wanted.namespace or ""}}
    if wanted.group is None:
        spec = {"nonResourceAttributes": {"path": wanted.resource, "verb": wanted.verb}}
    return (await _review(client, "authorization.k8s.io", "SelfSubjectAccessReview", spec)).allowed


async def _review(client: Client, group: str, kind: str, spec: dict[str, Any]) -> _Status:
    body = {"apiVersion": f"{group}/v1", "kind": kind} | ({"spec": spec} if spec else {})
    path = f"/apis/{group}/v1/{kind.lower()}s"
    reply = await client.raw.request("POST", path, body=body, retry=False)
    try:
        return msgspec.json.decode(reply, type=_Review).status
    except msgspec.DecodeError as error:
        raise DecodeError(f"the answer to a {kind} is malformed: {error}") from None


def _has(values: list[str] | None, value: str) -> bool:
    return values is not None and (value in values or "*" in values)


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
