"""What the Prometheus Operator and Grafana's sidecar need in order to watch over an operator."""

import json

from controllerkit._json import Json
from controllerkit.errors import ConfigError
from controllerkit.manager import Manager
from controllerkit.manifests._promql import alerts, dashboard
from controllerkit.manifests._workload import Install, reachable_port

MONITORING_API = "monitoring.coreos.com/v1"
_RBAC = "rbac.authorization.k8s.io"


def monitoring_objects(install: Install, manager: Manager) -> list[Json]:
    protected = manager.metrics is not None
    if (port := reachable_port(manager.metrics or manager.http)) is None:
        raise ConfigError('monitoring needs a port to scrape; give the manager metrics=":8443"')
    name, title = install.names.metrics, f"{install.name} in {install.namespace}"
    # The Prometheus Operator names the job after the Service.
    scraped = f'namespace="{install.namespace}",job="{name}"'

    def made(version: str, kind: str, **rest: object) -> Json:
        return {"apiVersion": version, "kind": kind, "metadata": install.metadata(name), **rest}

    ports = [{"name": "metrics", "port": port, "targetPort": "metrics" if protected else "http"}]
    endpoint: Json = {"port": "metrics", "path": "/metrics"}
    objects = [made("v1", "Service", spec={"selector": install.labels(), "ports": ports})]
    if protected:
        # Each Pod signs its own certificate, so Prometheus cannot tell who gets its token. It is
        # therefore given one that is good for nothing but reading metrics.
        endpoint |= {
            "scheme": "https",
            "tlsConfig": {"insecureSkipVerify": True},
            "authorization": {"credentials": {"name": name, "key": "token"}},
        }
        token = made("v1", "Secret", type="kubernetes.io/service-account-token")
        token["metadata"]["annotations"] = {"kubernetes.io/service-account.name": name}
        objects += [made("v1", "ServiceAccount"), token, *_reader(install)]
    board = json.dumps(dashboard(manager, scraped, title), indent=2)
    shown = made("v1", "ConfigMap", data={f"{install.namespace}-{install.name}.json": f"{board}\n"})
    shown["metadata"]["labels"] = {"grafana_dashboard": "1"}
    monitor = {"selector": {"matchLabels": install.labels()}, "endpoints": [endpoint]}
    rules = {"groups": [{"name": title, "rules": alerts(manager, scraped, title)}]}
    return [
        *objects,
        made(MONITORING_API, "ServiceMonitor", spec=monitor),
        made(MONITORING_API, "PrometheusRule", spec=rules),
        shown,
    ]


def _reader(install: Install) -> list[Json]:
    name = f"{install.namespace}:{install.names.metrics}"
    role = {"apiVersion": f"{_RBAC}/v1", "kind": "ClusterRole", "metadata": {"name": name}}
    binding = {
        "kind": "ClusterRoleBinding",
        "metadata": {"name": name},
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", **install.metadata(install.names.metrics)}],
    }
    return [role | {"rules": [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]}, role | binding]
