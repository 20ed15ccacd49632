"""`certificates="self"`, with the generated objects and as the generated service account."""

import asyncio
import base64
import contextlib
import itertools
from datetime import timedelta

import pytest
from cryptography import x509

import controllerkit as ck
from controllerkit.admission import Deny, Mutator, Validator, Webhooks
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.manager import Roles, wait_until_granted
from controllerkit.manifests import generate
from controllerkit.testing import eventually, install, register_webhooks
from tests.versions import conftest as versions

kind = versions.kind

VALIDATING = "admissionregistration.k8s.io/v1/ValidatingWebhookConfiguration"


async def check(old, new, request):
    if new.metadata.name == "bad":
        raise Deny("a bad name")


async def stamp(old, new, request):
    new.data = {"by": "hook"}


class Service:
    """Stands in for a Service: each connection goes to the next replica that is serving."""

    def __init__(self):
        self.replicas, self._turns, self._open = [], itertools.count(), set()

    async def forward(self, reader, writer):
        async def copy(source, sink):
            with contextlib.suppress(ConnectionError), contextlib.closing(sink):
                while data := await source.read(65536):
                    sink.write(data)

        self._open.add(asyncio.current_task())
        with contextlib.closing(writer):
            if serving := [each for each in self.replicas if each.serving and each.port]:
                port = serving[next(self._turns) % len(serving)].port
                theirs = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(copy(reader, theirs[1]), copy(theirs[0], writer))

    @contextlib.asynccontextmanager
    async def listening(self):
        async with await asyncio.start_server(self.forward, "127.0.0.1") as server:
            yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await asyncio.gather(*self._open)


@pytest.fixture
async def replica(control_plane, kube_client, kind, monkeypatch):
    """Installs the operator as `other`, and gives a function that makes one more replica."""
    home, service = kube_client.namespace, Service()
    user = f"system:serviceaccount:{home}:other"

    def manager(port=0, **settings):
        hooks = kind.converter, Validator(kind.New, check), Mutator(ConfigMap, stamp, labels="try")
        webhooks = Webhooks(*hooks, certificates="self", host="127.0.0.1", port=port)
        service.replicas.append(webhooks)
        settings |= {"crds": [kind.New], "namespaces": [home], "lease": ck.Lease("op")}
        return ck.Manager(
            ck.Controller(kind.New, lambda key: None), webhooks, name="op", **settings
        )

    made = await generate(manager(9443), image="x", namespace=home, name="other", replicas=2)
    assert "cert-manager" not in made.to_yaml()
    async with service.listening() as url, contextlib.AsyncExitStack() as stack:
        for each in made.objects:
            if each["kind"] == "Deployment":
                pod = each["spec"]["template"]["spec"]
                assert [volume["name"] for volume in pod["volumes"]] == ["tmp"]
                for variable in pod["containers"][0]["env"]:
                    monkeypatch.setenv(variable["name"], variable["value"])
                continue
            conversion = each.get("spec", {}).get("conversion")
            for hook in [conversion["webhook"]] if conversion else each.get("webhooks", ()):
                hook["clientConfig"] = {"url": url + hook["clientConfig"]["service"]["path"]}
            await (install(kube_client, each) if conversion else kube_client.apply(each))
            if "webhooks" in each:
                name = each["metadata"]["name"]
                stack.push_async_callback(kube_client.delete, each["kind"], name)
        client = await stack.enter_async_context(control_plane.client(user=user, namespace=home))
        roles = await Roles.of(manager(), home)
        await wait_until_granted(client, list(roles.permissions), user)
        yield lambda: manager(client=client)


async def trusted(client):
    stored = await client.get(VALIDATING, f"other.{client.namespace}")
    text = base64.b64decode(stored["webhooks"][0]["clientConfig"].get("caBundle", ""))
    return x509.load_pem_x509_certificates(text) if text else []


async def works(client, kind):
    """Raises unless a conversion, a validator and a mutator all answer."""
    created = await client.create(kind.v1(), dry_run=True)
    assert created["spec"]["image"] == "tar"
    with pytest.raises(ck.Forbidden, match="a bad name"):
        await client.create(kind.v2("bad"), dry_run=True)
    config_map = ConfigMap(metadata=ck.ObjectMeta(name="a", labels={"try": ""}))
    assert (await client.create(config_map, dry_run=True)).data == {"by": "hook"}


async def begins_to_work(client, kind):
    """The API server takes a moment to load a changed `caBundle`."""

    async def attempt():
        with contextlib.suppress(ck.ApiError):
            await works(client, kind)
            return True

    await eventually(attempt)


async def test_two_replicas_start_cold_and_renew_with_no_failed_request(
    replica,
    kube_client,
    kind,
    timings,
):
    timings(authority_lifetime=timedelta(seconds=18))
    async with contextlib.AsyncExitStack() as stack:
        await asyncio.gather(*(stack.enter_async_context(replica()) for _ in range(2)))
        [first] = await trusted(kube_client)
        await begins_to_work(kube_client, kind)
        most = 1
        while first in (now := await trusted(kube_client)):
            await works(kube_client, kind)
            most = max(most, len(now))
            await asyncio.sleep(0.1)
        await works(kube_client, kind)
        assert (most, len(now)) == (2, 1)


async def test_a_lost_bundle_or_authority_is_restored_and_a_restart_changes_nothing(
    replica,
    kube_client,
    kind,
):
    async with replica():
        [first] = await trusted(kube_client)
        loss = [{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]
        await kube_client.patch(VALIDATING, f"other.{kube_client.namespace}", loss, "json")
        assert await eventually(lambda: trusted(kube_client)) == [first]
    async with replica():
        assert await trusted(kube_client) == [first]
        damaged = {"stringData": {"authorities.pem": "-----BEGIN CERTIFICATE-----"}}
        await kube_client.patch(Secret, "other-authority", damaged)

        async def is_replaced():
            return first not in await trusted(kube_client)

        await eventually(is_replaced)
        await begins_to_work(kube_client, kind)


async def test_the_roles_reach_only_the_operators_own_objects():
    manager = ck.Manager(Webhooks(Validator(Secret, check), certificates="self"), name="op")
    made = await generate(manager, image="x", namespace="home")
    rules = [rule for each in made.objects for rule in each.get("rules", ())]
    assert [(rule["resources"], rule["resourceNames"]) for rule in rules] == [
        (["validatingwebhookconfigurations"], ["op.home"]),
        (["secrets"], ["op-authority"]),
    ]


async def test_what_it_lacks_is_named_and_the_test_kit_needs_none_of_it(kube_client):
    with pytest.raises(ValueError, match='"files" or "self"'):
        Webhooks(Validator(Secret, check), certificates="auto")
    webhooks = Webhooks(Validator(Secret, check), certificates="self", host="127.0.0.1", port=0)
    with pytest.raises(ck.ConfigError, match="given to a Manager"):
        await webhooks.__aenter__()
    settings = {"client": kube_client, "name": "op", "namespaces": [kube_client.namespace]}
    with pytest.raises(ck.ConfigError, match=r"needs the Secret .*/op-authority"):
        await ck.Manager(webhooks, **settings).__aenter__()
    manager = ck.Manager(webhooks, **settings)
    async with register_webhooks(kube_client, manager), manager:
        with pytest.raises(ck.Forbidden, match="a bad name"):
            await kube_client.create(Secret(metadata=ck.ObjectMeta(name="bad")))
