"""The operator's Deployment, which passes the `restricted` Pod Security level."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from controllerkit._json import Json
from controllerkit.errors import ConfigError
from controllerkit.manager import InstalledNames, Manager, parse_address
from controllerkit.manifests._settings import literal

_USER = 65532
# After the drain: cancelling what is left, sending Events, and releasing Leases.
_SECONDS_AFTER_DRAIN = 10
# A terminating Pod is called until its endpoint is withdrawn, so SIGTERM waits this long.
_SECONDS_TO_WITHDRAW = 5
_LONGEST_DRAIN = 86400


class Install(NamedTuple):
    """The choices of one installation."""

    name: str
    namespace: str
    image: str
    replicas: int
    command: tuple[str, ...]
    settings: Json  # The container's environment and resources.

    @property
    def names(self) -> InstalledNames:
        return InstalledNames(self.name, self.namespace)

    def labels(self) -> dict[str, str]:
        return self.names.labels

    def metadata(self, name: str | None = None) -> Json:
        return {"name": name or self.name, "namespace": self.namespace}


class Listener(NamedTuple):
    """A webhook server's named port, and where it looks for its certificate unless it makes one.

    `converts` are Pod labels, one for each version that it can convert.
    """

    name: str
    port: int
    cert_dir: str | None
    converts: dict[str, str]


def workload(
    install: Install, manager: Manager, listeners: Sequence[Listener], notes: list[str]
) -> list[Json]:
    """The Deployment, and with several replicas a PodDisruptionBudget."""
    alone = must_run_alone(manager)
    if alone and install.replicas > 1:
        raise ConfigError(
            f"{install.replicas} replicas would all do the same work; "
            "give the manager `lease=ck.Lease(name)` or `shards=ck.Shards(name)`"
        )
    selector = {"matchLabels": install.labels()}
    drain = math.ceil(min(manager.drain_timeout, _LONGEST_DRAIN))
    withdraw = _SECONDS_TO_WITHDRAW if listeners else 0
    labels = install.labels() | {k: v for each in listeners for k, v in each.converts.items()}
    pod: Json = {
        "serviceAccountName": install.name,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": withdraw + drain + _SECONDS_AFTER_DRAIN,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(install, manager, listeners, notes)],
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    }
    if any(each.cert_dir for each in listeners):
        pod["volumes"].append({"name": "tls", "secret": {"secretName": install.names.webhooks}})
    spec = {
        "replicas": install.replicas,
        "strategy": {"type": "Recreate" if alone else "RollingUpdate"},
        "selector": selector,
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    objects = [("apps/v1", "Deployment", spec)]
    if install.replicas > 1:
        pod["topologySpreadConstraints"] = [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": selector,
            }
        ]
        budget = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
        objects.append(("policy/v1", "PodDisruptionBudget", budget | {"selector": selector}))
    return [
        {"apiVersion": version, "kind": kind, "metadata": install.metadata(), "spec": body}
        for version, kind, body in objects
    ]


def must_run_alone(manager: Manager) -> bool:
    """Whether it has work that needs a lease, and nothing to keep two replicas from doing it."""
    if manager.lease is not None or manager.shards is not None:
        return False
    exclusive = any(getattr(each, "needs_lease", True) for each in manager.runnables)
    return exclusive or manager.builder is not None


def reachable_port(text: str | None) -> int | None:
    """The port of this address, if it is fixed and can be reached from outside the Pod."""
    address = None if text is None else parse_address(text)
    return None if address is None or address.is_loopback else address.port or None


def _container(
    install: Install, manager: Manager, listeners: Sequence[Listener], notes: list[str]
) -> Json:
    if (http := reachable_port(manager.http)) is None:
        notes.append('the Deployment has no probes; give the manager http=":8080"')
    container: Json = {"name": "manager", "image": install.image}
    if install.command:
        container["command"] = [literal(word) for word in install.command]
    own = {"http": http, "metrics": reachable_port(manager.metrics)}
    ports = {name: n for name, n in own.items() if n} | {x.name: x.port for x in listeners}
    if len(set(ports.values())) < len(ports):
        raise ConfigError(f"each server of the manager needs a port of its own, got {ports}")
    if ports:
        container["ports"] = [{"name": name, "containerPort": n} for name, n in ports.items()]
    if http is not None:
        container |= {
            "startupProbe": _probe("/healthz", every=2, failures=60),
            "livenessProbe": _probe("/healthz", every=10, failures=6),
            "readinessProbe": _probe("/readyz", every=5, failures=3),
        }
    if listeners:
        container["lifecycle"] = {"preStop": {"sleep": {"seconds": _SECONDS_TO_WITHDRAW}}}
    mounts = [{"name": "tmp", "mountPath": "/tmp"}] + [
        {"name": "tls", "mountPath": folder, "readOnly": True}
        for folder in dict.fromkeys(listener.cert_dir for listener in listeners)
        if folder
    ]
    return container | {
        **install.settings,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    }


def _probe(path: str, *, every: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": every,
        "timeoutSeconds": min(every, 5),
        "failureThreshold": failures,
    }
