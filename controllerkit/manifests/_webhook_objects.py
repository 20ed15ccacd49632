"""What lets the API server call a manager's webhooks: a Service, a certificate, configurations."""

from collections.abc import Sequence
from typing import NamedTuple

from controllerkit._json import Json
from controllerkit.admission import Webhooks
from controllerkit.errors import ConfigError
from controllerkit.manager import Roles, webhook_servers
from controllerkit.manifests._workload import Install, Listener
from controllerkit.objects import Kind, KindInfo, ListOptions, Resource, crd_name


class Converted(NamedTuple):
    """The settings of the CRD of a kind that has converters."""

    address: Json
    annotations: dict[str, str]


class Servers:
    """A manager's webhook servers.

    `kinds` are the kinds that they review. cert-manager issues one certificate for all that do not
    make their own, and injects its CA into their configurations and the `converted` kinds' CRDs.
    """

    def __init__(
        self, install: Install, roles: Roles, namespaces: Sequence[str] | ListOptions | None
    ) -> None:
        self.kinds: list[Kind] = []
        self.listeners: list[Listener] = []
        self.configurations: list[Json] = []
        self.converted: dict[str, Converted] = {}
        self._install = install
        self._catalogue = roles.catalogue
        self._admitting: list[Listener] = []
        for each in webhook_servers(roles.runnables):
            self._add(each, install.names.configuration(each, roles.runnables), namespaces)

    def services_and_certificate(self) -> list[Json]:
        if not self.listeners:
            return []
        install, name = self._install, self._install.names.webhooks
        services: dict[str, Json] = {}
        if self._admitting:
            services[name] = {"selector": install.labels(), "ports": _ports(self._admitting)}
        if converting := [each for each in self.listeners if each.converts]:
            # A Pod is ready only once its caches have synced, and syncing needs conversion, so this
            # Service must include unready Pods. That also includes terminating Pods, so admission
            # has a Service of its own. The version labels in the selector exclude Pods of an
            # earlier release that cannot convert every version.
            versions = {key: value for each in converting for key, value in each.converts.items()}
            services[install.names.conversion] = {
                "selector": install.labels() | versions,
                "ports": _ports(converting),
                "publishNotReadyAddresses": True,
            }
        objects = [("v1", "Service", title, {"spec": spec}) for title, spec in services.items()]
        if any(each.cert_dir for each in self.listeners):
            hosts = [install.names.host(service) for service in services]
            certificate = {"secretName": name, "dnsNames": hosts, "issuerRef": {"name": name}}
            objects.append(("cert-manager.io/v1", "Issuer", name, {"spec": {"selfSigned": {}}}))
            objects.append(("cert-manager.io/v1", "Certificate", name, {"spec": certificate}))
        if not all(each.cert_dir for each in self.listeners):
            # The replicas fill it. A Role could not limit `create` to this one name.
            objects.append(("v1", "Secret", install.names.authority, {}))
        return [
            {"apiVersion": version, "kind": kind, "metadata": install.metadata(title), **rest}
            for version, kind, title, rest in objects
        ]

    def _add(
        self, server: Webhooks, name: str, namespaces: Sequence[str] | ListOptions | None
    ) -> None:
        install, self_signed = self._install, server.certificates == "self"
        folder = None if self_signed else str(server.cert_dir)
        if not server.port:
            raise ConfigError("webhooks in a cluster need a fixed port, not 0")
        if folder and not folder.startswith("/"):
            raise ConfigError(f"cert_dir must be absolute to be mounted in a Pod, got {folder!r}")
        suffix = f"-{len(self.listeners) + 1}" if self.listeners else ""
        converts = {_label(cls): "converted" for classes in server.versions for cls in classes}
        listener = Listener(f"webhooks{suffix}", server.port, folder, converts)
        self.listeners.append(listener)
        home = install.namespace
        inject = {"cert-manager.io/inject-ca-from": f"{home}/{install.names.webhooks}"}
        inject = {} if self_signed else inject

        def address(service: str) -> Json:
            return {"service": {"namespace": home, "name": service, "port": server.port}}

        for classes in server.versions:
            self.converted[crd_name(classes[0])] = Converted(
                address(install.names.conversion), inject
            )
        configurations = server.configurations(
            name,
            address(install.names.webhooks),
            resolve=self._resolve,
            namespaces=namespaces,
        )
        for each in configurations if inject else ():
            each["metadata"]["annotations"] = dict(inject)
        self.configurations += configurations
        if configurations:
            self._admitting.append(listener)

    def _resolve(self, kind: Kind) -> KindInfo:
        # A wrong guess here would make a hook that is never called, and nothing would say so.
        if (info := self._catalogue.find(kind)) is None:
            raise ConfigError(
                f'only a cluster can tell the plural and scope of "{kind}"; give its webhook the '
                "kind as a class, which `controllerkit types` can write"
            )
        self.kinds.append(kind)
        return info


def _ports(listeners: Sequence[Listener]) -> list[Json]:
    return [{"name": each.name, "port": each.port, "targetPort": each.name} for each in listeners]


def _label(cls: type[Resource]) -> str:
    return f"{crd_name(cls)}/{cls.api_version.rpartition('/')[2]}"
