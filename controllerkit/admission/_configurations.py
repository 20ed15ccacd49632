"""The objects that tell the API server which hooks to call, and where."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from controllerkit.admission._hooks import Hook
from controllerkit.objects import GVK, webhook_address

_OPERATORS = {"in": "In", "notin": "NotIn", "exists": "Exists", "!": "DoesNotExist"}
_NAMESPACE_NAME = "kubernetes.io/metadata.name"


class Resolved(Protocol):
    """What a rule needs to know about a kind."""

    @property
    def gvk(self) -> GVK: ...
    @property
    def plural(self) -> str: ...
    @property
    def namespaced(self) -> bool: ...


def webhook(
    hook: Hook,
    kind: Resolved,
    owner: str,
    client_config: Mapping[str, Any],
    namespaces: Iterable[str] | None,
) -> dict[str, Any]:
    """One entry of a configuration's `webhooks`."""
    entry: dict[str, Any] = {
        "name": f"{hook.name}.{owner}.controllerkit.dev",
        "admissionReviewVersions": ["v1"],
        "clientConfig": webhook_address(client_config, hook.path),
        "failurePolicy": hook.failure_policy,
        "matchPolicy": "Equivalent",
        "sideEffects": "NoneOnDryRun",
        "timeoutSeconds": hook.timeout,
        "rules": [
            {
                "apiGroups": [kind.gvk.group],
                "apiVersions": [kind.gvk.version],
                "operations": list(hook.operations),
                "resources": [kind.plural, *(f"{kind.plural}/{s}" for s in hook.subresources)],
                "scope": "Namespaced" if kind.namespaced else "Cluster",
            }
        ],
    }
    if hook.labels:
        entry["objectSelector"] = _selector(hook.labels.requirements)
    if hook.match_conditions:
        entry["matchConditions"] = [
            {"name": name, "expression": expression}
            for name, expression in hook.match_conditions.items()
        ]
    if hook.reinvocation_policy != "Never":
        entry["reinvocationPolicy"] = hook.reinvocation_policy
    home = client_config.get("service", {}).get("namespace")
    if namespaces is not None:
        if kind.namespaced:
            entry["namespaceSelector"] = _selector([(_NAMESPACE_NAME, "in", namespaces)])
    elif home and kind.gvk == GVK("", "v1", "Pod") and hook.failure_policy == "Fail":
        # Once every replica is down, this hook would refuse the Pods that are to serve it.
        entry["namespaceSelector"] = _selector([(_NAMESPACE_NAME, "notin", [home])])
    return entry


def _selector(requirements: Iterable[tuple[str, str, Iterable[str]]]) -> dict[str, Any]:
    return {
        "matchExpressions": [
            {"key": key, "operator": _OPERATORS[op]}
            | ({"values": sorted(values)} if values else {})
            for key, op, values in requirements
        ]
    }
