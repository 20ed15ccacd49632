"""When an object is made again, and what it carries over."""

from contextlib import suppress

import pytest

import controllerkit as ck
from controllerkit.admission import Mutator
from controllerkit.testing import settle
from tests.support import eventually
from tests.support.operators import config_map, quiet
from tests.support.quotas import limit_count

SECRET, MAP, JOB = "v1/Secret", "v1/ConfigMap", "batch/v1/Job"


def secret(version):
    metadata = {"name": "owner", "labels": {"version": version}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}


@pytest.mark.parametrize("same_owner", [True, False])
async def test_initial_values_pass_only_to_a_child_of_the_same_owner(
    kube_client, running, timings, same_owner
):
    timings(recreate_patience=0.05)

    async def reconcile(key, ctx):
        if owner := await ctx.get(SECRET, key):
            version = owner["metadata"]["labels"]["version"]
            child = config_map("x", {"version": version, "token": version}) | {"immutable": True}
            await ctx.apply(child, owner, initial=["data.token"], recreate="Background")

    await kube_client.create(secret("1"))
    async with running(ck.Controller(SECRET, reconcile, owns=[MAP])) as manager:
        await settle(manager)
        await kube_client.patch(MAP, "x", {"metadata": {"finalizers": ["example.com/x"]}})
        await kube_client.patch(SECRET, "owner", secret("2"))
        await ck.until(kube_client, MAP, "x", lambda x: "deletionTimestamp" in x["metadata"], 30)
        if not same_owner:
            await kube_client.delete(SECRET, "owner")
            await kube_client.create(secret("2"))
        await kube_client.patch(MAP, "x", {"metadata": {"finalizers": None}})
        child = await ck.until(kube_client, MAP, "x", lambda x: x is not None, 30)
    assert child["data"] == {"version": "2", "token": "1" if same_owner else "2"}


def apply_token(ctx, owner, version, token):
    child = config_map("x", {"version": version, "token": token}) | {"immutable": True}
    return ctx.apply(child, owner, initial=["data.token"], recreate="Background")


@pytest.mark.parametrize("verb", ["delete", "patch"])
async def test_initial_values_outlast_a_lost_reply_but_not_a_later_delete(
    kube_client, in_run, owner, proxy, verb
):
    def apply(version, token):
        return in_run(lambda ctx: apply_token(ctx, owner, version, token))

    await apply("1", "first")
    with (
        proxy.lose_reply(verb=verb, where=lambda _: bool(proxy.sent(verb="delete"))),
        pytest.raises(ck.Unreachable),
    ):
        await apply("2", "second")
    assert (await apply("2", "third"))["data"] == {"version": "2", "token": "first"}
    await in_run(lambda ctx: ctx.client.delete(MAP, "x"))
    assert (await apply("2", "fourth"))["data"]["token"] == "fourth"


@pytest.mark.parametrize("status", [403, 500])
async def test_recreation_that_never_began_leaves_no_initial_values(in_run, owner, proxy, status):
    def apply(version, token):
        return in_run(lambda ctx: apply_token(ctx, owner, version, token))

    await apply("1", "first")
    with proxy.answer(status, verb="delete"), pytest.raises(ck.ApiError):
        await apply("2", "second")
    await apply("1", "third")
    await in_run(lambda ctx: ctx.client.delete(MAP, "x"))
    assert (await apply("1", "fourth"))["data"]["token"] == "fourth"


@pytest.mark.parametrize("consent", ["live", "sent"])
async def test_secret_with_an_initial_value_is_recreated_only_with_consent(
    kube_client, in_run, owner, consent
):
    def apply(version, **metadata):
        data = {"version": version, "password": version}
        child = secret("1") | {"immutable": True, "stringData": data}
        child["metadata"] |= metadata
        terms = {"initial": ["stringData.password"], "recreate": "Background"}
        return in_run(lambda ctx: ctx.apply(child, owner, **terms))

    first, enabled = await apply("1"), {"annotations": {"controllerkit.dev/prune": "enabled"}}
    with pytest.raises(ck.PermanentError, match="a crash between the delete and the create"):
        await apply("2")
    assert (await kube_client.get(SECRET, "owner"))["data"] == first["data"]
    if consent == "live":
        await in_run(lambda ctx: ctx.client.patch(SECRET, "owner", {"metadata": enabled}))
    second = await apply("2", **enabled if consent == "sent" else {})
    assert second["metadata"]["uid"] != first["metadata"]["uid"]
    assert second["data"]["password"] == first["data"]["password"]


def job(image="migrate:1", labels=None, **spec):
    pod = {"restartPolicy": "Never", "containers": [{"name": "a", "image": image}]}
    spec = {"suspend": True, "template": {"spec": pod}, **spec}
    metadata = {"name": "migrate", "labels": labels or {}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


async def mirror_images(old, new, request):
    for container in new["spec"]["template"]["spec"]["containers"] if old is None else ():
        container["image"] = f"mirror.example.com/{container['image']}"


@pytest.mark.parametrize("made_with_recreate", [True, False])
async def test_a_job_that_a_webhook_rewrote_is_made_again_only_for_a_change_that_needs_it(
    kube_client, operator, owner, serving, proxy, made_with_recreate
):
    async def apply(wanted, recreate="Background"):
        async with operator(owns=[JOB]) as in_run:
            await in_run(lambda ctx: ctx.apply(wanted, owner, recreate=recreate))
            await quiet(in_run.manager)
            with proxy.no_writes(resource="jobs"):
                return await in_run(lambda ctx: ctx.apply(wanted, owner, recreate=recreate))

    async with serving(Mutator(JOB, mirror_images)):
        first = await apply(job(), "Background" if made_with_recreate else None)
        again = [await apply(job())]
        await kube_client.patch(JOB, "migrate", {"metadata": {"labels": {"by": "someone"}}})
        again += [await apply(job()), await apply(job(labels={"a": "b"}, parallelism=2))]
        await kube_client.patch(JOB, "migrate", {"spec": {"parallelism": 5}})
        again.append(await apply(job(labels={"a": "b"}, parallelism=2)))
        second = await apply(job("migrate:2"))
    assert {each["metadata"]["uid"] for each in again} == {first["metadata"]["uid"]}
    assert (again[-1]["spec"]["parallelism"], again[-1]["metadata"]["labels"]["a"]) == (2, "b")
    assert second["metadata"]["uid"] != first["metadata"]["uid"]
    assert second["spec"]["template"]["spec"]["containers"][0]["image"].endswith("/migrate:2")


async def test_a_job_without_digests_is_made_again_for_a_new_image(operator, owner, serving):
    async with serving(Mutator(JOB, mirror_images)), operator(owns=[JOB]) as in_run:
        first = await in_run(lambda ctx: ctx.apply(job(), owner))
        second = await in_run(lambda c: c.apply(job("migrate:2"), owner, recreate="Background"))
    assert second["metadata"]["uid"] != first["metadata"]["uid"]


def frozen(value, name="x"):
    return config_map(name, {"a": value}) | {"immutable": True}


@pytest.mark.parametrize("limits", [["1"], ["2", "1"]])
async def test_an_object_stays_if_any_quota_would_refuse_the_new_one(
    kube_client, in_run, owner, limits
):
    old = await in_run(lambda ctx: ctx.apply(frozen("1"), owner, recreate="Background"))
    await kube_client.create(config_map("other"))
    for number, limit in enumerate(limits):
        await limit_count(kube_client, f"q{number}", "configmaps", limit=limit, used=2)

    async def is_enforced():
        with suppress(ck.Forbidden):
            return not await kube_client.create(config_map("more"), dry_run=True)
        return True

    await eventually(is_enforced)
    with pytest.raises(ck.Forbidden, match="exceeded quota"):
        await in_run(lambda ctx: ctx.apply(frozen("2"), owner, recreate="Background"))
    assert (await kube_client.get(MAP, "x"))["metadata"]["uid"] == old["metadata"]["uid"]


async def test_an_object_that_someone_protected_or_froze_is_not_recreated(
    kube_client, in_run, owner
):
    def apply(obj):
        return in_run(lambda ctx: ctx.apply(obj, owner, recreate="Background"))

    await apply(frozen("1"))
    await apply(config_map("y", {"a": "1"}))
    protect = {"metadata": {"annotations": {"controllerkit.dev/prune": "disabled"}}}
    await kube_client.patch(MAP, "x", protect)
    await kube_client.patch(MAP, "y", {"data": {"a": "theirs"}, "immutable": True})
    await quiet(in_run.manager)
    with pytest.raises(ck.PermanentError, match="not recreated: it is annotated"):
        await apply(frozen("2"))
    with pytest.raises(ck.Invalid, match="our body has not changed"):
        await apply(config_map("y", {"a": "1"}))
    assert [(await kube_client.get(MAP, name))["data"]["a"] for name in "xy"] == ["1", "theirs"]
