import asyncio

import pytest

from controllerkit.errors import Error, Forbidden, Invalid, WaitTimeout
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.objects import Key, to_dict
from controllerkit.variants import Provisioner, VariantError
from controllerkit.watch import until
from tests.support import eventually
from tests.variants.support import (
    DEPLOYMENT,
    deployment,
    file,
    is_real,
    names,
    real_writes,
    service,
)

BY_TEAM = {"labels": "team=payments"}
REPLICA_SET = "apps/v1/ReplicaSet"


def image_of(variant):
    return to_dict(variant)["spec"]["template"]["spec"]["containers"][0]["image"]


async def test_the_marks_left_in_a_cluster_never_change(source, variant, kube_client):
    [made] = await variant().apply()
    stored = await kube_client.get(DEPLOYMENT, made.metadata.name)
    identity = {"controllerkit.dev/variant-id": "8efd7d33af018a4b7e9ef21f7b6fea42"}
    labels = identity | {
        "controllerkit.dev/experiment": "cpu",
        "controllerkit.dev/variant": "more",
        "team": "payments",
        "tier": "web",
    }
    metadata, spec = stored["metadata"], stored["spec"]
    assert metadata["name"] == "checkout-more-8efd7d33af"
    assert metadata["labels"] == spec["template"]["metadata"]["labels"] == labels
    assert spec["selector"] == {"matchLabels": identity}
    metadata["annotations"].pop("deployment.kubernetes.io/revision", None)
    assert metadata["annotations"].pop("controllerkit.dev/variant-attempt")
    assert metadata["annotations"] == {
        "controllerkit.dev/variant-source": "checkout",
        "controllerkit.dev/variant-target": "checkout",
    }
    managers = {entry["manager"] for entry in metadata["managedFields"]}
    assert managers - {"kube-controller-manager"} == {"controllerkit.dev/variants"}


async def test_a_variant_is_never_a_target(source, variant, kube_namespace):
    provisioner = variant(target=BY_TEAM)
    [made] = await provisioner.apply()
    assert provisioner.source == f"{kube_namespace}/[team=payments]"
    assert await provisioner.select() == [Key(kube_namespace, "checkout")]
    with pytest.raises(VariantError, match="is itself a variant"):
        await variant(target={"name": made.metadata.name}).select()


async def test_no_target_is_an_error(source, variant):
    with pytest.raises(VariantError, match='chekout; did you mean "checkout"'):
        await variant(target={"name": "chekout"}).apply()
    with pytest.raises(VariantError, match="no Deployment matches"):
        await variant(target={"labels": {"team": "nobody"}}).select()


async def test_clone_builds_from_what_read_stored_and_sends_no_write(kube_client, proxy, proxied):
    await kube_client.create(deployment(minReadySeconds=1))
    provisioner = Provisioner.from_yaml(file({"image": "x:2"}), proxied)
    with proxy.no_writes():
        [template] = await provisioner.read()
        await kube_client.patch(DEPLOYMENT, "checkout", {"spec": {"minReadySeconds": 2}})
        [clone] = await provisioner.clone()
    assert isinstance(clone, Deployment)
    assert (image_of(template), image_of(clone)) == ("shop/checkout:1", "x:2")
    assert clone.spec.min_ready_seconds == 1


async def test_applying_again_sends_no_write(source, proxy, proxied):
    text = file({"resources": {"limits": {"cpu": 0.5}}, "env": {"EMPTY": "", "FACE": "😀\x85"}})
    [first] = await Provisioner.from_yaml(text, proxied).apply()
    [second] = await Provisioner.from_yaml(text, proxied).apply()
    assert (second.metadata.uid, second.spec) == (first.metadata.uid, first.spec)
    assert [request.verb for request in real_writes(proxy)] == ["create"]


async def test_a_changed_file_updates_the_variant(source, variant):
    [first] = await variant({"image": "x:2", "env": {"A": "b"}}, replicas=0).apply()
    changed = variant({"image": "x:3"}, traffic="shared")
    assert [plan.action for plan in await changed.plan()] == ["update"]
    [second] = await changed.apply()
    assert (second.metadata.uid, image_of(second)) == (first.metadata.uid, "x:3")
    assert [each.name for each in second.spec.template.spec.containers[0].env] == ["CACHE", "URL"]
    assert (second.spec.replicas, second.spec.template.metadata.labels["app"]) == (1, "checkout")


async def test_long_names_and_a_variable_listed_twice_are_accepted(kube_client, variant):
    source = deployment("s" * 200, selector={"app": "long"})
    source["spec"]["template"]["spec"]["containers"][0]["env"] *= 2
    await kube_client.create(source)
    provisioner = variant(experiment="é " * 99, variant="V" * 300, target={"name": "s" * 200})
    [made] = await provisioner.apply()
    assert await provisioner.teardown() == [Key.of(made)]


async def test_an_object_that_it_did_not_make_is_left_alone(source, variant, kube_client):
    provisioner = variant()
    [clone] = await provisioner.clone()
    theirs = deployment(clone.metadata.name, metadata={"labels": clone.metadata.labels})
    theirs = await kube_client.create(theirs)
    with pytest.raises(VariantError, match="was not made by this variant"):
        await provisioner.apply()
    assert (
        await provisioner.cancel() == await provisioner.stop() == await provisioner.teardown() == []
    )
    assert (await kube_client.get(DEPLOYMENT, clone.metadata.name))["spec"] == theirs["spec"]


async def test_an_object_that_appears_after_the_checks_is_left_alone(
    source, kube_client, proxy, proxied
):
    provisioner = Provisioner.from_yaml(file(), proxied)
    [clone] = await provisioner.clone()
    with proxy.delay_requests(float("inf"), verb="create", where=is_real):
        applying = asyncio.create_task(provisioner.apply())
        await eventually(lambda: real_writes(proxy))
        theirs = await kube_client.create(deployment(clone.metadata.name))
    with pytest.raises(VariantError, match="was not made by this variant"):
        await applying
    assert await provisioner.cancel() == []
    assert (await kube_client.get(DEPLOYMENT, clone.metadata.name))["spec"] == theirs["spec"]


async def test_two_processes_may_apply_at_once(source, variant):
    [one], [other] = await asyncio.gather(variant().apply(), variant().apply())
    assert one.metadata.uid == other.metadata.uid


async def test_nothing_is_written_unless_every_target_passes_its_dry_run(kube_client, variant):
    small = deployment("second")
    small["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"] = "100m"
    for each in (deployment("first"), small):
        await kube_client.create(each)
    with pytest.raises(Invalid, match="less than or equal to cpu limit"):
        await variant({"resources": {"requests": {"cpu": 1}}}, target=BY_TEAM).apply()
    assert await names(kube_client) == ["first", "second"]


async def test_a_second_file_cannot_reuse_a_variants_name(source, variant, kube_client):
    await kube_client.create(deployment("cart"))
    await variant().apply()
    with pytest.raises(VariantError, match=r"already runs as .* for the target checkout"):
        await variant(target={"name": "cart"}).apply()


async def test_labels_from_annotate_outlast_an_update(source, variant):
    [made] = await variant().apply()
    labelled = await variant().annotate(made.metadata.name, {"example.com/run": "7"})
    assert labelled.spec == made.spec
    [updated] = await variant(replicas=0).apply()
    assert updated.metadata.labels["example.com/run"] == "7"


async def test_annotate_refuses_what_would_change_who_selects_it(source, variant, kube_client):
    await kube_client.create(service("canary", track="canary"))
    provisioner = variant()
    [made] = await provisioner.apply()
    for labels, cause in [
        ({"app": "checkout"}, "Deployment checkout"),
        ({"fine": "1", "track": "canary"}, "cannot set track: .* Service canary"),
        ({"controllerkit.dev/variant": "other"}, "which tool owns"),
        ({"app.kubernetes.io/instance": "shop"}, "which tool owns"),
    ]:
        with pytest.raises(VariantError, match=cause):
            await provisioner.annotate("checkout", labels)
    with pytest.raises(ValueError, match="not a label value"):
        await provisioner.annotate("checkout", {"a": "b c"})
    with pytest.raises(TypeError, match="must map text to text"):
        await provisioner.annotate("checkout", "a=b")
    with pytest.raises(VariantError, match="not one of this variant's"):
        await provisioner.annotate("cart", {"a": "b"})
    stored = await kube_client.get(Deployment, made.metadata.name)
    assert stored.metadata.labels == made.metadata.labels


async def test_cancel_removes_even_a_create_that_is_still_on_its_way(
    source, kube_client, proxy, proxied
):
    for name in ("cart", "search"):
        await kube_client.create(deployment(name))
    provisioner = Provisioner.from_yaml(file(target=BY_TEAM), proxied)
    second = {"verb": "create", "where": lambda r: is_real(r) and r.name.startswith("checkout")}
    with proxy.delay_requests(float("inf"), **second):
        applying = asyncio.create_task(provisioner.apply())
        await eventually(lambda: proxy.sent(**second))
        cancelling = asyncio.create_task(provisioner.cancel())
        assert len(await names(kube_client)) == 4
        assert not cancelling.done()
    assert len(await cancelling) == 2
    with pytest.raises(VariantError, match="cancelled"):
        await applying
    assert await names(kube_client) == ["cart", "checkout", "search"]
    assert await names(kube_client, "v1/Pod") == []


async def test_cancel_holds_though_the_create_in_flight_loses_a_race(
    source, variant, proxy, proxied
):
    provisioner = Provisioner.from_yaml(file(), proxied)
    with proxy.delay_requests(float("inf"), verb="create", where=is_real):
        applying = asyncio.create_task(provisioner.apply())
        await eventually(lambda: real_writes(proxy))
        cancelling = asyncio.create_task(provisioner.cancel())
        await variant().apply()
    assert await cancelling == []
    with pytest.raises(VariantError, match="cancelled"):
        await applying
    assert len(real_writes(proxy)) == 1


async def test_cancel_aborts_a_wait_and_puts_back_what_was_updated(source, variant, kube_client):
    [before] = await variant({"image": "x:2"}).apply()
    provisioner = variant({"image": "x:3"})
    await provisioner.apply()
    progress = []
    waiting = asyncio.create_task(provisioner.await_readiness(on_progress=progress.append))
    await eventually(lambda: progress)
    assert await provisioner.cancel() == [Key.of(before)]
    with pytest.raises(VariantError, match="cancelled"):
        await waiting
    after = await kube_client.get(Deployment, before.metadata.name)
    assert (after.metadata.uid, after.spec) == (before.metadata.uid, before.spec)


async def test_cancel_spares_what_another_process_has_applied_since(source, variant, kube_client):
    provisioner = variant()
    [made] = await provisioner.apply()
    await variant(replicas=0).apply()
    assert await provisioner.cancel() == []
    assert made.metadata.name in await names(kube_client)


async def test_cancel_finds_what_was_created_though_the_reply_was_lost(
    source, kube_client, proxy, proxied
):
    provisioner = Provisioner.from_yaml(file(), proxied)
    with (
        proxy.lose_reply(where=is_real, times=1),
        proxy.answer(403, verb="patch"),
        pytest.raises(Error),
    ):
        await provisioner.apply()
    assert len(await provisioner.cancel()) == 1
    assert await names(kube_client) == ["checkout"]


@pytest.mark.parametrize("fault", ["refused", "cancelled"])
async def test_no_step_writes_to_the_source_wherever_it_is_cut_short(
    source, kube_client, proxy, proxied, fault
):
    async def life():
        provisioner = Provisioner.from_yaml(file(replicas=0), proxied)
        try:
            await provisioner.apply()
            await provisioner.stop()
        finally:
            await provisioner.cancel()

    def strike(request):
        if request.resource and len(proxy.sent(where=lambda r: r.resource)) == step:
            return fault == "refused" or not task.cancel()
        return False

    with proxy.no_writes(name="checkout"), proxy.answer(403, where=strike):
        for step in range(1, 100):
            proxy.requests.clear()
            task = asyncio.create_task(life())
            [outcome] = await asyncio.gather(task, return_exceptions=True)
            assert outcome is None or isinstance(outcome, Forbidden | asyncio.CancelledError)
            if len(proxy.sent(where=lambda r: r.resource)) < step:
                break
            assert await names(kube_client) == ["checkout"] or outcome is None
            await Provisioner.from_yaml(file(), kube_client).teardown()
    assert 10 < step < 99


async def test_teardown_deletes_all_that_the_variant_made_and_nothing_else(variant, kube_client):
    await kube_client.create(deployment())
    [made] = await variant(replicas=2).apply()
    [sibling] = await variant(variant="less", replicas=0).apply()
    marks = {"labels": made.metadata.labels, "annotations": made.metadata.annotations}
    await kube_client.create(deployment("copy", metadata=marks))
    await eventually(lambda: names(kube_client, "v1/Pod"))
    await eventually(lambda: names(kube_client, REPLICA_SET, "app=copy"))
    await kube_client.delete(DEPLOYMENT, "checkout")

    assert await variant().teardown() == [Key.of(made)]
    assert await names(kube_client) == [sibling.metadata.name, "copy"]
    assert await names(kube_client, REPLICA_SET, "controllerkit.dev/variant=more") == []
    assert await names(kube_client, "v1/Pod") == []
    assert await variant().teardown() == []


async def test_teardown_deletes_replica_sets_that_were_orphaned(source, variant, kube_client):
    [made] = await variant().apply()
    await eventually(lambda: names(kube_client, "v1/Pod"))
    await kube_client.delete(DEPLOYMENT, made.metadata.name, propagation="Orphan")

    async def orphaned():
        return await names(kube_client) == ["checkout"]

    await eventually(orphaned)
    await variant().teardown()
    assert await names(kube_client, "v1/Pod") == []


async def test_teardown_waits_for_a_pod_that_is_held(source, variant, kube_client):
    await variant().apply()
    [pod] = await eventually(lambda: names(kube_client, "v1/Pod"))
    await kube_client.patch("v1/Pod", pod, {"metadata": {"finalizers": ["example.com/hold"]}})
    removing = asyncio.create_task(variant().teardown())
    await until(kube_client, "v1/Pod", pod, lambda p: "deletionTimestamp" in p["metadata"], 30)
    with pytest.raises(WaitTimeout, match="look for finalizers"):
        await variant().teardown(timeout=0.3)
    with pytest.raises(VariantError, match="is being deleted"):
        await variant().apply()
    await kube_client.patch("v1/Pod", pod, {"metadata": {"finalizers": None}})
    assert len(await removing) == 1
    assert await names(kube_client) == ["checkout"]


async def test_applying_again_does_not_end_the_attempt(source, variant, kube_client):
    provisioner = variant(replicas=0)
    [made] = await provisioner.apply()
    await provisioner.apply()
    assert await provisioner.cancel() == [Key.of(made)]
    assert await names(kube_client) == ["checkout"]


async def test_cancel_does_not_start_what_was_stopped_after_a_failed_apply(
    source, variant, kube_client, proxy, proxied
):
    await kube_client.create(deployment("search"))
    await variant(target=BY_TEAM).apply()
    provisioner = Provisioner.from_yaml(file({"image": "x:2"}, target=BY_TEAM), proxied)
    with (
        proxy.answer(403, verb="patch", where=lambda r: is_real(r) and "search" in r.name),
        pytest.raises(Forbidden),
    ):
        await provisioner.apply()
    await provisioner.stop()
    assert await provisioner.cancel() == []


async def test_cancel_spares_what_is_applied_while_it_is_putting_back(
    source, variant, kube_client, proxy, proxied
):
    [made] = await variant({"image": "x:2"}, replicas=0).apply()
    provisioner = Provisioner.from_yaml(file({"image": "x:3"}, replicas=0), proxied)
    await provisioner.apply()
    with proxy.delay_requests(float("inf"), verb="patch"):
        cancelling = asyncio.create_task(provisioner.cancel())
        await eventually(lambda: len(real_writes(proxy)) == 2)
        await variant({"image": "x:4"}, replicas=0).apply()
    assert await cancelling == []
    assert image_of(await kube_client.get(DEPLOYMENT, made.metadata.name)) == "x:4"


async def test_cancel_spares_what_is_applied_while_it_is_deleting(
    source, variant, kube_client, proxy, proxied
):
    provisioner = Provisioner.from_yaml(file(replicas=0), proxied)
    [made] = await provisioner.apply()
    with proxy.delay_requests(float("inf"), verb="delete"):
        cancelling = asyncio.create_task(provisioner.cancel())
        await eventually(lambda: proxy.sent(verb="delete"))
        await variant({"image": "x:4"}, replicas=0).apply()
    assert await cancelling == []
    assert image_of(await kube_client.get(DEPLOYMENT, made.metadata.name)) == "x:4"


async def test_on_progress_may_cancel(source, variant, kube_client):
    provisioner = variant()
    await provisioner.apply()
    with pytest.raises(VariantError, match="cancelled"):
        await provisioner.await_readiness(30, on_progress=lambda _: provisioner.cancel())
    assert await names(kube_client) == ["checkout"]
