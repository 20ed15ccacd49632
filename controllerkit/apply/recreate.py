"""Decides whether deleting an object and creating it again is called for, is safe, and would help.

A refusal does not say whether a field is immutable or just wrong. So the server is asked, by a dry
run, whether it would accept the object as new. Nothing here writes.
"""

import re
import secrets
from typing import NamedTuple

import msgspec

from controllerkit._json import Json
from controllerkit.apply.desired import Desired
from controllerkit.apply.digests import changed_parts, part_of
from controllerkit.apply.field_sets import (
    ABSENT,
    annotation_steps,
    copied,
    differences,
    members,
    set_value,
    value_at,
)
from controllerkit.apply.ownership import (
    DIGESTS,
    PRUNE,
    lost_values,
    takes_its_claims,
    why_it_stays,
)
from controllerkit.apply.takeover import own_fields
from controllerkit.client import Client, Write
from controllerkit.errors import AlreadyExists, ApiError, Forbidden, KindNotServed, PermanentError
from controllerkit.objects import GVK, ListOptions, Quantity, Selector

_QUOTA = GVK("", "v1", "ResourceQuota")
_IP_ADDRESS = GVK("networking.k8s.io", "v1", "IPAddress")
_REQUESTED = re.compile(r"exceeded quota: .*?, requested: (\S+), used: ")
_RUN_ONCE = (("batch", "Job"), ("", "Pod"))
_CHARGED = ("NodePort", "LoadBalancer")
_POD_LIMITS = ("cpu", "memory", "ephemeral-storage", "hugepages-", "requests.")
_POD_LABELS = ("f:spec", "f:template", "f:metadata", "f:labels")


class Revision(NamedTuple):
    """Whether we `changed` the body, and that `body` with the values that the server chose."""

    changed: bool
    body: Json


async def revision(client: Client, desired: Desired, body: Json, live: Json) -> Revision:
    """Tell our changes from what a mutating webhook made of the parts that we did not change."""
    manager, before = client.raw.field_manager, value_at(live, annotation_steps(DIGESTS))
    different = {at: who for at, who in differences(body, live).items() if part_of(at)}
    changed = changed_parts(desired.digests, before) if isinstance(before, str) else None
    if changed is not None:
        # What only another writer holds is drift, which the apply is there to correct.
        rewritten = [at for at, holders in different.items() if manager in holders or not holders]
    else:
        # It was made without `recreate`. What the body gives today stands in for the digests.
        trial, rewritten = await _created_aside(client, desired, live), list(different)
        paths = [at for at in different if value_at(trial, at) != value_at(live, at)]
        owned = members(own_fields(live, manager) or {})
        paths += [at for at in owned if value_at(body, at) is ABSENT]
        changed = set(filter(None, map(part_of, paths)))
    result: Json = copied(body)
    for at in rewritten:
        if part_of(at) not in changed:
            set_value(result, at, value_at(live, at))
    return Revision(bool(changed), result)


async def _created_aside(client: Client, desired: Desired, live: Json) -> Json:
    """The object as the server would create it now, found by a dry run under a spare name."""
    body = _without_own_ports(desired.body_after(live), live)
    name = f"{desired.key.name[:-6] or 'x'}{secrets.token_hex(3)}"
    body["metadata"]["name"] = name
    write = Write("create", desired.resource, desired.key._replace(name=name), body, dry_run=True)
    try:
        made: Json = msgspec.json.decode(await client.raw.write(write))
    except ApiError as error:
        if error.status not in (403, 422):
            raise
        await check_recreation(client, desired, live)  # It has the better message, if it applies.
        if desired.resource.gvk[::2] not in _RUN_ONCE:
            return body  # Every difference then counts as our change.
        raise PermanentError(
            f"{desired} is not recreated: it was made without `recreate`, and whether its body "
            f"has changed since cannot be found out ({error}); delete it if it is to be made again"
        ) from None
    return made


async def check_recreation(client: Client, desired: Desired, live: Json) -> None:
    """Raise why `live` must not be replaced, if there is a reason."""
    body, gvk = desired.body_after(live), desired.resource.gvk
    # A body that protects itself from pruning and asks to be recreated means both.
    if value_at(body, annotation_steps(PRUNE)) is ABSENT and (
        reason := why_it_stays(gvk, {"metadata": live["metadata"]}, applied=True)
    ):
        step = f'delete it, or annotate it {PRUNE}: "enabled"'
        raise PermanentError(f"{desired} is not recreated: {reason}; {step}")
    if value_at(live, annotation_steps(PRUNE)) != "enabled" and (
        lost := lost_values(live, body, client.raw.field_manager)
    ):
        step = f'send that too, or annotate it {PRUNE}: "enabled"'
        raise PermanentError(f"{desired} is not recreated: {lost[0]} would be lost; {step}")
    consents = (value_at(each, annotation_steps(PRUNE)) == "enabled" for each in (live, body))
    if desired.has_initial_secret and not any(consents):
        cause = "a crash between the delete and the create would lose its `initial` value"
        step = f'keep that value in a Secret of its own, or annotate it {PRUNE}: "enabled"'
        raise PermanentError(f"{desired} is not recreated: {cause}; {step}")
    is_service = gvk[::2] == ("", "Service")
    trial = _without_own_ports(body, live)
    try:
        await client.raw.write(Write("create", desired.resource, desired.key, trial, dry_run=True))
    except AlreadyExists:
        pass  # Validation and admission come first, so both have passed.
    except Forbidden as error:
        await _check_quotas(client, desired, error)
    if is_service:
        await _check_address(client, desired, body, live)
    if desired.recreate == "Orphan":
        _check_adoption(desired, body, live)
    elif takes_its_claims(live):
        raise PermanentError(
            f"{desired} is not recreated: its claims would be deleted with it; "
            'use recreate="Orphan"'
        )


def _without_own_ports(body: Json, live: Json) -> Json:
    """A dry run would find the Service's own node ports taken."""
    trial: Json = copied(body)
    if (live["apiVersion"], live["kind"]) != ("v1", "Service"):
        return trial
    held = {port.get("nodePort") for port in live["spec"].get("ports") or ()}
    held.add(live["spec"].get("healthCheckNodePort"))
    spec = trial.get("spec") or {}
    for port in spec.get("ports") or ():
        if port.get("nodePort") in held and spec.get("type") in ("NodePort", "LoadBalancer"):
            port.pop("nodePort", None)
    if spec.get("healthCheckNodePort") in held and spec.get("externalTrafficPolicy") == "Local":
        spec.pop("healthCheckNodePort", None)
    return trial


async def _check_quotas(client: Client, desired: Desired, error: Forbidden) -> None:
    """Raise unless quotas object only to one more object of this kind, which there will not be."""
    found = error.search(_REQUESTED)
    counts = (f"count/{desired.resource}", str(desired.resource))
    if found is None or not set(found[1].split(",")) <= {f"{name}=1" for name in counts}:
        raise error
    # The refusal is the same for a quota that is full and one that is overdrawn, and it names only
    # the first that objects.
    try:
        quotas = await client.list(_QUOTA, ListOptions(desired.key.namespace))
    except Forbidden:
        step = "to know if it fits once the old one is gone, allow list on resourcequotas"
        error.args = (f"{error}; {step}",)
        raise error from None
    for status in (quota.get("status") or {} for quota in quotas):
        for name, limit in (status.get("hard") or {}).items():
            # What the object needs besides its count is unknown, so any other limit may refuse it.
            is_count = name in counts
            if is_count or _may_be_charged(name, desired):
                used = Quantity((status.get("used") or {}).get(name, 0))
                if used > Quantity(limit) or not is_count:
                    raise error


def _may_be_charged(limit: str, desired: Desired) -> bool:
    """Whether a quota may charge the object under this name, other than for being one more."""
    gvk = desired.resource.gvk
    if gvk[::2] == ("", "Service"):
        return limit.startswith("services.") and desired.body["spec"].get("type") in _CHARGED
    return gvk[::2] == ("", "Pod") and any(part in limit for part in _POD_LIMITS)


async def _check_address(client: Client, desired: Desired, body: Json, live: Json) -> None:
    """A dry run accepts a cluster IP that another Service holds."""
    spec = body.get("spec") or {}
    wanted = {spec.get("clusterIP") or "", *(spec.get("clusterIPs") or ())} - {"", "None"}
    for address in sorted(wanted - set(live["spec"].get("clusterIPs") or ())):
        try:
            if await client.get(_IP_ADDRESS, address) is None:
                continue
            cause = "is taken"
        except (Forbidden, KindNotServed):
            cause = "may be taken, and IPAddresses cannot be read to tell"
        raise PermanentError(f"{desired} is not recreated: the cluster IP {address} {cause}")


def _check_adoption(desired: Desired, body: Json, live: Json) -> None:
    labels = value_at(live, _POD_LABELS)
    if labels is ABSENT or "selector" not in live["spec"]:
        return
    selector = value_at(body, ("f:spec", "f:selector"))
    # Without one the server makes a selector, which for a Job holds the new UID.
    if selector is ABSENT or not Selector.parse(selector).matches(labels):
        raise PermanentError(
            f'{desired} is not recreated: with "Orphan", its Pods would be left behind, because '
            "the new selector does not match them; add the labels to the template first, or use "
            '"Background" or "Foreground"'
        )
