import asyncio
import inspect

import pytest

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.core.v1 import Secret, Service
from controllerkit.testing import FaultProxy, Kubelet, install, settle
from examples.webapp import main
from examples.webapp.main import WebApp, WebAppSpec, manager


@pytest.fixture(autouse=True)
async def installed(kube_client):
    await install(kube_client, WebApp)


@pytest.fixture
def reconciled(monkeypatch):
    """The name of each WebApp that is reconciled, in order."""
    names, reconcile = [], main.reconcile

    async def recording(key, ctx):
        names.append(key.name)
        await reconcile(key, ctx)

    monkeypatch.setattr(main, "reconcile", recording)
    return names


def web_app(name="shop", secret_name="keys", **spec):
    spec = WebAppSpec(image="shop:1", secret_name=secret_name, **spec)
    return WebApp(metadata=ck.ObjectMeta(name=name), spec=spec)


def secret(name="keys", token=b"one"):
    return Secret(metadata=ck.ObjectMeta(name=name), data={"TOKEN": token})


def reason_is(reason):
    return lambda app: app and app.status and app.status.conditions[0].reason == reason


@pytest.fixture
async def shop(installed, kube_client):
    """A WebApp with no Pods, so that only the test and the operator change its objects."""
    await kube_client.create(secret())
    return await kube_client.create(web_app(replicas=0, port=8000))


async def at_rest(operator, client):
    """Wait for Kubernetes to finish with the Deployment, then for the operator."""

    def rolled_out(deployment):
        status = deployment and deployment.status
        reasons = [each.reason for each in (status and status.conditions) or ()]
        current = status and status.observed_generation == deployment.metadata.generation
        return current and "NewReplicaSetAvailable" in reasons

    await ck.until(client, Deployment, "shop", rolled_out, timeout=30)
    await settle(operator)


async def test_an_app_waits_for_its_secret_then_becomes_ready(running, kube_client, kube_namespace):
    async with running(manager), Kubelet(kube_client, kube_namespace):
        await kube_client.create(web_app(replicas=2))
        await ck.until(kube_client, WebApp, "shop", reason_is("SecretMissing"), timeout=30)
        assert await kube_client.get(Deployment, "shop") is None

        await kube_client.create(secret())
        app = await ck.until(kube_client, WebApp, "shop", ck.readiness, timeout=30)
    assert (app.status.ready_replicas, app.status.observed_generation) == (2, 1)
    deployment = await kube_client.get(Deployment, "shop")
    assert [owner.uid for owner in deployment.metadata.owner_references] == [app.metadata.uid]


async def test_an_app_is_not_ready_while_only_its_old_pods_are(
    running, kube_client, kube_namespace
):
    await kube_client.create(secret())
    await kube_client.create(web_app())
    async with running(manager, lease=None), Kubelet(kube_client, kube_namespace) as kubelet:
        await ck.until(kube_client, WebApp, "shop", ck.readiness, timeout=30)
        kubelet.fail(image="shop:2")
        await kube_client.patch(WebApp, "shop", {"spec": {"image": "shop:2"}})
        app = await ck.until(kube_client, WebApp, "shop", reason_is("RollingOut"), timeout=30)
        assert (app.status.ready_replicas, app.status.conditions[0].status) == (1, "False")
        kubelet.recover()
        await ck.until(kube_client, WebApp, "shop", ck.readiness, timeout=30)


async def test_a_changed_secret_replaces_the_pods(running, shop, kube_client):
    async with running(manager, lease=None) as operator:
        await settle(operator)
        before = await kube_client.get(Deployment, "shop")
        await kube_client.update(secret(token=b"two"))
        await settle(operator)
    after = await kube_client.get(Deployment, "shop")
    assert after.spec.template != before.spec.template


async def test_the_service_goes_with_the_port(running, shop, kube_client):
    async with running(manager, lease=None) as operator:
        await settle(operator)
        assert (await kube_client.get(Service, "shop")).spec.ports[0].target_port == 8000
        await kube_client.patch(WebApp, "shop", {"spec": {"port": None}})
        await settle(operator)
    assert await kube_client.get(Service, "shop") is None
    assert await kube_client.get(Deployment, "shop") is not None


async def test_an_idle_reconcile_sends_no_request(
    running, shop, reconciled, control_plane, kube_client
):
    async with FaultProxy(control_plane) as proxy, running(manager, proxy, lease=None) as operator:
        await at_rest(operator, kube_client)
        reconciled.clear()
        proxy.requests.clear()
        operator.runnables[0].enqueue_all()
        while not reconciled:
            await asyncio.sleep(0)
    # Leaving has drained that run. `settle` would send requests of its own.
    assert (reconciled, proxy.requests) == (["shop"], [])


async def test_a_secret_wakes_only_the_apps_that_read_it(running, reconciled, kube_client):
    # The other 97 wait for Secrets of their own, which spares Kubernetes as many Deployments.
    readers = {"shop", "blog", "wiki"}
    await kube_client.create(secret())
    apps = [web_app(name, replicas=0) for name in readers]
    apps += [web_app(f"app-{number}", f"keys-{number}") for number in range(97)]
    await asyncio.gather(*map(kube_client.create, apps))
    async with running(manager, lease=None) as operator:
        await settle(operator, timeout=60)
        assert len(set(reconciled)) == 100
        reconciled.clear()
        await kube_client.update(secret(token=b"two"))
        await settle(operator)
    assert set(reconciled) == readers


async def test_children_are_restored_and_a_sidecar_stays(running, shop, kube_client):
    async with running(manager, lease=None) as operator:
        await settle(operator)
        containers = [{"name": "web", "image": "edited:1"}, {"name": "mesh", "image": "mesh:1"}]
        edit = {"spec": {"template": {"spec": {"containers": containers}}}}
        await kube_client.patch(Deployment, "shop", edit, type="strategic")
        assert await kube_client.delete(Service, "shop")
        await settle(operator)
    pod = (await kube_client.get(Deployment, "shop")).spec.template.spec
    assert {each.name: each.image for each in pod.containers} == {"web": "shop:1", "mesh": "mesh:1"}
    assert await kube_client.get(Service, "shop") is not None


async def test_restarting_the_operator_changes_no_object(
    running, shop, reconciled, control_plane, kube_client
):
    async with running(manager, lease=None) as operator:
        await at_rest(operator, kube_client)
    reconciled.clear()
    async with FaultProxy(control_plane) as proxy:
        with proxy.no_writes():
            async with running(manager, proxy, lease=None) as operator:
                await settle(operator)
    assert "shop" in reconciled


async def test_the_operator_is_under_30_lines():
    source = inspect.getsource(main.reconcile) + inspect.getsource(main.manager)
    assert len(source.splitlines()) < 30
    assert len(inspect.getsource(main.reconcile).splitlines()) <= 12
