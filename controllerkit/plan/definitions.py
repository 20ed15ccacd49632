"""Kinds whose CRD the plan creates. The server does not know them, so the plan serves them."""

from controllerkit._json import Json
from controllerkit.plan.calls import Address, decode
from controllerkit.plan.overlay import DEFINITIONS, Overlay

_VERBS = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"]


def is_planned_kind(overlay: Overlay, address: Address) -> bool:
    return overlay.is_only_planned(DEFINITIONS, str(address.collection))


def planned_resources(overlay: Overlay, root: str) -> list[Json]:
    """What discovery would add at the path of a group and version."""
    found = []
    for record in overlay.among(DEFINITIONS):
        if record.live is not None or record.now is None:
            continue
        spec = decode(record.now)["spec"]
        for version in spec["versions"]:
            if version["served"] and root == f"/apis/{spec['group']}/{version['name']}":
                plural = spec["names"]["plural"]
                names = [plural, *(f"{plural}/{each}" for each in version.get("subresources", ()))]
                shared = {"kind": spec["names"]["kind"], "namespaced": spec["scope"] != "Cluster"}
                found += [shared | {"name": name, "verbs": _VERBS} for name in names]
    return found
