import asyncio
import itertools

import pytest

import controllerkit as ck
from controllerkit.testing import install
from tests.sets.support import (
    HOLD,
    MARK,
    PRUNE,
    deployment,
    edit,
    manifest,
    names,
    new_kind,
    recorded,
    records,
    service,
    settings,
    stored,
    write_into_record,
)
from tests.support import eventually


class Killed(ck.Error):
    pass


class KillAfter:
    """To the cluster, a killed process is one whose writes stop."""

    def __init__(self, writes):
        self.left = writes

    def before_write(self, write):
        self.left -= 1
        if self.left < 0:
            raise Killed

    def after_failure(self, write, may_have_landed):
        pass

    async def after_write(self, write, reply):
        pass


@pytest.mark.parametrize("step", ["first apply", "change", "delete"])
async def test_killed_at_any_write_the_next_process_leaks_nothing(client, timings, step):
    timings(record_part_bytes=150)
    old = [settings("old"), manifest("Secret", "old"), settings("both")]
    new = [settings("both", "2"), manifest("ServiceAccount", "new"), settings("new")]
    bystander = await client.create(settings("bystander"))

    async def members():
        options = ck.ListOptions(client.namespace, labels=MARK)
        kinds = ("v1/ConfigMap", "v1/Secret", "v1/ServiceAccount")
        return [ck.Key.of(obj).name for kind in kinds for obj in await client.list(kind, options)]

    for writes in itertools.count():
        if step != "first apply":
            await ck.apply_set(client, "app", old)
        doomed = client.view(hooks=(hooks := KillAfter(writes)))
        try:
            await (
                ck.delete_set(doomed, "app")
                if step == "delete"
                else ck.apply_set(doomed, "app", new)
            )
        except ck.Error:
            assert hooks.left < 0
        # The next process knows nothing of what the killed one wanted.
        await ck.apply_set(client, "app", [settings("last")])
        assert await members() == await recorded(client) == ["last"]
        await ck.delete_set(client, "app")
        assert await client.list("v1/ConfigMap", ck.ListOptions(client.namespace)) == [bystander]
        if hooks.left >= 0:
            break
    assert writes >= 5


async def test_being_in_the_record_or_having_the_label_deletes_nothing(client, proxy):
    objects = [service("web"), settings("moved"), settings("succeeded")]
    labels = (await ck.apply_set(client, "app", objects)).objects[0]["metadata"]["labels"]
    endpoints = await eventually(lambda: client.get("v1/Endpoints", "web"))
    assert endpoints["metadata"]["labels"][MARK] == labels[MARK]

    await edit(client, settings("moved"), metadata={"labels": {MARK: None}})
    await ck.apply_set(client, "other", [settings("moved")], adopt=True, record_namespace="default")
    await client.delete("v1/ConfigMap", "succeeded")
    await client.create(settings("succeeded", labels=labels))
    await client.apply(settings("forged"))  # Under our own field manager.
    forged = await edit(client, settings("forged"), metadata={"labels": labels})
    await write_into_record(client, endpoints, forged, await client.create(settings("plain")))

    result = await ck.apply_set(client, "app", objects[:1])
    assert (result.pruned, result.released, proxy.sent(verb="delete")[1:]) == ([], [], [])
    assert await recorded(client) == ["web"]
    await ck.delete_set(client, "other", record_namespace="default")


async def test_an_object_that_is_replaced_just_before_its_delete_survives(
    client, proxy, kube_client
):
    await ck.apply_set(client, "app", [settings("a"), settings("b")])
    with proxy.delay_requests(60, verb="delete"):
        pruning = asyncio.create_task(ck.apply_set(client, "app", [settings("a")]))
        await eventually(lambda: proxy.sent(verb="delete"))
        await kube_client.delete("v1/ConfigMap", "b")
        successor = await kube_client.create(settings("b"))
    assert (await pruning).pruned == []
    assert await stored(client, successor) == successor


async def test_two_processes_at_once_lose_no_entry(client):
    versions = [[settings("both"), settings(f"only-{n}")] for n in range(4)]
    await asyncio.gather(*(ck.apply_set(client, "app", each) for each in versions))
    await ck.delete_set(client, "app")
    assert await client.list("v1/ConfigMap", ck.ListOptions(client.namespace)) == []


async def test_an_object_that_changes_only_its_version_is_not_pruned(client, proxy):
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "a"}
    spec = {"maxReplicas": 2, "scaleTargetRef": target}
    for version in ("v1", "v2", "v1"):
        scaler = manifest(f"autoscaling/{version}/HorizontalPodAutoscaler", "a", spec=spec)
        await ck.apply_set(client, "app", [scaler])
        assert f"autoscaling/{version}/" in (await records(client))[0]["data"]["objects"]
    assert not proxy.sent(verb="delete")


async def test_an_object_is_pruned_after_its_recorded_version_has_gone(client, kube_client):
    (gvk, definition), (other, gone) = new_kind(), new_kind()
    await install(kube_client, definition, gone)
    await ck.apply_set(client, "app", [manifest(gvk, "a"), manifest(other, "b"), settings("c")])
    [v1] = definition["spec"]["versions"]
    versions = [v1 | {"served": False, "storage": False}, v1 | {"name": "v2"}]
    await install(kube_client, definition | {"spec": definition["spec"] | {"versions": versions}})
    await ck.delete_and_wait(kube_client, gone, timeout=60)

    assert names((await ck.apply_set(client, "app", [settings("c")])).pruned) == ["a"]
    assert await kube_client.list(gvk._replace(version="v2")) == []
    assert await recorded(client) == ["c"]


async def test_an_api_that_is_unavailable_is_not_forgotten(client, proxy):
    await ck.apply_set(client, "app", [deployment("a"), settings("b")])
    async with proxy.client() as fresh:
        down = proxy.answer(500, where=lambda request: request.path.startswith("/apis/apps/v1"))
        with down, pytest.raises(ck.ApiError, match=r'Deployment ".*/a"'):
            await ck.apply_set(fresh, "app", [settings("b")])
    assert await recorded(client) == ["a", "b"]


async def test_what_holds_data_is_released_unless_an_annotation_says_otherwise(client):
    storage = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    kept, doomed = f"{client.namespace}-kept", f"{client.namespace}-doomed"
    objects = [
        manifest("PersistentVolumeClaim", "claim", spec=storage),
        manifest("Namespace", kept),
        settings("precious", annotations={PRUNE: "disabled"}),
        settings("rescued"),
        manifest("Namespace", doomed, {"annotations": {PRUNE: "enabled"}}),
    ]
    await ck.apply_set(client, "app", objects)
    await edit(client, settings("rescued"), metadata={"annotations": {PRUNE: "disabled"}})
    result = await ck.apply_set(client, "app", [settings("a")])
    assert names(result.pruned) == [doomed]
    assert names(result.released) == sorted(["claim", kept, "precious", "rescued"])
    for obj in objects[:4]:
        metadata = (await stored(client, obj))["metadata"]
        assert MARK not in metadata.get("labels", {})
        assert "deletionTimestamp" not in metadata
    assert (await ck.apply_set(client, "other", objects[:1], adopt=True)).changed


async def test_a_namespace_is_not_pruned_from_under_the_sets_own_objects(client):
    home = manifest("Namespace", f"{client.namespace}-a", {"annotations": {PRUNE: "enabled"}})
    inside = settings("inside", namespace=home["metadata"]["name"])
    await ck.apply_set(client, "app", [home, inside])
    assert (await ck.apply_set(client, "app", [inside])).pruned == []
    assert len((await ck.apply_set(client, "app", [settings("outside")])).pruned) == 2


async def test_a_sets_own_admission_policy_does_not_block_its_deletion(client):
    group, name = "admissionregistration.k8s.io/v1", client.namespace
    rule = {"apiGroups": [""], "apiVersions": ["*"], "resources": ["secrets"], "operations": ["*"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": name}}
    constraints = {"resourceRules": [rule], "namespaceSelector": here}
    policy = {"matchConstraints": constraints, "validations": [{"expression": "false"}]}
    binding = {"policyName": name, "validationActions": ["Deny"]}
    objects = [
        manifest(f"{group}/ValidatingAdmissionPolicy", name, spec=policy),
        manifest(f"{group}/ValidatingAdmissionPolicyBinding", name, spec=binding),
        manifest("Secret", "guarded"),
    ]
    await ck.apply_set(client, "app", objects)

    async def is_enforced():
        try:
            await client.delete("v1/Secret", "guarded", dry_run=True)
        except ck.Invalid:
            return True

    await eventually(is_enforced)
    assert len((await ck.delete_set(client, "app", timeout=60)).pruned) == 3


async def test_an_object_stays_recorded_until_it_is_gone(client, proxy):
    held = settings("held", finalizers=[HOLD])
    await ck.apply_set(client, "app", [held, manifest("ServiceAccount", "other"), settings("a")])
    assert names((await ck.apply_set(client, "app", [settings("a")])).pruned) == ["held", "other"]
    with proxy.no_writes():
        assert (await ck.apply_set(client, "app", [settings("a")])).pruned == []
    assert await recorded(client) == ["a", "held"]
    await edit(client, held, metadata={"finalizers": None})
    await ck.apply_set(client, "app", [settings("a")])
    assert await recorded(client) == ["a"]


async def test_a_controller_outlives_the_custom_objects_that_it_must_finalize(client):
    gvk, definition = new_kind()
    await install(client, definition)
    thing, controller = manifest(gvk, "thing", {"finalizers": [HOLD]}), deployment("controller")
    await ck.apply_set(client, "app", [thing, controller])
    assert names((await ck.apply_set(client, "app", [settings("a")])).pruned) == ["thing"]
    with pytest.raises(ck.WaitTimeout, match=rf'Thing0 ".*/thing" \(finalizers: {HOLD}\)'):
        await ck.delete_set(client, "app", timeout=3)
    assert await stored(client, controller)

    deleting = asyncio.create_task(ck.delete_set(client, "app", timeout=60))
    await edit(client, thing, metadata={"finalizers": None})
    assert names((await deleting).pruned) == ["a", "controller"]
    assert await records(client) == []
