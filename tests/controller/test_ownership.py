"""Only what is provably ours, and can be made again, is deleted or overwritten."""

import hashlib
import math

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import settle
from tests.apply.support import edit, owners, service, stored, workload
from tests.support import eventually
from tests.support.operators import Gadget, config_map, gadget, new_kinds, quiet, thing

pytestmark = pytest.mark.usefixtures("gadgets")

MAP, CLAIM, PRUNE = "v1/ConfigMap", "v1/PersistentVolumeClaim", "controllerkit.dev/prune"


def secret(name="x", **texts):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": texts}


def claim(name, **metadata):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    metadata = {"name": name, **metadata}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def reference_to(owner):
    reference = {"apiVersion": Gadget.api_version, "kind": "Gadget", "name": owner.metadata.name}
    return reference | {"uid": owner.metadata.uid, "controller": True}


async def alive(client, kind):
    found = await client.list(kind, ck.ListOptions(client.namespace))
    return {o["metadata"]["name"] for o in found if "deletionTimestamp" not in o["metadata"]}


async def test_prune_leaves_what_cannot_be_made_again_and_says_so_once(
    kube_client, operator, owner, proxy
):
    async def first(ctx):
        await ctx.apply(config_map("applied"), owner)
        await ctx.apply(config_map("protected", annotations={PRUNE: "disabled"}), owner)
        await ctx.apply(config_map("protected-later"), owner)
        await ctx.create_if_missing(config_map("once"), owner)
        await ctx.create_if_missing(config_map("once-then-labelled", {"token": "1"}), owner)
        await ctx.apply(config_map("once-then-labelled", labels={"a": "b"}), owner)
        await ctx.create_if_missing(config_map("offered", annotations={PRUNE: "enabled"}), owner)
        await ctx.client.create(config_map("by-client", ownerReferences=[reference_to(owner)]))
        await ctx.apply(claim("data"), owner)
        await ctx.apply(claim("scratch", annotations={PRUNE: "enabled"}), owner)

    async with operator(owns=[MAP, CLAIM]) as in_run:
        await in_run(first)
        proxy.delay_events(math.inf)
        mistyped = {"metadata": {"annotations": {PRUNE: "false"}}}
        await kube_client.patch(MAP, "protected-later", mistyped)
        await in_run(lambda ctx: ctx.prune(owner))
        await eventually(lambda: proxy.sent(verb="create", resource="events"))
        with proxy.no_writes():
            await in_run(lambda ctx: ctx.prune(owner))
    kept = {"protected", "protected-later", "once", "once-then-labelled", "by-client"}
    assert await alive(kube_client, MAP) == kept
    assert await alive(kube_client, CLAIM) == {"data"}
    events = await kube_client.list("v1/Event", ck.ListOptions(kube_client.namespace))
    (note,) = [each["message"] for each in events if each["reason"] == "NotPruned"]
    assert '"once" (it was created once' in note and "and 1 more" in note and PRUNE in note


async def test_a_misspelt_annotation_on_the_live_child_protects_it(kube_client, in_run, owner):
    for name in ("misspelt", "plain"):
        await in_run(lambda ctx, name=name: ctx.apply(config_map(name), owner))
    misspelt = {"metadata": {"annotations": {"controllerkit.dev/prnue": "disabled"}}}
    await kube_client.patch(MAP, "misspelt", misspelt)
    await in_run(lambda ctx: ctx.prune(owner))
    assert await alive(kube_client, MAP) == {"misspelt"}


async def test_a_transform_cannot_hide_the_annotation_that_protects(kube_client, operator, owner):
    def bare(obj):
        obj.metadata.annotations = None
        return obj

    async with operator(caches=[ck.CacheOptions(ConfigMap, transform=bare)]) as in_run:
        await in_run(lambda c: c.apply(config_map("x", annotations={PRUNE: "disabled"}), owner))
        await in_run(lambda ctx: ctx.prune(owner))
    assert await alive(kube_client, MAP) == {"x"}


@pytest.mark.parametrize("call", ["apply", "create_if_missing"])
@pytest.mark.parametrize(
    ("annotations", "message"),
    [({PRUNE: "false"}, '"enabled" or "disabled"'), ({f"{PRUNE}d": "disabled"}, "did you mean")],
)
async def test_a_mistyped_annotation_is_refused(in_run, owner, proxy, call, annotations, message):
    with proxy.no_writes(), pytest.raises(ck.PermanentError, match=message):
        await in_run(lambda c: getattr(c, call)(config_map("x", annotations=annotations), owner))


async def test_prune_needs_a_name_and_the_old_default_is_one(kube_client, operator, owner):
    async with operator(name=None) as in_run:
        await in_run(lambda ctx: ctx.apply(config_map("x"), owner))
        with pytest.raises(ck.PermanentError, match='name="controllerkit"'):
            await in_run(lambda ctx: ctx.prune(owner))
    assert await alive(kube_client, MAP) == {"x"}
    async with operator(name="controllerkit") as in_run:
        await in_run(lambda ctx: ctx.prune(owner))
    assert await alive(kube_client, MAP) == set()


async def test_a_first_name_takes_over_the_children_that_it_applies(kube_client, operator, owner):
    async def children(ctx):
        await ctx.apply(config_map("kept", {"a": "1", "b": "2"}), owner)
        await ctx.apply(config_map("dropped"), owner)
        await ctx.create_if_missing(config_map("once", {"token": "1"}), owner)
        await ctx.apply(config_map("once", labels={"a": "b"}), owner)

    async def fewer(ctx):
        await ctx.apply(config_map("kept", {"a": "1"}), owner)
        await ctx.prune(owner)

    async with operator(name=None) as in_run:
        await in_run(children)
        await in_run(lambda ctx: ctx.apply(config_map("of-another-operator"), owner))
    async with operator() as in_run:
        await in_run(children)
        await in_run(fewer)
    assert await alive(kube_client, MAP) == {"kept", "once", "of-another-operator"}
    assert (await kube_client.get(MAP, "kept"))["data"] == {"a": "1"}
    assert (await kube_client.get(MAP, "once"))["data"] == {"token": "1"}


@pytest.mark.parametrize("cache_is_stale", [False, True])
@pytest.mark.parametrize("made_by", ["create", "apply", "apply of stringData"])
async def test_a_strangers_values_are_not_overwritten(
    kube_client, in_run, proxy, made_by, cache_is_stale
):
    if cache_is_stale:
        proxy.delay_events(math.inf)
    theirs = secret(password="theirs")
    if made_by == "apply of stringData":
        resource, key = await kube_client.resolve(Secret), ck.Key(kube_client.namespace, "x")
        await kube_client.raw.write(ck.client.Write("apply", resource, key, theirs))
    else:
        await getattr(kube_client, made_by)(theirs)
    if not cache_is_stale:
        await quiet(in_run.manager)
    with pytest.raises(ck.AlreadyExists, match=r"data\.password of .*adopt=True"):
        await in_run(lambda ctx: ctx.apply(secret(password="ours", more="1")))
    assert (await kube_client.get(Secret, "x")).data == {"password": b"theirs"}
    await in_run(lambda ctx: ctx.apply(secret(password="ours"), adopt=True))
    assert (await kube_client.get(Secret, "x")).data == {"password": b"ours"}


async def test_a_label_is_no_leave_to_overwrite_a_strangers_values_later(kube_client, in_run):
    await kube_client.create(config_map("x", {"a": "theirs"}))
    await in_run(lambda ctx: ctx.apply(config_map("x", labels={"a": "b"})))
    with pytest.raises(ck.AlreadyExists, match="adopt=True"):
        await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "ours"}, labels={"a": "b"})))
    assert (await kube_client.get(MAP, "x"))["data"] == {"a": "theirs"}


@pytest.mark.parametrize("policy", ["Retain", "Delete"])
async def test_prune_leaves_a_stateful_set_that_would_take_its_claims(
    kube_client, operator, owner, policy
):
    kind, retention = "apps/v1/StatefulSet", {"whenDeleted": policy}
    child = workload("StatefulSet", replicas=0, persistentVolumeClaimRetentionPolicy=retention)
    async with operator(owns=[kind]) as in_run:
        await in_run(lambda ctx: ctx.apply(child, owner))
        await in_run(lambda ctx: ctx.prune(owner))
    assert await alive(kube_client, kind) == ({"web"} if policy == "Delete" else set())


async def test_a_scripts_set_refuses_manifests_that_were_rendered_for_another_namespace(
    kube_client,
):
    await ck.apply_set(kube_client, "shop", [config_map("x", namespace=kube_client.namespace)])
    with pytest.raises(ck.PermanentError, match="delete_set"):
        await ck.apply_set(kube_client, "shop", [config_map("x", namespace="default")])
    assert await alive(kube_client, MAP) >= {"x"}


async def test_fields_are_added_to_a_strangers_object_and_nothing_else(kube_client, in_run):
    await kube_client.create(config_map("x", {"a": "theirs"}), field_manager="someone")
    with pytest.raises(ck.AlreadyExists, match=r'data\.a of "someone"'):
        await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "ours"}), take_over=["nobody"]))
    for value in "12":
        result = await in_run(lambda ctx, value=value: ctx.apply(config_map("x", {"b": value})))
    digest = hashlib.sha256(b"op/gadget").hexdigest()[:16]
    assert result["data"] == {"a": "theirs", "b": "2"}
    assert list(result["metadata"]["annotations"]) == ["controllerkit.dev/added-" + digest]
    result = await in_run(lambda ctx: ctx.apply(config_map("x")))
    assert (result["data"], result["metadata"].get("annotations")) == ({"a": "theirs"}, None)


def env(**values):
    variables = [{"name": name, "value": value} for name, value in values.items()]
    pod = {"containers": [{"name": "web", "env": variables}]}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}}
    return deployment | {"spec": {"template": {"spec": pod}}}


ADDITIONS = {
    "config map": lambda **values: config_map("x", values),
    "secret": secret,
    "variables": env,
}


@pytest.mark.parametrize("form", ADDITIONS.values(), ids=ADDITIONS)
async def test_what_was_added_is_kept_up_and_is_no_leave_to_overwrite_the_rest(
    kube_client, operator, proxy, form
):
    async def after_a_restart(**values):
        async with operator() as in_run:
            return await in_run(lambda ctx: ctx.apply(form(**values)))

    async def write_as(writer, **values):
        await kube_client.apply(form(**values), force=True, field_manager=writer)

    if form is env:
        await kube_client.create(workload("Deployment", replicas=0))
    await write_as("someone", password="theirs", shared="same")
    await after_a_restart(ours="first", shared="same")
    await write_as("a-person", ours="edited")
    for name in ("password", "shared"):
        with pytest.raises(ck.AlreadyExists, match=rf"overwrite [^,]*{name}[^,]*;"):
            await after_a_restart(ours="first", **{name: "mine"})

    await after_a_restart(ours="second", more="new")
    proxy.requests.clear()
    await after_a_restart(ours="second", more="new")
    assert not proxy.sent(verb="patch")
    await write_as("a-person", more="edited")
    await after_a_restart(ours="second", more="new")
    # Without `force`, this apply shows that each value is as given.
    expected = form(password="theirs", shared="same", ours="second", more="new")
    await kube_client.apply(expected, field_manager="witness")


@pytest.mark.parametrize("form", ADDITIONS.values(), ids=ADDITIONS)
async def test_a_strangers_value_that_we_only_repeated_stays_theirs(kube_client, in_run, form):
    if form is env:
        await kube_client.create(workload("Deployment", replicas=0))
    await kube_client.apply(form(password="first"), field_manager="someone")
    for value in "12":
        await in_run(lambda ctx, value=value: ctx.apply(form(password="first", ours=value)))
    await kube_client.apply(form(password="rotated"), force=True, field_manager="someone")
    await quiet(in_run.manager)
    with pytest.raises(ck.AlreadyExists, match=r"overwrite [^,]*password[^,]*;"):
        await in_run(lambda ctx: ctx.apply(form(password="first", ours="2")))


async def test_what_we_wrote_before_the_first_list_is_kept_up(kube_client, in_run):
    body = config_map("x", {"a": "ours", "b": "new"}, labels={"team": "ours"})
    await in_run(lambda ctx: ctx.client.create(config_map("x", {"a": "ours"})))
    await in_run(lambda ctx: ctx.apply(config_map("x", labels={"team": "ours"})))
    await in_run(lambda ctx: ctx.apply(body))
    await edit(kube_client, body, config_map("x", {"a": "edited"}, labels={"team": "edited"}))
    await quiet(in_run.manager)
    result = await in_run(lambda ctx: ctx.apply(body))
    assert (result["data"], result["metadata"]["labels"]) == (body["data"], {"team": "ours"})


async def test_a_label_is_no_leave_to_overwrite_a_strangers_other_labels(kube_client, in_run):
    await kube_client.create(config_map("x", labels={"app": "theirs"}))
    await in_run(lambda ctx: ctx.apply(config_map("x", labels={"team": "a"})))
    with pytest.raises(ck.AlreadyExists, match=r"labels\.app"):
        await in_run(lambda ctx: ctx.apply(config_map("x", labels={"team": "a", "app": "ours"})))
    result = await in_run(lambda ctx: ctx.apply(config_map("x", labels={"team": "b"})))
    assert result["metadata"]["labels"] == {"app": "theirs", "team": "b"}
    assert "annotations" not in result["metadata"]


async def test_a_label_on_a_strangers_object_does_not_make_it_ours(kube_client, in_run):
    await kube_client.create(service(), field_manager="someone")
    await kube_client.create(config_map("x", {"a": "1"}) | {"immutable": True})
    before = await stored(kube_client, service())
    other_port = service([{"name": "http", "port": 81}])
    await in_run(lambda ctx: ctx.apply(config_map("x", labels={"a": "b"})))
    with pytest.raises(ck.AlreadyExists, match="we did not make it"):
        await in_run(lambda ctx: ctx.apply(other_port))
    with pytest.raises(ck.PermanentError, match="not recreated, as we never applied it"):
        await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "2"}), recreate="Background"))
    assert (await stored(kube_client, before))["spec"] == before["spec"]
    assert (await kube_client.get(MAP, "x"))["data"] == {"a": "1"}


@pytest.mark.parametrize("terms", [{"adopt": True}, {"take_over": ["someone"]}])
async def test_no_keyword_takes_another_controllers_child(kube_client, in_run, owner, terms):
    theirs = config_map("x", {"a": "theirs"}, ownerReferences=[reference_to(owner)])
    await kube_client.create(theirs, field_manager="someone")
    with pytest.raises(ck.AlreadyExists, match='belongs to Gadget "owner"'):
        await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "ours"}), **terms))
    assert (await kube_client.get(MAP, "x"))["data"] == {"a": "theirs"}


async def test_an_object_that_we_made_stays_ours_when_its_only_field_is_edited(
    kube_client, operator
):
    for _ in range(2):
        async with operator() as in_run:
            result = await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "ours"})))
        assert result["data"] == {"a": "ours"}
        await kube_client.patch(MAP, "x", {"data": {"a": "edited"}})
    assert result["metadata"]["annotations"] == {"controllerkit.dev/made-by": "op/gadget"}


async def test_what_this_controller_created_is_no_strangers(kube_client, in_run):
    await in_run(lambda ctx: ctx.create_if_missing(config_map("x", {"a": "1"})))
    await in_run(lambda ctx: ctx.create_if_missing(secret(a="1")))
    await kube_client.patch(MAP, "x", {"data": {"b": "theirs"}})
    result = await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "2"})))
    assert result["data"] == {"a": "2", "b": "theirs"}
    assert (await in_run(lambda ctx: ctx.apply(secret(a="2"))))["data"] == {"a": "Mg=="}


@pytest.mark.parametrize("seen", [False, True])
async def test_no_apply_creates_the_reconciled_object(kube_client, in_run, owner, proxy, seen):
    label = {"apiVersion": Gadget.api_version, "kind": "Gadget", "spec": {}}
    label["metadata"] = {"name": "owner", "labels": {"a": "b"}}

    async def label_too_late(ctx):
        if not seen:
            proxy.delay_events(math.inf)
        await kube_client.delete(Gadget, "owner")
        if seen:
            await eventually(lambda: is_gone(ctx))
        await ctx.apply(label)

    async def is_gone(ctx):
        return await ctx.get(Gadget, "owner") is None

    await quiet(in_run.manager)
    with pytest.raises(ck.NotReady, match="is gone"):
        await in_run(label_too_late, "owner")
    if seen:
        with pytest.raises(ck.PermanentError, match="create_if_missing"):
            await in_run(lambda ctx: ctx.apply(label), "owner")
    assert await kube_client.get(Gadget, "owner") is None


CACHES = {
    "whole": [],
    "metadata": [ck.CacheOptions(Secret, metadata_only=True)],
    "transform": [ck.CacheOptions(Secret, transform=lambda s: Secret(metadata=s.metadata))],
}


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("meanwhile", ["nothing", "rotated", "deleted", "replaced", "relabelled"])
async def test_an_object_that_was_read_changes_only_by_its_edits(
    kube_client, operator, cache, meanwhile
):
    async def label(ctx):
        read = await ctx.get(Secret, "x")
        if meanwhile in ("deleted", "replaced"):
            await kube_client.delete(Secret, "x")
        if meanwhile == "replaced":
            await kube_client.create(secret(theirs="new"))
        if meanwhile == "rotated":
            await kube_client.patch(Secret, "x", {"stringData": {"theirs": "new"}})
        if meanwhile == "relabelled":
            await kube_client.patch(Secret, "x", {"metadata": {"labels": {"a": "newer"}}})
        read.metadata.labels = {"a": "b"}
        await ctx.apply(read)

    await kube_client.create(secret(theirs="old"), field_manager="someone")
    async with operator(caches=CACHES[cache]) as in_run:
        await in_run(lambda ctx: ctx.apply(secret(ours="1")))
        error = {"deleted": ck.NotFound, "replaced": ck.NotFound, "relabelled": ck.Conflict}
        if meanwhile in error:
            with pytest.raises(error[meanwhile]):
                await in_run(label)
        else:
            await in_run(label)
    after = await kube_client.get(Secret, "x")
    assert (after and (after.metadata.labels, after.data)) == {
        "nothing": ({"a": "b"}, {"theirs": b"old", "ours": b"1"}),
        "rotated": ({"a": "b"}, {"theirs": b"new", "ours": b"1"}),
        "deleted": None,
        "replaced": (None, {"theirs": b"new"}),
        "relabelled": ({"a": "newer"}, {"theirs": b"old", "ours": b"1"}),
    }[meanwhile]


async def test_an_edit_owns_only_what_it_changed_and_is_sent_once(kube_client, in_run, proxy):
    theirs = workload(replicas=0, container={"env": [{"name": "A", "value": "1"}]})
    theirs["spec"]["template"]["spec"]["nodeSelector"] = {"zone": "a", "disk": "ssd"}
    await kube_client.create(theirs, field_manager="someone")

    async def pin(ctx):
        read = await ctx.require("apps/v1/Deployment", "web")
        pod = read["spec"]["template"]["spec"]
        pod["containers"][0]["image"], pod["nodeSelector"]["zone"] = "web:2", "b"
        await ctx.apply(read)

    await quiet(in_run.manager)
    await in_run(pin)
    after = await stored(kube_client, theirs)
    pod = after["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"zone": "b", "disk": "ssd"}
    assert (pod["containers"][0]["image"], len(pod["containers"][0]["env"])) == ("web:2", 1)
    container = {'k:{"name":"web"}': {".": {}, "f:image": {}, "f:name": {}}}
    ours = {"f:spec": {"f:containers": container, "f:nodeSelector": {}}}
    assert owners(after)["op/gadget", "Apply"] == {"f:spec": {"f:template": ours}}
    before = len(proxy.sent())
    await in_run(pin)
    assert len(proxy.sent()) == before


@pytest.mark.parametrize("live", [False, True])
async def test_an_object_that_was_read_can_be_applied_under_another_name(kube_client, in_run, live):
    async def copy(ctx):
        read = await ctx.get(ConfigMap, "x", live=live)
        read.metadata.name = "copy"
        return await ctx.apply(read)

    await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "1"})))
    await in_run(copy)
    await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "2"})))
    assert (await in_run(copy)).data == {"a": "2"}


async def test_a_change_of_api_version_is_sent_so_that_the_old_one_can_go(
    kube_client, operator, owner
):
    ((v1, crd),) = new_kinds(1).items()
    v2, (first,) = v1._replace(version="v2"), crd["spec"]["versions"]
    crd["spec"]["versions"] = [first | {"storage": False}, first | {"name": "v2"}]
    await ck.testing.install(kube_client, crd)
    async with operator(owns=[v1]) as in_run:
        for name in ("moved", "left", "dropped"):
            await in_run(lambda ctx, name=name: ctx.apply(thing(v1, name, spec={"a": 1}), owner))
    async with operator(owns=[v2]) as in_run:
        await in_run(lambda ctx: ctx.apply(thing(v2, "moved", spec={"a": 1}), owner))
    (record,) = (await kube_client.get(v2, "moved"))["metadata"]["managedFields"]
    assert record["apiVersion"] == v2.api_version

    async def is_dropped():
        try:
            await kube_client.apply(thing(v2, "left", more=1), dry_run=True)
        except ck.ApiError as error:
            return error.status == 500

    async def both(ctx):
        for name in ("moved", "left"):
            await ctx.apply(thing(v2, name, spec={"b": 2}), owner)
        await ctx.prune(owner)

    await edit(kube_client, crd, [{"op": "remove", "path": "/spec/versions/0"}])
    await eventually(is_dropped)
    async with operator(owns=[v2]) as in_run:
        await in_run(both)
    left = await kube_client.list(v2, ck.ListOptions(kube_client.namespace))
    assert {o["metadata"]["name"]: o["spec"] for o in left} == {"moved": {"b": 2}, "left": {"b": 2}}


@pytest.mark.parametrize("call", ["apply", "create_if_missing"])
async def test_the_child_of_a_deleted_namesake_is_replaced_only_if_prune_could_delete_it(
    own_control_plane, timings, call
):
    """This control plane has no garbage collector."""
    timings(collector_patience=0.2)

    async def reconcile(key, ctx):
        if (obj := await ctx.get(Gadget, key)) is not None:
            async with ctx.status(obj, condition="Ready"):
                await getattr(ctx, call)(config_map(name, {"of": obj.metadata.uid}), obj)

    def reason(obj):
        return [each.reason for each in obj.status.conditions] if obj.status else []

    name = f"namesake-{call.replace('_', '-')}"
    async with own_control_plane.client() as client:
        await ck.testing.install(client, Gadget)
        options = ck.ListOptions(fields={"metadata.name": name})
        controller = ck.Controller(Gadget, reconcile, options=options, owns=[MAP])
        async with ck.Manager(controller, client=client, name="op") as manager:
            old = await client.create(gadget(name))
            await settle(manager)
            await client.delete(Gadget, name)
            new = await client.create(gadget(name))
            wanted = ["Reconciled" if call == "apply" else "AlreadyExists"]
            now = await ck.until(client, Gadget, name, lambda obj: reason(obj) == wanted, 30)
        child = await client.get(MAP, name)
        await client.delete(Gadget, name)
        await client.delete(MAP, name)
    assert child["data"]["of"] == (new if call == "apply" else old).metadata.uid
    assert call == "apply" or f'/{name}" belongs to an earlier' in now.status.conditions[0].message
