"""How the server stores a field of a built-in kind that is empty or left out.

Go drops an empty list, map or plain value, but keeps an empty one behind a pointer, such as
`emptyDir: {}` or `replicas: 0`. No schema tells which is which, so the usual fields are listed
here. One that is missing costs an apply after each restart, and nothing else.

A field is named with its holder: the field whose value, or whose list's item, has it.
"""

from typing import Any

from controllerkit.apply.field_sets import ABSENT

# Other groups, and a ControllerRevision, have fields that hold any JSON and store it as it is.
_GROUPS = {"v1", "apps", "autoscaling", "batch", "policy"} | {
    f"{name}.k8s.io"
    for name in ("admissionregistration", "networking", "rbac.authorization", "storage")
}
_CONTAINERS = ("containers", "initContainers")
# Their keys are the user's, and a null in them is stored as an empty value.
_MAPS = {
    *("annotations", "binaryData", "data", "hard", "labels", "limits", "matchLabels"),
    *("nodeSelector", "options", "overhead", "parameters", "requests", "selector"),
    "volumeAttributes",
}


def _fields(holders: tuple[str, ...], names: str, value: Any) -> dict[tuple[str, str], Any]:
    return {(holder, name): value for holder in holders for name in names.split()}


_DROPPED = {
    **_fields(("",), "data binaryData", {}),
    **_fields(("metadata",), "annotations labels", {}),
    **_fields(("resources",), "limits requests", {}),
    **_fields(("spec",), "nodeSelector", {}),
    **_fields(("spec",), "hostIPC hostNetwork hostPID paused publishNotReadyAddresses", False),
    **_fields(("spec",), "loadBalancerIP priorityClassName serviceAccountName subdomain", ""),
    **_fields(("spec",), "minReadySeconds", 0),
    **_fields(_CONTAINERS, "stdin stdinOnce tty", False),
    **_fields(_CONTAINERS, "workingDir", ""),
    **_fields(("env", "tolerations"), "value", ""),
    **_fields(("livenessProbe", "readinessProbe", "startupProbe"), "initialDelaySeconds", 0),
    **_fields(("volumeMounts", "persistentVolumeClaim"), "readOnly", False),
    **_fields(("volumeMounts",), "subPath", ""),
    **_fields(("subjects",), "apiGroup", ""),
}
_DEFAULTS = {
    **_fields(_CONTAINERS, "resources", {}),
    **_fields(("metadata",), "creationTimestamp", None),  # In a template, before Kubernetes 1.34.
    **_fields(("fieldRef",), "apiVersion", "v1"),
    **_fields(("resourceFieldRef",), "divisor", "0"),
    **_fields(("ports",), "protocol", "TCP"),
    **_fields(("rules",), "scope", "*"),
    **_fields(("spec",), "volumeMode", "Filesystem"),
    **_fields(("volumeClaimTemplates",), "apiVersion", "v1"),
    **_fields(("volumeClaimTemplates",), "kind", "PersistentVolumeClaim"),
    **_fields(("volumeClaimTemplates",), "status", {"phase": "Pending"}),
}
# An apply merges these by key, so an empty one leaves the items of other writers alone.
_MERGED = {
    **_fields(("metadata",), "annotations labels", {}),
    **_fields(("spec",), "initContainers volumes", []),
    **_fields(_CONTAINERS, "env ports volumeMounts", []),
}


def has_stored_forms(api_version: str, kind: str) -> bool:
    """Whether this module's rules hold for a kind."""
    return api_version.partition("/")[0] in _GROUPS and kind != "ControllerRevision"


def is_stored_as(holder: str, name: str, sent: Any, stored: Any) -> bool:
    """Whether an empty field is stored like this. Either value may be `ABSENT`."""
    field = (holder, name)
    if sent is ABSENT or (sent is None and holder not in _MAPS):
        return stored is ABSENT or _is(stored, _DEFAULTS.get(field, ABSENT))
    return stored is ABSENT and (sent == [] or _is(sent, _DROPPED.get(field, ABSENT)))


def adds_nothing(holder: str, name: str, sent: Any) -> bool:
    """Whether this is an empty list or map that an apply merges with the stored one."""
    return _is(sent, _MERGED.get((holder, name), ABSENT))


def _is(value: Any, other: Any) -> bool:
    return type(value) is type(other) and bool(value == other)
