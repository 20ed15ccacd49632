"""What lets the API server call a manager's webhooks: a Service, a certificate, configurations."""

from collections.abc import Sequence
from typing import Any

from controllerkit.errors import ConfigError
from controllerkit.manager import Rights
from controllerkit.manifests._workload import Install, Json, Listener
from controllerkit.objects import Kind, KindInfo


class Servers:
    """The runnables that have `port`, `cert_dir` and `configurations`, and the `kinds` they judge.

    cert-manager issues their one certificate, and puts its authority into the configurations.
    """

    def __init__(self, install: Install, rights: Rights, namespaces: Sequence[str] | None) -> None:
        self.kinds: list[Kind] = []
        self.listeners: list[Listener] = []
        self.configurations: list[Json] = []
        self._install = install
        self._catalogue = rights.catalogue
        for each in rights.runnables:
            if all(hasattr(each, name) for name in ("port", "cert_dir", "configurations")):
                self._add(each, namespaces)

    def supports(self) -> list[Json]:
        if not self.listeners:
            return []
        install, name = self._install, self._install.webhooks_name
        host = f"{name}.{install.namespace}.svc"
        ports = [{"name": x.name, "port": x.port, "targetPort": x.name} for x in self.listeners]
        service = {"selector": install.labels(), "ports": ports}
        certificate = {"secretName": name, "dnsNames": [host], "issuerRef": {"name": name}}
        return [
            {"apiVersion": version, "kind": kind, "metadata": install.metadata(name), "spec": spec}
            for version, kind, spec in (
                ("v1", "Service", service),
                ("cert-manager.io/v1", "Issuer", {"selfSigned": {}}),
                ("cert-manager.io/v1", "Certificate", certificate),
            )
        ]

    def _add(self, server: Any, namespaces: Sequence[str] | None) -> None:
        install, folder = self._install, str(server.cert_dir)
        if not server.port:
            raise ConfigError("webhooks in a cluster need a fixed port, not 0")
        if not folder.startswith("/"):
            raise ConfigError(f"cert_dir must be absolute to be mounted in a Pod, got {folder!r}")
        suffix = f"-{len(self.listeners) + 1}" if self.listeners else ""
        self.listeners.append(Listener(f"webhooks{suffix}", server.port, folder))
        home, name = install.namespace, install.webhooks_name
        address = {"service": {"namespace": home, "name": name, "port": server.port}}
        for each in server.configurations(
            f"{install.name}{suffix}.{home}", address, resolve=self._resolve, namespaces=namespaces
        ):
            each["metadata"]["annotations"] = {"cert-manager.io/inject-ca-from": f"{home}/{name}"}
            self.configurations.append(each)

    def _resolve(self, kind: Kind) -> KindInfo:
        # A wrong guess here would make a hook that is never called, and nothing would say so.
        if (info := self._catalogue.find(kind)) is None:
            raise ConfigError(
                f'only a cluster can tell the plural and scope of "{kind}"; give its webhook the '
                "kind as a class, which `controllerkit types` can write"
            )
        self.kinds.append(kind)
        return info
