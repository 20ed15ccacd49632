"""The objects that tell the API server which hooks to call, and where."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from controllerkit.admission._hooks import Hook
from controllerkit.objects import GVK, ListOptions, webhook_address

Term = tuple[str, str, Iterable[str]]  # A label, an operator and its values.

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
    namespaces: Iterable[str] | ListOptions | None,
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
        if kind.namespaced and (terms := _terms(namespaces)):
            entry["namespaceSelector"] = _selector(terms)
    elif home and kind.gvk == GVK("", "v1", "Pod") and hook.failure_policy == "Fail":
        # Once every replica is down, this hook would refuse the Pods that are to serve it.
        entry["namespaceSelector"] = _selector([(_NAMESPACE_NAME, "notin", [home])])
    return entry


def _terms(namespaces: Iterable[str] | ListOptions) -> list[Term]:
    """As much of the scope as a `namespaceSelector` can say. `Scope` checks the rest."""
    if not isinstance(namespaces, ListOptions):
        return [(_NAMESPACE_NAME, "in", namespaces)]
    terms: list[Term] = [
        (key, op, values) if op in _OPERATORS else (key, "exists", ())
        for key, op, values in namespaces.label_selector.requirements
    ]
    return terms + [
        (_NAMESPACE_NAME, "in" if equal else "notin", [value])
        for path, equal, value in namespaces.field_selector.requirements
        if path == "metadata.name"
    ]


def _selector(requirements: Iterable[Term]) -> dict[str, Any]:
    return {
        "matchExpressions": [
            {"key": key, "operator": _OPERATORS[op]}
            | ({"values": sorted(values)} if values else {})
            for key, op, values in requirements
        ]
    }
