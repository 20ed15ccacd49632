"""Decides whether deleting an object and creating it again is safe, and would help.

A refusal does not say whether a field is immutable or just wrong. So the server is asked, by a dry
run, whether it would accept the object as new. Nothing here writes.
"""

import re

from controllerkit.apply._desired import Desired
from controllerkit.apply._fields import ABSENT, Json, copied, value_at
from controllerkit.client import Client, Write
from controllerkit.errors import AlreadyExists, Forbidden, KindNotServed, PermanentError
from controllerkit.objects import GVK, Selector

_IP_ADDRESS = GVK("networking.k8s.io", "v1", "IPAddress")
_REQUESTED = re.compile(r"exceeded quota: .*?, requested: (\S+), used: ")
_POD_LABELS = ("f:spec", "f:template", "f:metadata", "f:labels")
_RETENTION = ("f:spec", "f:persistentVolumeClaimRetentionPolicy", "f:whenDeleted")


async def check_recreation(client: Client, desired: Desired, body: Json, live: Json) -> None:
    """Raise why `live` must not be replaced by `body`, if there is a reason."""
    is_service = desired.resource.gvk[::2] == ("", "Service")
    trial = _without_own_ports(body, live) if is_service else body
    try:
        await client.raw.write(Write("create", desired.resource, desired.key, trial, dry_run=True))
    except AlreadyExists:
        pass  # Validation and admission come first, so both have passed.
    except Forbidden as error:
        if not _only_counted_twice(error, desired):
            raise
    if is_service:
        await _check_address(client, desired, body, live)
    if desired.recreate == "Orphan":
        _check_adoption(desired, body, live)
    elif value_at(live, _RETENTION) == "Delete":
        raise PermanentError(
            f"{desired} is not recreated: its claims would be deleted with it; "
            'use recreate="Orphan"'
        )


def _without_own_ports(body: Json, live: Json) -> Json:
    """A dry run would find the Service's own node ports taken."""
    trial: Json = copied(body)
    held = {port.get("nodePort") for port in live["spec"].get("ports") or ()}
    held.add(live["spec"].get("healthCheckNodePort"))
    spec = trial.get("spec") or {}
    for port in spec.get("ports") or ():
        if port.get("nodePort") in held and spec.get("type") in ("NodePort", "LoadBalancer"):
            port.pop("nodePort", None)
    if spec.get("healthCheckNodePort") in held and spec.get("externalTrafficPolicy") == "Local":
        spec.pop("healthCheckNodePort", None)
    return trial


def _only_counted_twice(error: Forbidden, desired: Desired) -> bool:
    """Whether a quota objects only to one more object of this kind, which there will not be."""
    found = _REQUESTED.search(str(error))
    counts = {f"count/{desired.resource}=1", f"{desired.resource}=1"}
    return found is not None and set(found[1].split(",")) <= counts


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
