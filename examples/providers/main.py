"""Keeps a local copy of each cluster that a Provider names, and serves the copies over HTTP.

    kubectl create secret generic eu --from-file=token --from-file=ca.crt
    kubectl apply -f - <<END
    apiVersion: fleet.example.com/v1
    kind: Provider
    metadata: {name: eu}
    spec: {server: "https://eu.example.com:6443", secretName: eu, kinds: [nodes, deployments]}
    END
    curl -H "Authorization: Bearer $INVENTORY_TOKEN" \\
        localhost:8081/collectors/default%2Feu/objects/nodes

`controllerkit manifests` writes the CRD and the RBAC, and `controllerkit run` runs this file.
INVENTORY_DIR is where the files go. INVENTORY_ADDRESS and INVENTORY_TOKEN set up the HTTP API.
"""

import base64
import json
import os
import tempfile
from pathlib import Path
from typing import Annotated

import controllerkit as ck
from controllerkit.inventory import Collector, Container, Database, KubernetesCollector, Server
from controllerkit.kinds.core.v1 import Secret


class ProviderSpec(ck.Struct):
    server: Annotated[str, ck.Schema(pattern="^https://")]
    # Holds `token`, and `ca.crt` for a private CA. A whole kubeconfig could run any program here.
    secret_name: str
    kinds: list[str]
    namespace: str | None = None
    labels: str | None = None


class ProviderStatus(ck.Struct):
    parity: bool = False
    observed_generation: int | None = None
    conditions: list[ck.Condition] = []


class Provider(ck.Resource, api_version="fleet.example.com/v1"):
    spec: ProviderSpec
    status: ProviderStatus | None = None


class Fleet:
    """Gives each Provider one collector, and a file that is named for its UID."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.container = Container()
        self.controller = ck.Controller(
            Provider, self.reconcile, when=ck.generation_changed, reads=[Secret]
        )
        self._owners: dict[ck.Key, Provider] = {}
        self._settings: dict[ck.Key, object] = {}

    async def reconcile(self, key: ck.Key, ctx: ck.Context) -> None:
        provider = await ctx.get(Provider, key)
        known = self._owners.get(key)
        if known and (provider is None or provider.metadata.uid != known.metadata.uid):
            await self.container.delete(known)
            await Database(self.folder / f"{known.metadata.uid}.db").remove()
            del self._owners[key]
            self._settings.pop(key, None)
        if provider is None:
            return
        self._owners[key] = provider
        async with ctx.status(provider) as status:
            try:
                collector = await self._collector(key, provider, ctx)
            except (ValueError, ck.Error) as error:
                await self.container.delete(provider)
                status.parity = False
                ck.set_condition(status, "Parity", False, "CannotStart", str(error))
                if isinstance(error, ValueError):  # Only a change to the spec or Secret helps.
                    return
                raise
            status.parity = collector.has_parity
            reason = (
                "Following" if status.parity else "Failing" if collector.error else "Collecting"
            )
            ck.set_condition(status, "Parity", status.parity, reason, collector.reason)

    async def sweep(self, manager: ck.Manager) -> None:
        """Remove the files of Providers that were deleted while this program was not running."""
        uids = {provider.metadata.uid for provider in await manager.list(Provider)}
        for file in self.folder.glob("????????-????-????-????-????????????.db"):
            if file.stem not in uids:
                await Database(file).remove()

    async def _collector(self, key: ck.Key, provider: Provider, ctx: ck.Context) -> Collector:
        """The running collector, or a new one if the spec or the credentials have changed."""
        spec = provider.spec
        secret = await ctx.get(Secret, spec.secret_name)
        if secret is None or not secret.data or "token" not in secret.data:
            raise ValueError(f'there is no Secret "{spec.secret_name}" with a token')
        running = self.container.get(provider)
        if running and self._settings.get(key) == (spec, secret.data):
            return running

        # The collector's client reads this file as it starts, and never again.
        with tempfile.NamedTemporaryFile("w") as kubeconfig:
            json.dump(kubeconfig_for(spec.server, secret.data), kubeconfig)
            kubeconfig.flush()
            collector = KubernetesCollector(
                provider,
                ck.Client(kubeconfig.name),
                spec.kinds,
                self.folder / f"{provider.metadata.uid}.db",
                ck.ListOptions(
                    spec.namespace or ck.ALL_NAMESPACES, labels=spec.labels or ck.LabelSelector()
                ),
                adopt=True,  # A Provider may be pointed at another cluster.
            )
            collector.subscribe(lambda _: self.controller.enqueue(key))
            await self.container.replace(collector)
        self._settings[key] = spec, secret.data
        return collector


def kubeconfig_for(server: str, secret: dict[str, bytes]) -> dict[str, object]:
    cluster = {"server": server}
    if "ca.crt" in secret:
        cluster["certificate-authority-data"] = base64.b64encode(secret["ca.crt"]).decode()
    return {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": {"token": secret["token"].decode().strip()}}],
    }


def manager() -> ck.Manager:
    fleet = Fleet(Path(os.environ.get("INVENTORY_DIR", "inventory")))
    address = os.environ.get("INVENTORY_ADDRESS", "127.0.0.1:8081")
    server = Server(fleet.container, address, token=os.environ.get("INVENTORY_TOKEN"))
    return ck.Manager(
        fleet.container,
        server,
        fleet.controller,
        name="providers",
        crds=[Provider],
        initial_sync=fleet.sweep,
    )


if __name__ == "__main__":
    ck.run(manager())
