"""Finds everything that picks Pods by label in a namespace. It only reads."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from controllerkit.client import Client
from controllerkit.errors import Forbidden, KindNotServed, NotFound
from controllerkit.objects import GVK, Key, ListOptions, Selector
from controllerkit.variants._traffic import (
    AUTOSCALER,
    BUDGET,
    POLICY,
    SERVICE,
    PodSelector,
    Survey,
)
from controllerkit.variants._variant_marks import labels_of

DEPLOYMENTS = GVK("apps", "v1", "Deployment")
REPLICA_SETS = GVK("apps", "v1", "ReplicaSet")
PODS = GVK("", "v1", "Pod")
_SERVICES = GVK("", "v1", SERVICE)
_AUTOSCALERS = GVK("autoscaling", "v2", AUTOSCALER)
_POLICIES = GVK("networking.k8s.io", "v1", POLICY)
_OPTIONAL = (
    GVK("apps", "v1", "StatefulSet"),
    GVK("apps", "v1", "DaemonSet"),
    GVK("policy", "v1", BUDGET),
)


async def survey(client: Client, namespace: str) -> Survey:
    """Find the Pod selectors in a namespace.

    Isolation depends on Services, Deployments and autoscalers, so being forbidden to list those is
    an error. For other kinds it is noted in `gaps`.
    """
    here = ListOptions(namespace=namespace)
    found = Survey()
    for service in await client.list(_SERVICES, here):
        spec = service["spec"]
        if spec.get("selector") and spec.get("type") != "ExternalName":
            name = service["metadata"]["name"]
            found.selectors.append(PodSelector(SERVICE, name, Selector.parse(spec["selector"])))
    found.selectors += _selectors_of(DEPLOYMENTS, await client.list(DEPLOYMENTS, here))
    for kind in _OPTIONAL:
        found.selectors += _selectors_of(kind, await _if_allowed(client, kind, here, found))
    for autoscaler in await client.list(_AUTOSCALERS, here):
        if selector := await _scaled_pods(client, autoscaler, found):
            found.selectors.append(
                PodSelector(AUTOSCALER, autoscaler["metadata"]["name"], selector)
            )
    await _add_policies(client, namespace, found)
    return found


def _selectors_of(kind: GVK, objects: list[dict[str, Any]]) -> Iterator[PodSelector]:
    for obj in objects:
        if (selector := obj.get("spec", {}).get("selector")) is not None:
            yield PodSelector(kind.kind, obj["metadata"]["name"], Selector.parse(selector))


async def _if_allowed(
    client: Client, kind: GVK, options: ListOptions, found: Survey
) -> list[dict[str, Any]]:
    try:
        return await client.list(kind, options)
    except Forbidden:
        found.gaps.append(f"no {kind.kind} was checked, as listing them is forbidden")
    except KindNotServed:
        pass
    return []


async def _scaled_pods(
    client: Client, autoscaler: Mapping[str, Any], found: Survey
) -> Selector | None:
    """An autoscaler has no selector of its own: it measures the Pods that its target selects."""
    target = autoscaler["spec"]["scaleTargetRef"]
    group, _, version = target.get("apiVersion", "").rpartition("/")
    if group == "apps":
        for each in found.selectors:
            if (each.kind, each.name) == (target["kind"], target["name"]):
                return each.selector
    try:
        resource = await client.resolve(GVK(group, version or "v1", target["kind"]))
        root = f"/apis/{group}" if group else "/api"
        path = (
            f"{root}/{resource.gvk.version}/namespaces/{autoscaler['metadata']['namespace']}"
            f"/{resource.plural}/{quote(target['name'], safe='')}/scale"
        )
        scale = msgspec.json.decode(await client.raw.request("GET", path))
        return Selector.parse(scale.get("status", {}).get("selector"))
    except (KindNotServed, NotFound, ValueError):
        return None
    except Forbidden:
        found.gaps.append(
            f"{AUTOSCALER} {autoscaler['metadata']['name']} was not checked, "
            f"as reading the scale of {target['kind']} {target['name']} is forbidden"
        )
        return None


async def _add_policies(client: Client, namespace: str, found: Survey) -> None:
    namespace_labels = {"kubernetes.io/metadata.name": namespace}
    try:
        # The policy that lets these Pods reach a database lives in the database's namespace.
        policies = await client.list(_POLICIES, ListOptions())
        namespace_labels |= labels_of(await client.get("v1/Namespace", Key("", namespace)) or {})
    except (Forbidden, KindNotServed):
        gaps = len(found.gaps)
        policies = await _if_allowed(client, _POLICIES, ListOptions(namespace=namespace), found)
        if len(found.gaps) == gaps:
            found.gaps.append(f"no {POLICY} of another namespace was checked, as that is forbidden")
    for policy in policies:
        key, spec = Key.of(policy), policy.get("spec", {})
        local = key.namespace == namespace
        name = key.name if local else str(key)
        if local:
            found.policies.append(
                PodSelector(POLICY, name, Selector.parse(spec.get("podSelector", {})))
            )
        for peer in _peers(spec):
            namespaces = peer.get("namespaceSelector")
            near = (
                local
                if namespaces is None
                else Selector.parse(namespaces).matches(namespace_labels)
            )
            if near and peer.get("podSelector"):
                found.peers.append(PodSelector(POLICY, name, Selector.parse(peer["podSelector"])))


def _peers(spec: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for direction, side in (("ingress", "from"), ("egress", "to")):
        for rule in spec.get(direction) or ():
            yield from rule.get(side) or ()
