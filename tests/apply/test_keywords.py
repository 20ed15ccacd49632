import pytest

import controllerkit as ck
from controllerkit.apply import Desired, Postponed, apply
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.testing import install
from tests.apply.support import edit, owners, put, service, stored, workload
from tests.support import eventually
from tests.support.operators import config_map
from tests.support.quotas import limit_count

REPLICAS = ["spec.replicas"]


async def scale(client, replicas, kind="apps/v1/Deployment"):
    patch = {"spec": {"replicas": replicas}}
    await client.patch(kind, "web", patch, subresource="scale", field_manager="autoscaler")


async def replicas(client, kind="Deployment"):
    return (await stored(client, workload(kind)))["spec"]["replicas"]


def paused(**spec):
    """Its replicas make no Pods."""
    return workload(paused=True, **spec)


async def test_initial_value_is_set_once_and_then_left_to_others(kube_client):
    assert (await put(kube_client, paused(replicas=2), initial=REPLICAS)).action == "created"
    assert (await put(kube_client, paused(replicas=3), initial=REPLICAS)).action == "unchanged"
    await scale(kube_client, 7)
    assert (await put(kube_client, paused(replicas=3), initial=REPLICAS)).action == "unchanged"
    await put(kube_client, paused(replicas=3, minReadySeconds=1), initial=REPLICAS)
    assert await replicas(kube_client) == 7


@pytest.mark.parametrize("typed", [False, True])
async def test_field_that_we_stop_sending_keeps_its_value_with_initial(kube_client, typed):
    await put(kube_client, paused(replicas=6))
    later = paused(minReadySeconds=1)
    await put(kube_client, ck.from_dict(Deployment, later) if typed else later, initial=REPLICAS)
    assert await replicas(kube_client) == 6


@pytest.mark.parametrize("seen", [False, True])
async def test_stale_state_never_resets_an_initial_value(kube_client, kube_namespace, seen):
    old = (await put(kube_client, paused(replicas=3), initial=REPLICAS)).entry
    await scale(kube_client, 9)
    resource, key = await kube_client.resolve(Deployment), ck.Key(kube_namespace, "web")
    desired = Desired(paused(replicas=3, minReadySeconds=1), resource, key, initial=REPLICAS)
    assert (await apply(kube_client, desired, old if seen else None)).action == "changed"
    assert await replicas(kube_client) == 9


async def test_initial_paths_reach_into_maps_and_lists(kube_client):
    def desired(value):
        obj = paused(container={"image": f"web:{value}", "resources": {"limits": {"cpu": value}}})
        obj["metadata"]["annotations"] = {"example.com/a": value}
        return obj

    containers = "spec.template.spec.containers"
    paths = [
        'metadata.annotations["example.com/a"]',
        f"{containers}[name=web].resources",
        f"{containers}[*].image",
    ]
    await put(kube_client, desired("1"), initial=paths)
    assert (await put(kube_client, desired("2"), initial=paths)).action == "unchanged"
    theirs = {"name": "web", "image": "web:9", "resources": {"limits": {"memory": "1Gi"}}}
    patch = {"metadata": {"annotations": {"example.com/a": "9"}}}
    patch["spec"] = {"template": {"spec": {"containers": [theirs]}}}
    before = await edit(kube_client, paused(), patch)
    await put(kube_client, desired("2"), initial=paths)
    after = await stored(kube_client, before)
    assert after["spec"] == before["spec"]
    assert after["metadata"]["annotations"]["example.com/a"] == "9"
    assert owners(after)["someone", "Update"] == owners(before)["someone", "Update"]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"initial": ["spec.replica"]}, 'no field "replica"; did you mean "replicas"'),
        ({"initial": ["spec.min_ready_seconds"]}, 'did you mean "minReadySeconds"'),
        ({"initial": ["spec.replicas.more"]}, 'no field "more"'),
        ({"initial": ["spec.template.spec.containers[name=x].image"]}, "no such item"),
        ({"initial": ["spec..replicas"]}, "write it like"),
        ({"initial": ["metadata.name"]}, "which object this is"),
        ({"initial": "spec.replicas"}, "takes a list"),
        ({"take_over": "kubectl"}, "takes a list"),
        ({"recreate": "orphan"}, 'must be "Orphan"'),
        ({"recreate": True}, 'must be "Orphan"'),
    ],
)
async def test_bad_keyword_is_refused_before_anything_is_written(kube_client, terms, message):
    with pytest.raises(ck.PermanentError, match=message):
        await put(kube_client, paused(replicas=1), **terms)
    assert await stored(kube_client, paused()) is None


@pytest.mark.parametrize("kind", ["namespaces", "pv", "pvc", "crd"])
async def test_kinds_that_hold_data_are_never_recreated(kube_client, kind):
    gvk = (await kube_client.resolve(kind)).gvk
    obj = {"apiVersion": gvk.api_version, "kind": gvk.kind, "metadata": {"name": "x"}}
    with pytest.raises(ck.PermanentError, match="destroy data"):
        await put(kube_client, obj, recreate="Orphan")


async def test_take_over_removes_what_the_named_managers_set_and_nothing_else(kube_client):
    holder = (await kube_client.create(config_map("holder")))["metadata"]
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "holder", "uid": holder["uid"]}
    old = paused(replicas=4, container={"env": [{"name": "OLD", "value": "1"}]})
    old["metadata"] |= {"finalizers": ["example.com/old"], "ownerReferences": [reference]}
    old["metadata"]["labels"] = {"old": "yes"}
    await kube_client.create(old, field_manager="old-operator")
    await edit(kube_client, old, {"metadata": {"labels": {"foreign": "yes"}}})
    new, terms = paused(container={"image": "web:2"}), {"take_over": ["old-operator"]}
    await put(kube_client, new, initial=REPLICAS, **terms)
    after = await stored(kube_client, old)
    assert "env" not in after["spec"]["template"]["spec"]["containers"][0]
    assert after["spec"]["replicas"] == 4
    assert after["metadata"]["labels"] == {"foreign": "yes"}
    assert after["metadata"]["finalizers"] == ["example.com/old"]
    assert after["metadata"]["ownerReferences"] == [reference]
    assert after["metadata"]["generation"] == 2  # One rollout.
    assert (await put(kube_client, new, initial=REPLICAS, **terms)).action == "unchanged"


@pytest.mark.parametrize("manager", ["controllerkit", "before-first-apply"])
async def test_take_over_works_on_an_object_that_we_have_applied_since(kube_client, manager):
    made = await kube_client.create(config_map("x", {"a": "1", "b": "2"}))
    if manager == "before-first-apply":
        await edit(
            kube_client, made, [{"op": "add", "path": "/metadata/managedFields", "value": [{}]}]
        )
    else:
        await put(kube_client, config_map("x", {"a": "1"}))
    await put(kube_client, config_map("x", {"a": "1"}), take_over=[manager])
    assert (await stored(kube_client, made))["data"] == {"a": "1"}
    assert (await put(kube_client, config_map("x", {"a": "1"}), take_over=[manager])).action == (
        "unchanged"
    )


def database(policy, **spec):
    return workload("StatefulSet", podManagementPolicy=policy, serviceName="web", **spec)


async def test_orphaning_recreation_keeps_the_pods_and_the_initial_values(kube_client):
    terms = {"recreate": "Orphan", "initial": REPLICAS}
    old = (await put(kube_client, database("Parallel", replicas=1), **terms)).entry
    await scale(kube_client, 2, "apps/v1/StatefulSet")
    pod = await eventually(lambda: kube_client.get("v1/Pod", "web-1"))
    planned = await put(kube_client, database("OrderedReady", replicas=1), dry_run=True, **terms)
    assert (planned.action, planned.entry.uid) == ("recreated", old.uid)

    new = await put(kube_client, database("OrderedReady", replicas=1), **terms)

    assert new.action == "recreated"
    assert new.entry.uid != old.uid
    assert await replicas(kube_client, "StatefulSet") == 2

    def adopted(now):
        return [each["uid"] for each in now["metadata"].get("ownerReferences", ())] == [
            new.entry.uid
        ]

    now = await ck.until(kube_client, "v1/Pod", "web-1", adopted, timeout=30)
    assert now["metadata"]["uid"] == pod["metadata"]["uid"]


@pytest.mark.parametrize(
    ("first", "second", "policy", "message"),
    [
        (paused(), paused(labels={"app": "other"}), "Orphan", "Pods would be left behind"),
        (
            database("Parallel", persistentVolumeClaimRetentionPolicy={"whenDeleted": "Delete"}),
            database("OrderedReady"),
            "Background",
            "claims would be deleted",
        ),
        (service(), service(clusterIP="10.0.0.1"), "Background", "is taken"),
    ],
)
async def test_recreation_that_would_lose_something_is_refused(
    kube_client, first, second, policy, message
):
    if second["kind"] == "Service":
        other = await kube_client.create(service(name="other"))
        second = service(clusterIP=other["spec"]["clusterIP"])
        if "IPAddress" not in [each.kind for each in await kube_client.kinds("networking.k8s.io")]:
            message = "may be taken, and IPAddresses cannot be read"  # Before Kubernetes 1.33.
    uid = (await put(kube_client, first)).entry.uid
    with pytest.raises(ck.PermanentError, match=message):
        await put(kube_client, second, recreate=policy)
    metadata = (await stored(kube_client, first))["metadata"]
    assert (metadata["uid"], metadata.get("deletionTimestamp")) == (uid, None)


async def test_object_that_we_never_applied_is_not_recreated(kube_client):
    theirs = config_map("x", {"a": "1"}) | {"immutable": True}
    await kube_client.create(theirs, field_manager="someone")
    with pytest.raises(ck.PermanentError, match="we never applied it"):
        await put(kube_client, theirs | {"data": {"a": "2"}}, recreate="Background")


async def test_a_full_quota_of_objects_does_not_stop_a_recreation(kube_client):
    frozen = config_map("x", {"a": "1"}) | {"immutable": True}
    await put(kube_client, frozen)
    await limit_count(kube_client, "one", "configmaps", limit=1, used=1)

    async def recreated():
        # The quota's use falls a moment after the deletion.
        try:
            return await put(kube_client, frozen | {"data": {"a": "2"}}, recreate="Background")
        except ck.Forbidden:
            assert await stored(kube_client, frozen) is None

    assert await eventually(recreated)


async def test_recreation_says_which_finalizer_it_waits_for(kube_client):
    frozen = config_map("x", {"a": "1"}) | {"immutable": True}
    await put(kube_client, frozen)
    await edit(kube_client, frozen, {"metadata": {"finalizers": ["example.com/slow"]}})
    with pytest.raises(Postponed, match="/slow"):
        await put(kube_client, frozen | {"data": {"a": "2"}}, recreate="Background", patience=0)


async def test_plain_apply_removes_a_key_dropped_from_string_data(kube_client):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "x"}}
    for texts in ({"a": "1", "b": "2"}, {"a": "1"}):
        applied = await kube_client.apply(secret | {"stringData": texts})
    assert applied["data"] == {"a": "MQ=="}
    with pytest.raises(ck.Invalid, match="stringData"):
        await kube_client.apply(secret | {"stringData": {"a": 1}})


class Weights(ck.Struct):
    weight: float = 1.0
    others: list[float] = []


class Weighted(ck.Resource, api_version="apply.tests.example.com/v1"):
    spec: Weights


async def test_update_with_what_was_read_changes_nothing(kube_client):
    await install(kube_client, Weighted)
    spec = Weights(others=[2.0, 0.5, 1e20, -0.0])
    first = await kube_client.create(Weighted(metadata=ck.ObjectMeta(name="x"), spec=spec))
    for read in (first, ck.to_dict(first), await kube_client.get("weighteds", "x")):
        updated = ck.to_dict(await kube_client.update(read))
        assert updated["metadata"]["resourceVersion"] == first.metadata.resource_version
    first.metadata.labels = {"edited": "yes"}
    assert (await kube_client.update(first)).metadata.generation == 1


class Pool(ck.Struct):
    name: str
    zone: str = "a"
    count: int | None = None


class PoolsSpec(ck.Struct):
    pools: list[Pool]


class Pooled(ck.Resource, api_version="apply.tests.example.com/v1"):
    spec: PoolsSpec


async def test_initial_value_inside_an_atomic_list_survives_another_writers_edit(kube_client):
    await install(kube_client, Pooled)

    async def apply_pools(*pools):
        obj = Pooled(metadata=ck.ObjectMeta(name="x"), spec=PoolsSpec(pools=list(pools)))
        await put(kube_client, obj, initial=["spec.pools[*].count"])
        return (await kube_client.get(Pooled, "x")).spec.pools

    await apply_pools(Pool(name="hot", count=1))
    scaled = [{"op": "replace", "path": "/spec/pools/0/count", "value": 5}]
    await kube_client.patch(Pooled, "x", scaled, "json", field_manager="autoscaler")
    assert await apply_pools(Pool(name="new", count=2), Pool(name="hot", zone="b", count=1)) == [
        Pool(name="new", count=2),
        Pool(name="hot", zone="b", count=5),
    ]


async def test_a_secret_that_holds_the_words_of_a_refusal_is_recreated_like_any(kube_client):
    words = {word: word for word in ("exceeded", "secrets", "requested")}
    frozen = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "x"}, "immutable": True}
    await put(kube_client, frozen | {"stringData": words})
    await limit_count(kube_client, "one", "secrets", limit=1, used=1)

    async def recreated():
        try:
            changed = frozen | {"stringData": words | {"more": "1"}}
            return await put(kube_client, changed, recreate="Background")
        except ck.Forbidden:
            assert await stored(kube_client, frozen) is None

    assert await eventually(recreated)
