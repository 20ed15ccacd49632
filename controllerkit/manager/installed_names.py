"""The names of the objects that install an operator, for those who make them and who use them."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from controllerkit.manager.webhook_server import WebhookServer

# Set in the generated Pod if the manager must find these objects, since `--name` may rename them.
NAME_VARIABLE = "CONTROLLERKIT_INSTALLATION"
# Set there if the installer chose the namespaces to watch.
NAMESPACES_VARIABLE = "CONTROLLERKIT_NAMESPACES"


def installation_name(manager: str) -> str:
    return re.sub("[_.]", "-", manager.lower())


def webhook_servers(runnables: Iterable[Any]) -> list[Any]:
    return [each for each in runnables if isinstance(each, WebhookServer)]


class InstalledNames(NamedTuple):
    name: str
    namespace: str

    @classmethod
    def of_this_process(cls, manager: str, namespace: str) -> "InstalledNames":
        return cls(os.environ.get(NAME_VARIABLE) or installation_name(manager), namespace)

    @property
    def labels(self) -> dict[str, str]:
        """Those of every generated object, by which the Deployment also selects its Pods."""
        return {"app.kubernetes.io/name": self.name, "app.kubernetes.io/component": "operator"}

    @property
    def webhooks(self) -> str:
        """The Service for admission, and the Secret that cert-manager fills."""
        return f"{self.name}-webhooks"

    @property
    def conversion(self) -> str:
        """The Service for conversions."""
        return f"{self.name}-conversion"

    @property
    def authority(self) -> str:
        """The Secret that replicas with `certificates="self"` share."""
        return f"{self.name}-authority"

    @property
    def metrics(self) -> str:
        """The Service for metrics, and the account with which Prometheus reads them."""
        return f"{self.name}-metrics"

    def host(self, service: str) -> str:
        return f"{service}.{self.namespace}.svc"

    def configuration(self, server: object, runnables: Iterable[Any]) -> str:
        """The name of the webhook configurations of one of a manager's servers."""
        index = webhook_servers(runnables).index(server)
        return f"{self.name}{f'-{index + 1}' if index else ''}.{self.namespace}"
