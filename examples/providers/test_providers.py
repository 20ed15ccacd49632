import base64
import json
import uuid

import aiohttp

import controllerkit as ck
from controllerkit.inventory import Server
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import eventually, install
from examples.providers.main import Fleet, Provider, ProviderSpec


def credentials(kubeconfig):
    config = json.loads(kubeconfig.read_text())
    authority = base64.b64decode(config["clusters"][0]["cluster"]["certificate-authority-data"])
    data = {"token": config["users"][0]["user"]["token"].encode(), "ca.crt": authority}
    return Secret(metadata=ck.ObjectMeta(name="eu"), data=data)


async def test_providers_add_replace_and_delete_collectors(kube_client, proxy, tmp_path):
    client, namespace = kube_client, kube_client.namespace

    async def reports(reason):
        async def reported():
            provider = await client.get(Provider, "eu")
            status = provider.status
            assert status and status.observed_generation == provider.metadata.generation
            assert (status.conditions[0].reason, status.parity) == (reason, reason == "Following")
            return True

        await eventually(reported)

    await install(client, Provider)
    await client.create(ConfigMap(metadata=ck.ObjectMeta(name="a", labels={"app": "shop"})))
    (tmp_path / f"{uuid.uuid4()}.db").touch()
    fleet = Fleet(tmp_path)
    server = Server(fleet.container, "0")
    async with ck.Manager(
        *(fleet.container, server, fleet.controller),
        client=client,
        namespaces=[namespace],
        initial_sync=fleet.sweep,
    ):
        spec = ProviderSpec(
            server=proxy.server, secret_name="eu", kinds=["cm"], namespace=namespace, labels="app"
        )
        provider = await client.create(Provider(metadata=ck.ObjectMeta(name="eu"), spec=spec))
        await reports("CannotStart")
        await client.create(credentials(proxy.kubeconfig))
        await reports("Following")
        first = fleet.container.get(provider)
        url = f"{server.url}/collectors/{namespace}%2Feu/objects/configmaps/a?namespace={namespace}"
        token = {"Authorization": f"Bearer {server.token}"}
        async with aiohttp.ClientSession(headers=token) as http, http.get(url) as reply:
            assert (await reply.json())["metadata"]["labels"] == {"app": "shop"}

        with proxy.refuse_connections():
            await reports("Failing")
        await reports("Following")
        assert fleet.container.list() == [first]

        await client.patch(Provider, "eu", {"spec": {"kinds": ["services"]}})
        await reports("Following")
        assert await fleet.container.get(provider).db.kinds() == ["v1/Service"]
        assert not first.has_parity

        await client.delete(Provider, "eu")
        await eventually(lambda: not fleet.container.list() and not list(tmp_path.iterdir()))
