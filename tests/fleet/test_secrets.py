"""Clusters that Secrets of the hub stand for."""

import contextlib
import json

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.manifests import generate
from controllerkit.testing import settle
from tests.fleet.support import Audit, Placer, put, states, value_of
from tests.support import eventually


@pytest.fixture
def fleet(kube_namespace):
    return ck.Fleet(secrets=ck.ListOptions(kube_namespace, labels="cluster"))


async def name_cluster(client, name, content, field="kubeconfig", **labels):
    metadata = ck.ObjectMeta(name=name, labels={"cluster": "", **labels})
    await client.apply(Secret(metadata=metadata, data={field: content}))


async def test_a_secret_that_points_elsewhere_gives_that_cluster_and_nothing_of_the_first(
    kube_client, running, fleet, east, west
):
    seen, lists = Audit(), []

    async def look(key, ctx):
        with contextlib.suppress(ck.Unreachable):
            lists.append([each.metadata.name for each in await ctx.on("edge").list(ConfigMap)])

    await put(east.admin, "only-east")
    await put(west.admin, "only-west")
    await name_cluster(kube_client, "edge", first := east.kubeconfig())
    looker = ck.Reconciler("look", look)
    looker.enqueue("all")
    async with running(seen.controller(), looker, fleet=fleet) as manager:
        await settle(manager)
        east.proxy.requests.clear()
        await name_cluster(kube_client, "edge", first, team="a")  # The kubeconfig is the same.
        await eventually(lambda: _has_label(manager, kube_client))
        assert seen == [("edge", "only-east", "")] and east.proxy.requests == []

        await name_cluster(kube_client, "edge", west.kubeconfig(), field="value")
        await eventually(lambda: len(seen) > 1)
        await settle(manager)
        assert seen[1:] == [("edge", "only-west", "")]
        assert lists[-1] == ["only-west"] and not east.proxy.open_watches()
        with pytest.raises(ValueError, match="comes from a Secret"):
            await fleet.remove("edge")

        await kube_client.delete(Secret, "edge")
        await eventually(lambda: states(manager) == {} and not west.proxy.open_watches())
    assert await value_of(west.admin, "only-west") == ""


async def _has_label(manager, client):
    return "team" in (await manager.get(Secret, "edge")).metadata.labels


async def test_rotated_credentials_are_used(kube_client, running, fleet, east):
    good = json.loads(east.kubeconfig())
    revoked = json.loads(east.kubeconfig())
    revoked["users"][0]["user"] = {"token": "revoked"}
    await put(kube_client, "a", "1")
    await name_cluster(kube_client, "east", json.dumps(revoked).encode())
    async with running(Placer().controller(), fleet=fleet) as manager:
        await eventually(lambda: states(manager) == {"east": "disconnected"})
        await name_cluster(kube_client, "east", json.dumps(good).encode())
        await eventually(lambda: value_of(east.admin, "copy-a"))


async def test_a_bad_secret_fails_only_its_cluster_and_shows_no_credential(
    kube_client, running, fleet, east, tmp_path
):
    def with_user(**user):
        config = json.loads(east.kubeconfig())
        config["users"][0]["user"] = user
        return json.dumps(config).encode()

    ran, token = tmp_path / "ran", tmp_path / "token"
    token.write_text("hunter2")
    plugin = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "touch"}
    bad = {
        "malformed": b"users: [{user: {token: hunter2",
        "binary": b"\xff\xfehunter2",
        "empty": b"",
        "program": with_user(exec=plugin | {"args": [str(ran), "hunter2"]}),
        "file": with_user(tokenFile=str(token)),
    }
    for name, content in (bad | {"east": east.kubeconfig()}).items():
        await name_cluster(kube_client, name, content)
    await put(kube_client, "a", "1")
    placer = Placer()
    with capture_logs() as logs:
        async with running(placer.controller(), fleet=fleet) as manager:
            await settle(manager)
            health = manager.health()
    assert placer == dict.fromkeys(bad, False) | {"east": True}
    assert health.ready and all(health.clusters[name].reason for name in bad)
    events = await kube_client.list("events.k8s.io/v1/Event", ck.ListOptions(kube_client.namespace))
    assert {each["regarding"]["name"] for each in events} == set(bad)
    assert "hunter2" not in repr((logs, events, health)) and not ran.exists()


async def test_the_generated_roles_are_enough_on_the_hub_and_in_the_fleet(
    kube_client, control_plane, kube_namespace, east
):
    maps = {"apiGroups": [""], "resources": ["configmaps"]}
    fleet = ck.Fleet(
        secrets=ck.ListOptions(kube_namespace, labels="cluster"),
        rbac=[maps | {"verbs": ["get", "list", "watch", "create", "patch"]}],
    )
    seen, placer = Audit(), Placer()
    controllers = seen.controller(reads=["v1/Service"]), placer.controller()
    manager = ck.Manager(*controllers, fleet=fleet, namespaces=[kube_namespace], name="op")
    where = {"image": "op", "namespace": kube_namespace}
    for_hub, for_fleet = [await generate(manager, **where, fleet=each) for each in (False, True)]
    assert "--fleet" in " ".join(for_hub.notes) and "services" not in for_hub.to_yaml()
    assert [each["kind"] for each in for_fleet.objects] == ["ServiceAccount", "Role", "RoleBinding"]
    assert "secrets" not in for_fleet.to_yaml()
    for each in for_fleet.objects:
        await east.admin.apply(each)
    account = east.plane.kubeconfig_for(f"system:serviceaccount:{kube_namespace}:op")
    await name_cluster(kube_client, "east", account.read_bytes())
    await put(kube_client, "a", "1")
    await put(east.admin, "b")
    async with control_plane.client_for(manager), manager:
        await eventually(lambda: seen and placer == {"east": True})
