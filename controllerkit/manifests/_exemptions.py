"""Keeps an operator's hooks away from the objects that it needs in order to start.

While no replica runs, a hook refuses every request, also for the Secret or the Pod that would end
the outage. A hook with a wrong rule could likewise refuse the release that corrects it. So each
hook gets a match condition that passes over those objects, and over no others.
"""

import json
from collections.abc import Iterable, Iterator

from controllerkit._json import Json
from controllerkit.errors import ConfigError
from controllerkit.manager import Manager
from controllerkit.manifests._workload import Install
from controllerkit.objects import crd_name, guess_plural

_CONDITION = "controllerkit.dev/not-needed-to-start"
_MAX_CONDITIONS = 64

# For an update this is the stored object, so that no request can exempt itself by adding a label.
_OBJECT = "(oldObject != null ? oldObject : object)"
_NAME = '(has(request.name) ? request.name : "")'
_NAMESPACE = '(has(request.namespace) ? request.namespace : "")'
# What other controllers make from the generated objects, with the same labels.
_INHERITING = (
    ("", "pods"),
    ("", "endpoints"),
    ("apps", "replicasets"),
    ("discovery.k8s.io", "endpointslices"),
    ("cert-manager.io", "certificaterequests"),
)
_LEASES = ("coordination.k8s.io", "leases")
# No Pod starts without the Leases of the control plane and the nodes, or without a network.
_SYSTEM = {_LEASES: ("kube-system", "kube-node-lease"), ("", "pods"): ("kube-system",)}


def exempt(
    configurations: list[Json],
    objects: list[Json],
    install: Install,
    manager: Manager,
    notes: list[str],
    *,
    has_list: bool,
) -> None:
    """Add the condition to each hook that could be called about `objects`, or what they need."""
    needed: dict[tuple[str, str], list[str]] = {}
    for resource, test in _needed(objects, install, manager):
        needed.setdefault(resource, []).append(test)
    for hook in (hook for each in configurations for hook in each["webhooks"]):
        reviewed = dict.fromkeys(
            (group, resource.partition("/")[0])
            for rule in hook["rules"]
            for group in rule["apiGroups"]
            for resource in rule["resources"]
        )
        tests = [test for resource in reviewed for test in needed.get(resource, ())]
        # A list of namespaces leaves these out already, or names them on purpose.
        if hook.get("failurePolicy") != "Ignore" and not has_list:
            for resource in reviewed.keys() & _SYSTEM.keys():
                names = _SYSTEM[resource]
                tests.append(f"{_NAMESPACE} in {json.dumps(names)}")
                notes.append(
                    f"the hook on {resource[1]} skips {' and '.join(names)}, "
                    "or the cluster could not start the operator again"
                )
        if tests:
            conditions = hook.setdefault("matchConditions", [])
            if len(conditions) >= _MAX_CONDITIONS:
                raise ConfigError(
                    f"{hook['name']} may have {_MAX_CONDITIONS - 1} match conditions, since it "
                    "needs one more that lets the operator start"
                )
            expression = " && ".join(f"!({test})" for test in tests)
            conditions.append({"name": _CONDITION, "expression": expression})


def _needed(
    objects: list[Json], install: Install, manager: Manager
) -> Iterator[tuple[tuple[str, str], str]]:
    """Each group and plural, with CEL that holds for a request about one of the needed objects."""
    home, secrets = install.namespace, ("", "secrets")
    for each in objects:
        resource = each["apiVersion"].rpartition("/")[0], guess_plural(each["kind"])
        yield resource, _named(each["metadata"].get("namespace"), each["metadata"]["name"])
    for cls in manager.crds or ():
        yield ("apiextensions.k8s.io", "customresourcedefinitions"), _named(None, crd_name(cls))
    yield ("", "namespaces"), _named(None, home)
    for resource in _INHERITING:
        yield resource, _within(home, _labelled(install.labels().items()))
    # A Binding has none of its Pod's labels.
    binding = 'has(request.subResource) && request.subResource == "binding"'
    yield ("", "pods"), _within(home, f"{binding} && {_starts(f'{install.name}-')}")

    yield secrets, _named(home, install.names.webhooks)
    # cert-manager keeps the next private key in a Secret with a generated name.
    generated, prefix = f"{_OBJECT}.metadata.generateName", json.dumps(f"{install.names.webhooks}-")
    yield secrets, _within(home, f"has({generated}) && {generated} == {prefix}")
    pulls = f'has({_OBJECT}.type) && {_OBJECT}.type.startsWith("kubernetes.io/docker")'
    yield secrets, _within(home, pulls)
    # Helm records a release before it applies one, so it could not install a repair otherwise.
    yield secrets, _within(home, f'has({_OBJECT}.type) && {_OBJECT}.type == "helm.sh/release.v1"')
    yield ("", "configmaps"), _named(home, "kube-root-ca.crt")
    for field, plural in (("secretRef", "secrets"), ("configMapRef", "configmaps")):
        if names := [x[field]["name"] for x in install.settings.get("envFrom", ()) if field in x]:
            yield ("", plural), _within(home, f"{_NAME} in {json.dumps(names)}")

    if (lease := manager.lease) is not None:
        yield _LEASES, _named(lease.namespace or home, lease.name)
    if (shards := manager.shards) is not None:
        for part in ("shard", "member"):
            yield _LEASES, _within(shards.namespace or home, _starts(f"{shards.name}-{part}-"))


def _named(namespace: str | None, name: str) -> str:
    return _within(namespace, f"{_NAME} == {json.dumps(name)}")


def _starts(prefix: str) -> str:
    return f"{_NAME}.startsWith({json.dumps(prefix)})"


def _labelled(labels: Iterable[tuple[str, str]]) -> str:
    found = f"{_OBJECT}.metadata.labels"
    pairs = ((json.dumps(key), json.dumps(value)) for key, value in labels)
    tests = (f"{key} in {found} && {found}[{key}] == {value}" for key, value in pairs)
    return " && ".join([f"has({_OBJECT}.metadata)", f"has({found})", *tests])


def _within(namespace: str | None, test: str) -> str:
    return f"{_NAMESPACE} == {json.dumps(namespace)} && {test}" if namespace else test
