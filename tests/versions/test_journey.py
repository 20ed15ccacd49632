"""An operator's kind goes from one version to the next while its objects live on."""

import contextlib

import pytest

import controllerkit as ck
from controllerkit.admission import Validator, Webhooks
from controllerkit.kinds.apiextensions.v1 import CustomResourceDefinition
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.manifests import generate
from controllerkit.testing import Kubelet, install, register_webhooks, settle
from tests.support import eventually
from tests.versions.kinds import backup_kind


def operator(namespace, cls, image_of, *more):
    async def reconcile(key, ctx):
        if (backup := await ctx.get(cls, key)) is not None:
            data = {"image": image_of(backup.spec)}
            await ctx.apply(
                ConfigMap(metadata=ck.ObjectMeta(name=key.name), data=data), owner=backup
            )
            async with ctx.status(backup) as status:
                status.seen = data["image"]

    controller = ck.Controller(cls, reconcile, owns=[ConfigMap])
    lease = ck.Lease("backups")
    settings = {"name": "backups", "crds": [cls], "namespaces": [namespace], "lease": lease}
    return ck.Manager(controller, *more, **settings)


def first_release(namespace, kind):
    return operator(namespace, kind.Old, lambda spec: spec.image)


def later_release(namespace, kind, *more):
    return operator(namespace, kind.New, lambda spec: spec.images[0], *more)


async def children(client):
    maps = await client.list(ConfigMap, ck.ListOptions(namespace=client.namespace))
    return {each.metadata.name: each for each in maps if each.metadata.owner_references}


async def test_a_kind_moves_from_v1_to_v2_and_no_child_is_touched(control_plane, kube_client, kind):
    client, namespace = kube_client, kube_client.namespace

    async def run_until_settled(manager):
        await eventually(lambda: manager.is_leader)
        await settle(manager)

    # v1 runs with objects.
    await install(client, kind.Old)
    for name in "abc":
        await client.apply(kind.v1(name, legacy="old", replicas=2), field_manager="git")
    old = first_release(namespace, kind)
    new = later_release(namespace, kind, Webhooks(kind.converter))
    async with control_plane.client_for(new), contextlib.AsyncExitStack() as rollout:
        async with control_plane.client_for(old), old:
            await run_until_settled(old)
            before = await children(client)
            assert sorted(before) == [*"abc"]

            # v2 is rolled out beside it, and starts from cold with only v1 stored.
            await rollout.enter_async_context(register_webhooks(client, new))
            await rollout.enter_async_context(new)
            assert not new.is_leader

            # Clients of both versions read and write, and neither loses the other's fields.
            as_new = await client.get(kind.New, "a")
            as_new.spec.zone, as_new.spec.images = "UTC", ["tar", "zip"]
            await client.update(as_new)
            as_old = await client.get(kind.Old, "a")
            assert as_old.spec.legacy == "old"
            as_old.spec.schedule, as_old.spec.debug = "5 4", "on"
            await client.update(as_old)
            await client.apply(kind.v1("b", legacy="old", replicas=3), field_manager="git")
            await settle(old)
            assert await children(client) == before
        await run_until_settled(new)
        spec = (await client.get(kind.New, "a")).spec
        assert (spec.zone, spec.images, spec.schedule.hour) == ("UTC", ["tar", "zip"], "4")
        spec = (await client.get(kind.Old, "a")).spec
        assert (spec.legacy, spec.debug, spec.replicas) == ("old", "on", 2)

        # Storage is migrated, and only then can v1 be dropped.
        with pytest.raises(ck.Invalid, match="storedVersions"):
            await client.apply(ck.crd(kind.New), force=True, dry_run=True)
        expected = [each.spec for each in await client.list(kind.New)]
        assert await ck.migrate_storage(client, kind.New) == 3
        await settle(new)
    await install(client, kind.New)
    definition = await client.get(CustomResourceDefinition, kind.name)
    assert (definition.status.stored_versions, definition.spec.conversion.strategy) == (
        ["v2"],
        "None",
    )

    last = later_release(namespace, kind)
    async with control_plane.client_for(last), last:
        await run_until_settled(last)
        assert [each.spec for each in await client.list(kind.New)] == expected
        # Applies still work, and still know their own fields.
        assert (await client.apply(kind.v2("c"), field_manager="git"))["spec"]["replicas"] == 1
        await settle(last)

    # The garbage collector cannot follow a reference to a version that is gone, so the one change
    # to a child is the version in its owner reference.
    after = await children(client)
    assert sorted(after) == sorted(before)
    for name, child in after.items():
        was = before[name]
        [reference] = was.metadata.owner_references
        reference.api_version = kind.New.api_version
        assert child.metadata.owner_references == [reference]
        assert (child.metadata.uid, child.data) == (was.metadata.uid, was.data)


async def test_an_operator_that_converts_its_own_kind_starts_from_cold(
    control_plane, kube_client, kind
):
    await install(kube_client, kind.Old)
    await kube_client.create(kind.v1())
    manager = later_release(kube_client.namespace, kind, Webhooks(kind.converter))
    async with control_plane.client_for(manager), register_webhooks(kube_client, manager), manager:
        await ck.until(kube_client, kind.New, "a", lambda backup: backup.status, timeout=60)


async def test_the_generated_service_reaches_a_pod_that_is_not_ready_yet(kube_client, kind):
    async def allow(old, new, request):
        pass

    namespace = kube_client.namespace
    webhooks = Webhooks(kind.converter, Validator(kind.New, allow))
    made = await generate(later_release(namespace, kind, webhooks), image="x", namespace=namespace)
    found = {(each["kind"], each["metadata"]["name"]): each for each in made.objects}
    definition = found["CustomResourceDefinition", kind.name]
    await kube_client.create(definition, dry_run=True)
    assert [(x["name"], x["storage"]) for x in definition["spec"]["versions"]] == [
        ("v2", True),
        ("v1", False),
    ]
    called = definition["spec"]["conversion"]["webhook"]["clientConfig"]["service"]
    assert (called["name"], called["path"]) == ("backups-conversion", "/convert")
    certificate = found["Certificate", "backups-webhooks"]
    assert f"backups-conversion.{namespace}.svc" in certificate["spec"]["dnsNames"]
    inject = {"cert-manager.io/inject-ca-from": f"{namespace}/backups-webhooks"}
    assert definition["metadata"]["annotations"] == inject

    async def ready_ports(service):
        options = ck.ListOptions(labels={"kubernetes.io/service-name": service})
        return [
            (endpoint["targetRef"]["name"][:7], endpoint["conditions"]["ready"], port["port"])
            for each in await kube_client.list("discovery.k8s.io/v1/EndpointSlice", options)
            for endpoint in each["endpoints"] or ()
            for port in each["ports"]
        ]

    deployment = found["Deployment", "backups"]
    earlier = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "earlier", "labels": deployment["spec"]["selector"]["matchLabels"]},
        "spec": deployment["spec"]["template"]["spec"],
    }
    async with Kubelet(kube_client, namespace, node=namespace) as kubelet:
        kubelet.fail(image="x", reason="CrashLoopBackOff")
        for each in made.objects:
            if each["kind"] in ("ServiceAccount", "Service", "Deployment"):
                await kube_client.create(each)
        await kube_client.create(earlier)

        async def routed():
            admission = [("backups", False, 9443), ("earlier", False, 9443)]
            assert sorted(await ready_ports("backups-webhooks")) == admission
            assert await ready_ports("backups-conversion") == [("backups", True, called["port"])]
            return True

        await eventually(routed)


async def test_manifests_refuse_a_version_that_no_converter_reaches():
    kind = backup_kind("example.com")

    class Next(ck.Resource, api_version="example.com/v3", kind="Backup"):
        pass

    manager = operator("home", Next, str, Webhooks(kind.converter))
    with pytest.raises(ck.ConfigError, match=r"add Converter\(Next, Backup, \.\.\.\)"):
        await generate(manager, image="x", namespace="home")


async def test_manifests_keep_the_old_storage_version_on_request():
    kind = backup_kind("example.com")
    manager = later_release("home", kind, Webhooks(kind.converter))
    made = await generate(manager, image="x", namespace="home", crds=[kind.V1, kind.V2])
    assert [each["storage"] for each in made.objects[0]["spec"]["versions"]] == [True, False]
    assert made.objects[0]["spec"]["versions"][0]["name"] == "v1"
    made = await generate(manager, image="x", namespace="home", crds=[])
    assert any("point its conversion webhook at /convert" in note for note in made.notes)
