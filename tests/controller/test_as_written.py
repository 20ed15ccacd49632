"""Applies as users write them: with copied metadata, cleared guards and hand-made references."""

import pytest
from kubernetes_asyncio import client as models

import controllerkit as ck
from controllerkit.admission import Mutator
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import install, settle
from tests.apply.support import workload
from tests.controller.test_ownership import CACHES, MAP, alive, reference_to, secret
from tests.controller.test_recreation import JOB, job, mirror_images
from tests.support.operators import Gadget, config_map, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")


@pytest.mark.parametrize("controller", [True, False])
async def test_a_reference_in_the_body_adopts_no_strangers_object(
    kube_client, in_run, owner, controller
):
    await kube_client.create(config_map("x", {"theirs": "1"}), field_manager="someone")
    reference = reference_to(owner) | {"controller": controller}
    ours = config_map("x", {"ours": "1"}, ownerReferences=[reference])
    with pytest.raises(ck.AlreadyExists, match=r'deleted with Gadget "owner".*adopt=True'):
        await in_run(lambda ctx: ctx.apply(ours))
    assert "ownerReferences" not in (await kube_client.get(MAP, "x"))["metadata"]
    adopted = await in_run(lambda ctx: ctx.apply(ours, adopt=True))
    assert adopted["metadata"]["ownerReferences"] == [reference]


@pytest.mark.parametrize("kind", [Secret, "v1/Secret", models.V1Secret])
@pytest.mark.parametrize("cache", ["metadata", "transform"])
async def test_a_partial_object_without_its_guards_is_still_only_edited(
    kube_client, operator, owner, cache, kind
):
    async def label(ctx):
        read = await ctx.get(kind, "x")
        if isinstance(read, dict):
            del read["metadata"]["uid"], read["metadata"]["resourceVersion"]
            read["metadata"]["labels"] = {"a": "b"}
        else:
            read.metadata.uid = read.metadata.resource_version = None
            read.metadata.labels = {"a": "b"}
        await ctx.apply(read, owner)

    async with operator(caches=CACHES[cache]) as in_run:
        await in_run(lambda ctx: ctx.apply(secret(password="1"), owner))
        await in_run(label)
    after = await kube_client.get(Secret, "x")
    assert (after.metadata.labels, after.data) == ({"a": "b"}, {"password": b"1"})


@pytest.mark.parametrize("cache", ["metadata", "transform"])
async def test_a_set_refuses_the_partial_form_of_its_member(kube_client, operator, cache):
    async def keep(ctx):
        await ctx.apply_set("app", [await ctx.get(Secret, "x")], orphan=True)

    async with operator(caches=CACHES[cache]) as in_run:
        await in_run(lambda ctx: ctx.apply_set("app", [secret(password="1")], orphan=True))
        with pytest.raises(ck.Error, match=r'Secret ".*/x".*live=True'):
            await in_run(keep)
    assert (await kube_client.get(Secret, "x")).data == {"password": b"1"}


async def test_a_set_adopts_an_object_that_was_read(kube_client, in_run):
    async def adopt(ctx):
        read = await ctx.get(Secret, "x", live=True)
        return await ctx.apply_set("app", [read], orphan=True, adopt=True)

    created = await kube_client.create(secret(password="1"))
    (member,) = (await in_run(adopt)).objects
    assert (member.metadata.uid, member.data) == (created["metadata"]["uid"], {"password": b"1"})
    assert "controllerkit.dev/set" in member.metadata.labels


@pytest.mark.parametrize("change", ["rotated", "deleted"])
async def test_a_set_undoes_no_change_to_an_object_that_was_read(kube_client, in_run, change):
    async def label(ctx, meanwhile=None):
        read = await ctx.get(Secret, "x", live=True)
        read.metadata.labels["round"] = str(meanwhile)
        if meanwhile == "rotated":
            await kube_client.patch(Secret, "x", {"stringData": {"password": "2"}})
        elif meanwhile == "deleted":
            await kube_client.delete(Secret, "x")
        await ctx.apply_set("app", [read], orphan=True)

    await in_run(lambda ctx: ctx.apply_set("app", [secret(password="1")], orphan=True))
    await in_run(label)
    with pytest.raises(ck.Conflict, match="after it was read"):
        await in_run(lambda ctx: label(ctx, change))
    after = await kube_client.get(Secret, "x")
    assert (after and after.data) == ({"password": b"2"} if change == "rotated" else None)


async def test_an_edit_leaves_the_fields_of_others_and_then_sends_nothing(
    kube_client, in_run, proxy
):
    async def replace_labels(ctx):
        read = await ctx.get(ConfigMap, "x")
        read.metadata.labels = {"ours": "1"}
        return await ctx.apply(read)

    await kube_client.create(config_map("x", labels={"theirs": "1"}), field_manager="someone")
    await quiet(in_run.manager)
    for _ in range(2):
        await in_run(replace_labels)
    before = len(proxy.sent())
    assert (await in_run(replace_labels)).metadata.labels == {"ours": "1", "theirs": "1"}
    assert len(proxy.sent()) == before


async def test_prune_leaves_an_object_that_was_adopted_as_it_was_read(kube_client, in_run, owner):
    async def adopt(ctx):
        await ctx.apply(await ctx.get(Secret, "x"), owner, adopt=True)

    await kube_client.create(secret(password="theirs"), field_manager="someone")
    await quiet(in_run.manager)
    await in_run(adopt)
    await in_run(lambda ctx: ctx.prune(owner))
    assert await alive(kube_client, "v1/Secret") == {"x"}


async def test_prune_leaves_what_was_written_once_beside_an_apply(kube_client, in_run, owner):
    async def children(ctx):
        await ctx.create_if_missing(secret("adopted", password="1"))
        await ctx.apply(secret("adopted"), owner, adopt=True)
        await ctx.apply(secret("filled"), owner)
        await ctx.client.patch(Secret, "filled", {"stringData": {"password": "1"}})
        await ctx.apply(secret("patched", a="1"), owner)
        await ctx.client.patch(Secret, "patched", {"stringData": {"a": "2"}})
        await ctx.apply(secret("patched", a="1"), owner)

    await in_run(children)
    await in_run(lambda ctx: ctx.prune(owner))
    assert await alive(kube_client, "v1/Secret") == {"adopted", "filled"}


async def test_a_child_with_its_owners_labels_is_pruned_if_the_owner_is_in_a_set(
    kube_client, in_run
):
    (owner,) = (await ck.apply_set(kube_client, "from-git", [gadget("owner")])).objects
    await in_run(lambda ctx: ctx.apply(config_map("x", labels=owner.metadata.labels), owner))
    await in_run(lambda ctx: ctx.prune(owner))
    assert await kube_client.get(MAP, "x") is None


async def test_a_finalizers_mark_reaches_no_template(kube_client, running):
    async def reconcile(key, ctx):
        if (obj := await ctx.get(Gadget, key)) is not None:
            for child in (job(), workload(replicas=0)):
                template = child["spec"]["template"]
                template.setdefault("metadata", {})["annotations"] = obj.metadata.annotations
                await ctx.apply(child, obj, recreate="Background")

    async def children(**terms):
        controller = ck.Controller(Gadget, reconcile, owns=[JOB, "apps/v1/Deployment"], **terms)
        async with running(controller) as manager:
            await settle(manager)
        found = [await kube_client.get(JOB, "migrate"), await kube_client.get("deploy", "web")]
        return [(each["metadata"]["uid"], each["spec"]["template"]) for each in found]

    async def cleanup(obj, ctx):
        pass

    await kube_client.create(gadget("owner"))
    assert await children() == await children(finalizer=ck.Finalizer("example.com/x", cleanup))


async def test_a_copy_of_metadata_alone_is_refused(kube_client, operator):
    async def copy(ctx, live=False):
        read = await ctx.get(Secret, "x", live=live)
        read.metadata.name = "copy"
        await ctx.apply(read)

    await kube_client.create(secret(password="1"))
    async with operator(caches=CACHES["metadata"]) as in_run:
        await in_run(lambda ctx: copy(ctx, live=True))
        with pytest.raises(ck.PermanentError, match="live=True"):
            await in_run(copy)
    assert (await kube_client.get(Secret, "copy")).data == {"password": b"1"}


async def test_one_key_takes_no_child_from_another(kube_client, in_run, owner):
    await kube_client.create(gadget("other"))
    await in_run(lambda ctx: ctx.apply(secret(password="1"), owner), "owner")
    with pytest.raises(ck.AlreadyExists, match=r'Gadget "owner".*adopt=True'):
        await in_run(lambda ctx: ctx.apply(secret(password="2")), "other")
    assert (await kube_client.get(Secret, "x")).data == {"password": b"1"}
    let_go = await in_run(lambda ctx: ctx.apply(secret(password="1")), "owner")
    assert "ownerReferences" not in let_go["metadata"]


async def test_recreate_loses_no_value_that_was_written_once(kube_client, in_run, owner):
    def apply(**texts):
        wanted = secret(**texts) | {"immutable": True}
        return in_run(lambda ctx: ctx.apply(wanted, owner, recreate="Background"))

    await in_run(lambda c: c.create_if_missing(secret(password="1") | {"immutable": True}, owner))
    with pytest.raises(ck.PermanentError, match=r"data.password of .*controllerkit\.dev/prune"):
        await apply(user="a")
    assert (await kube_client.get(Secret, "x")).data == {"password": b"1"}
    assert (await apply(user="a", password="1"))["data"].keys() == {"user", "password"}


async def test_recreate_loses_no_value_of_another_writer(kube_client, in_run, owner):
    def apply(kind, **texts):
        wanted = secret(**texts) | {"type": kind}
        return in_run(lambda ctx: ctx.apply(wanted, owner, recreate="Background"))

    await apply("first", dropped="1")
    await kube_client.patch(Secret, "x", {"stringData": {"theirs": "1"}}, field_manager="someone")
    with pytest.raises(ck.PermanentError, match=r'data\.theirs of "someone" would be lost'):
        await apply("second", ours="1")
    await kube_client.patch(Secret, "x", {"data": {"theirs": None}})
    assert (await apply("second", ours="1"))["data"].keys() == {"ours"}


@pytest.mark.parametrize("path", ["data.password", "stringData.password"])
async def test_an_initial_password_is_neither_replaced_nor_pruned(kube_client, in_run, owner, path):
    for value in "12":
        wanted = Secret(metadata=ck.ObjectMeta(name="x"), string_data={"password": value})
        await in_run(lambda ctx, wanted=wanted: ctx.apply(wanted, owner, initial=[path]))
    await in_run(lambda ctx: ctx.prune(owner))
    assert (await kube_client.get(Secret, "x")).data == {"password": b"1"}


async def test_a_copy_of_a_member_outlives_the_set(kube_client, in_run, owner):
    async def back_up(ctx):
        await ctx.apply_set("app", [secret(password="1")], orphan=True)
        read = await ctx.get(Secret, "x")
        read.metadata.name = "backup"
        await ctx.apply(read)

    await in_run(back_up, "owner")
    await in_run(lambda ctx: ctx.delete_set("app"), "owner")
    assert await alive(kube_client, "v1/Secret") == {"backup"}


async def test_a_partial_apply_does_not_empty_a_member_of_our_set(kube_client, in_run):
    label = Secret(metadata=ck.ObjectMeta(name="x", labels={"a": "b"}))
    await in_run(lambda ctx: ctx.apply_set("app", [secret(password="1")], orphan=True))
    with pytest.raises(ck.AlreadyExists, match=r"our set app-.*adopt=True"):
        await in_run(lambda ctx: ctx.apply(label))
    assert (await kube_client.get(Secret, "x")).data == {"password": b"1"}


async def test_a_first_name_takes_over_a_job_that_a_webhook_rewrote(operator, owner, serving):
    results = []
    async with serving(Mutator(JOB, mirror_images)):
        for name, labels in ((None, {"a": "1"}), ("op", {"a": "1"}), ("op", {"b": "2"})):
            async with operator(owns=[JOB], name=name) as in_run:
                wanted = job(labels=labels)
                made = await in_run(lambda c, it=wanted: c.apply(it, owner, recreate="Background"))
                results.append(made["metadata"])
    assert len({each["uid"] for each in results}) == 1
    assert results[-1]["labels"] == {"b": "2"}


class TagsSpec(ck.Struct):
    size: int = 1
    tags: dict[str, str] = {}


class Tags(ck.Resource, api_version="written.tests.example.com/v1", plural="tags"):
    spec: TagsSpec


async def test_an_apply_can_empty_a_map_of_a_custom_resource(kube_client, in_run, proxy):
    def apply(**spec):
        wanted = Tags(metadata=ck.ObjectMeta(name="x"), spec=TagsSpec(**spec))
        return in_run(lambda ctx: ctx.apply(wanted))

    await install(kube_client, Tags)
    await apply(tags={"a": "b"})
    assert (await apply(size=2)).spec == TagsSpec(size=2)
    with proxy.no_writes():
        await apply(size=2)
    assert (await apply(tags={"c": "d"})).spec.tags == {"c": "d"}
