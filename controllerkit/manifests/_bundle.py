"""The objects that install an operator, in the order in which to apply them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from controllerkit._names import INSTALLATION_NAME
from controllerkit.errors import ConfigError
from controllerkit.manager import (
    NAME_VARIABLE,
    NAMESPACES_VARIABLE,
    Manager,
    Roles,
    installation_name,
    scope_of,
)
from controllerkit.manifests._definitions import definitions
from controllerkit.manifests._exemptions import exempt
from controllerkit.manifests._folder import CRD_FOLDER, write_folder
from controllerkit.manifests._monitoring import monitoring_objects
from controllerkit.manifests._printing import to_yaml
from controllerkit.manifests._settings import container_settings
from controllerkit.manifests._webhook_objects import Servers
from controllerkit.manifests._workload import Install, workload
from controllerkit.objects import AllNamespaces, Kind, as_key


@dataclass(frozen=True)
class Manifests:
    """`objects` are dicts that `Client.apply` takes. `notes` say what was guessed or left out."""

    objects: list[dict[str, Any]]
    notes: list[str]

    def to_yaml(self) -> str:
        """The objects as one YAML stream, for `kubectl apply`."""
        return to_yaml(self.objects)

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write kustomizations, over nothing but earlier output. Return them in the order to apply.

        The CRDs have their own, in the subfolder `crds`, so that deleting the other keeps all data.
        """
        write_folder(self.objects, base := Path(folder))
        has_crds = any(each["kind"] == "CustomResourceDefinition" for each in self.objects)
        return [base / CRD_FOLDER, base] if has_crds else [base]


async def generate(
    manager: Manager,
    *,
    image: str,
    namespace: str,
    replicas: int = 1,
    name: str | None = None,
    command: Sequence[str] = (),
    kinds: Iterable[Kind] = (),
    crds: Iterable[str] | None = None,
    env: Mapping[str, str] | None = None,
    env_from: Iterable[str] = (),
    requests: Mapping[str, str] | None = None,
    limits: Mapping[str, str] | None = None,
    fleet: bool = False,
    watch_namespaces: Iterable[str] | AllNamespaces | None = None,
    monitoring: bool = False,
) -> Manifests:
    """Make the CRDs, RBAC, Deployment and webhook configurations of a manager that is not running.

    `name` names the objects, by default after the manager. `command` replaces the image's own.
    `kinds` are those that the manager's builder may be given. `crds` names kinds that get a CRD
    besides the manager's own `crds`, and with `crds=[]` none does. It raises `ConfigError` for a
    manager without a name, or if neither says whether a reconciled custom kind is the operator's.
    `env`, `requests` and `limits` are the container's, and `env_from` takes more variables from
    each `"secret/NAME"` or `"configmap/NAME"`. With `fleet`, the objects are those for each
    cluster of the manager's fleet: a service account, its roles, and the CRDs reconciled there.

    `watch_namespaces` replaces the manager's `namespaces`, in the Pod, the roles and the hooks.
    `monitoring` adds a Service for the metrics, a ServiceMonitor, alert rules and a dashboard.

    By default the container requests 100m of CPU and 128Mi, or its limit if that is lower. A `$` in
    `env` or `command` has no special meaning.
    """
    if not isinstance(manager, Manager):
        raise TypeError(f"expected a Manager, not {type(manager).__name__}")
    if any(isinstance(each, str) for each in (command, crds, env_from, watch_namespaces)):
        raise TypeError("command, crds, env_from and watch_namespaces are lists of strings")
    if not manager.has_name:
        raise ConfigError(
            "the manager has no name, so it could not be told from another operator; write "
            'ck.Manager(..., name="my-operator"), or name="controllerkit" if it is deployed already'
        )
    if name is None:
        name = installation_name(manager.name)
    if not INSTALLATION_NAME.fullmatch(name):
        raise ValueError(
            f"cannot name the objects {name!r}; give a name of up to 50 lower-case letters, "
            "digits and hyphens that starts with a letter"
        )
    if not namespace:
        raise ValueError("the namespace is empty")
    as_key(name, namespace)
    if not image or not image.isprintable() or " " in image:
        raise ValueError(f'an image is named like "example.com/operator:1.0", got {image!r}')
    if type(replicas) is not int or not 0 <= replicas < 2**31:
        raise ValueError(f"replicas must be a number, 0 or more, got {replicas!r}")
    settings = container_settings(env or {}, env_from, requests or {}, limits or {})
    install = Install(name, namespace, image, replicas, tuple(command), settings)
    if fleet and manager.fleet is None:
        raise ValueError("the manager has no fleet; give it fleet=, or leave this option out")
    if fleet and monitoring:
        raise ValueError("the operator runs on the hub, so that is where monitoring belongs")
    watched = _watched(watch_namespaces)
    if watched is None and NAMESPACES_VARIABLE in os.environ:
        raise ConfigError(
            f"{NAMESPACES_VARIABLE} is set here and would not be in the Pod, so the roles would "
            "not fit; unset it, and choose the namespaces in the code or with --watch-namespace"
        )
    scope = scope_of(manager) if watched is None else watched or None
    roles = await Roles.of(manager, namespace, kinds, members=fleet, name=name, watched=watched)
    servers = Servers(install, roles, scope)
    notes: list[str] = []
    objects = [
        *definitions(manager, roles, servers, crds, notes),
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": install.metadata()},
        *roles.objects(name),
    ]
    if not fleet:
        objects += servers.services_and_certificate()
        if any(each.cert_dir is None for each in servers.listeners):
            settings.setdefault("env", []).append({"name": NAME_VARIABLE, "value": name})
        if watched is not None:
            chosen = {"name": NAMESPACES_VARIABLE, "value": ",".join(watched) or "*"}
            settings.setdefault("env", []).append(chosen)
        objects += workload(install, manager, servers.listeners, notes)
        if monitoring:
            objects += monitoring_objects(install, manager)
        has_list = isinstance(scope, tuple)
        exempt(servers.configurations, objects, install, manager, notes, has_list=has_list)
        objects += servers.configurations
        if manager.fleet is not None:
            notes.append("these are for the hub; --fleet prints what each other cluster needs")
    for each in objects:
        if each["kind"] != "CustomResourceDefinition":
            each["metadata"]["labels"] = install.labels() | each["metadata"].get("labels", {})
    for kind, place in roles.catalogue.guessed.items():
        notes.append(
            f'the roles take {kind} to be namespaced and its plural to be "{place.plural}"; '
            "if not, give the kind as a class"
        )
    if manager.builder is not None and not roles.built:
        notes.append(
            "the roles lack what the builder's controllers need; add its kinds with --kind"
        )
    return Manifests(objects, notes)


def _watched(given: Iterable[str] | AllNamespaces | None) -> tuple[str, ...] | None:
    """The installer's choice, which is empty for all namespaces."""
    if given is None or isinstance(given, AllNamespaces):
        return None if given is None else ()
    names = tuple(dict.fromkeys(given))
    if not names or not all(names):
        raise ValueError("name at least one namespace to watch, and no empty one")
    for name in names:
        as_key("any", name)
    return names
