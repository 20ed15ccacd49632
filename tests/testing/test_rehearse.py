"""`rehearse` by itself. `examples/test_rehearsals.py` compares it with a real API server."""

import asyncio
import threading
from datetime import UTC, datetime

import pytest

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.core.v1 import ConfigMap, Namespace, Secret, Service
from controllerkit.testing import install, rehearse
from examples.webapp.main import WebApp, WebAppSpec, manager
from tests.support.operators import new_kinds, thing

NOON = datetime(2031, 3, 4, 12, tzinfo=UTC)


def named(name, **more):
    return ck.ObjectMeta(name=name, **more)


def web_app(**spec):
    return WebApp(metadata=named("shop"), spec=WebAppSpec(image="a:1", secret_name="keys", **spec))


def keys():
    return Secret(metadata=named("keys"), string_data={"TOKEN": "one"})


def only(objects, kind):
    [found] = [each for each in objects if isinstance(each, kind)]
    return found


def doing(action, subject=None, controller=None, **keywords):
    """Rehearse `await action(ctx)` for a ConfigMap."""

    async def reconcile(key, ctx):
        await action(ctx)

    made = ck.Controller(ConfigMap, reconcile, **controller or {})
    return rehearse(made, subject or ConfigMap(metadata=named("a")), **keywords)


async def test_an_object_goes_through_its_life_and_the_inputs_stay_as_they_were():
    app = web_app(port=80)
    run = await rehearse(manager(), app)
    assert (run.applied, run.waiting.reason, run.error) == ([], "SecretMissing", None)
    assert run.status.conditions[0].reason == "SecretMissing"
    assert app == web_app(port=80)

    run = await rehearse(manager(), app, given=[*run.objects, keys()])
    assert [type(each) for each in run.applied] == [Deployment, Service]
    assert only(run.objects, Secret).data == {"TOKEN": b"one"}
    owner = only(run.applied, Service).metadata.owner_references[0]
    assert owner.uid == only(run.objects, WebApp).metadata.uid

    idle = await rehearse(manager(), "shop", given=run.objects)
    assert (idle.applied, idle.deleted, idle.status) == ([], [], run.status)

    run = await rehearse(manager(), web_app(), given=run.objects)
    assert (run.applied, [type(each) for each in run.deleted]) == ([], [Service])
    assert run.status.observed_generation == 2

    gone = await rehearse(manager(), ck.Key("default", "shop"))
    assert (gone.objects, gone.status, gone.error) == ([], None, None)


async def test_an_apply_drops_what_it_no_longer_sends_and_keeps_what_others_added():
    def pod(labels, *containers):
        spec = {"containers": list(containers)}
        metadata = {"name": "p", "labels": labels}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    first = pod({"a": "1", "b": "2"}, {"name": "x", "image": "1", "args": ["v"]}, {"name": "y"})
    run = await doing(lambda ctx: ctx.apply(first))
    [stored] = run.applied
    stored["metadata"]["labels"]["theirs"] = "3"
    stored["spec"]["containers"].append({"name": "mesh"})
    stored["spec"]["containers"][0]["imagePullPolicy"] = "Always"
    second = pod({"a": "1"}, {"name": "x", "image": "2"})
    [stored] = (await doing(lambda ctx: ctx.apply(second), given=run.objects)).applied
    assert stored["metadata"]["labels"] == {"a": "1", "theirs": "3"}
    assert stored["spec"]["containers"] == [
        {"name": "x", "image": "2", "imagePullPolicy": "Always"},
        {"name": "mesh"},
    ]


async def test_a_child_written_by_hand_is_pruned_and_anothers_is_refused():
    app = web_app()
    app.metadata.uid = "1"

    def service(uid):
        owner = {"api_version": app.api_version, "kind": app.kind, "name": f"app-{uid}", "uid": uid}
        references = [ck.OwnerReference(**owner, controller=True)]
        return Service(metadata=named("shop", owner_references=references))

    assert len((await rehearse(manager(), app, given=[keys(), service("1")])).deleted) == 1
    assert (await rehearse(manager(), app, given=[keys(), service("2")])).deleted == []
    app.spec.port = 80
    run = await rehearse(manager(), app, given=[keys(), service("2")], raises=ck.AlreadyExists)
    assert isinstance(run.error, ck.AlreadyExists)
    assert [(event.type, event.reason) for event in run.events] == [("Warning", "AlreadyExists")]


async def test_a_plain_function_runs_in_its_thread_at_the_given_time():
    def reconcile(key, ctx):
        assert threading.current_thread() is not threading.main_thread()
        ctx.event(ctx.get(ConfigMap, key), "Seen", f"at {ctx.now():%H:%M}")
        ctx.client.create(Secret(metadata=ck.ObjectMeta(generate_name="made-")))
        return ck.Requeue(at=ctx.now())

    subject = ConfigMap(metadata=named("a", namespace="shop"))
    run = await rehearse(ck.Controller(ConfigMap, reconcile), subject, now=NOON)
    assert (run.error, run.result, run.events[0].note) == (None, ck.Requeue(at=NOON), "at 12:00")
    [made] = run.applied
    assert (made.metadata.namespace, made.metadata.creation_timestamp) == ("shop", NOON)
    assert made.metadata.name.startswith("made-")


async def test_a_task_never_runs_and_holds_the_finalizer_until_it_is_said_to_be_done():
    seen = []

    async def back_up(task, name):
        seen.append("ran")

    async def cleanup(obj, ctx):
        task = ctx.ensure_task("backup", back_up, obj.metadata.name)
        seen.append((task.done, task.result, task.error))

    finalizer = ck.Finalizer("example.com/backup", cleanup)
    controller = ck.Controller(ConfigMap, lambda key: None, finalizer=finalizer)
    run = await rehearse(controller, ConfigMap(metadata=named("a")))
    assert (run.applied, run.objects[0].metadata.finalizers) == ([], [finalizer.name])

    going, full = ConfigMap(metadata=named("a", deletion_timestamp=NOON)), OSError("full")
    for ended in ({}, {"backup": full}):
        run = await rehearse(controller, going, tasks=ended)
        assert (run.tasks, len(run.objects)) == ({"backup": ("a",)}, 1)
    assert (await rehearse(controller, going, tasks={"backup": 7})).objects == []
    assert seen == [(False, None, None), (False, None, full), (True, 7, None)]


async def test_only_the_one_key_runs_once_and_the_controller_keeps_nothing():
    seen = []

    async def reconcile(key, ctx):
        seen.append(key.name)
        await ctx.client.patch(ConfigMap, key, {"data": {"n": str(len(seen))}})
        raise ValueError("bad")

    controller = ck.Controller(ConfigMap, reconcile, when=lambda old, new: False, workers=1)
    others = [ConfigMap(metadata=named(name)) for name in "abc"]
    runs = await asyncio.gather(
        *(rehearse(controller, name, given=others, raises=ValueError) for name in "bc")
    )
    assert sorted(seen) == ["b", "c"]
    assert [repr(run.error) for run in runs] == ["ValueError('bad')"] * 2
    assert [run.applied[0].metadata.name for run in runs] == ["b", "c"]


async def test_reads_go_by_selectors_scopes_and_indexes():
    found = []

    async def reconcile(key, ctx):
        for options in (ck.ListOptions(ck.ALL_NAMESPACES, labels="a=1"), ck.ListOptions("other")):
            found.append([each.metadata.name for each in await ctx.list(Secret, options)])
        short = await ctx.list(Secret, ck.ListOptions(ck.ALL_NAMESPACES), ("size", "1"))
        found.append([each.metadata.name for each in short])
        by_name = ck.ListOptions(fields={"metadata.name": "yy"})
        found.append(
            [each["metadata"]["name"] for each in await ctx.client.list("secrets", by_name)]
        )
        found.append((await ctx.get(Namespace, "other")).metadata.namespace)

    cache = ck.CacheOptions(Secret, indexes={"size": lambda s: [str(len(s.metadata.name))]})
    given = [
        Secret(metadata=named("x", labels={"a": "1"})),
        Secret(metadata=named("yy", namespace="other")),
        Namespace(metadata=named("other")),
    ]
    made = ck.Manager(ck.Reconciler("plain", reconcile), caches=[cache])
    assert (await rehearse(made, 7, given=given)).error is None
    assert found == [["x"], ["yy"], ["x"], ["yy"], ""]


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda ctx: ctx.client.exec("pod", ["ls"]), "client.exec"),
        (lambda ctx: ctx.client.logs("pod"), "client.logs"),
        (lambda ctx: ctx.client.watch("pods"), "client.watch"),
        (lambda ctx: ctx.client.api(object), "client.api"),
        (lambda ctx: ctx.client.kinds(), "client.kinds"),
        (lambda ctx: ctx.on("eu"), "ctx.on"),
        (lambda ctx: ctx.manager.restart([]), "manager.restart"),
        (lambda ctx: ctx.client.patch("deploy", "a", {}, subresource="scale"), "a/scale"),
        (lambda ctx: ctx.client.patch("cm", "a", {"x": [1]}, "strategic"), "strategic merge"),
        (
            lambda ctx: ctx.client.create(
                {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview"}
            ),
            "a TokenReview",
        ),
    ],
)
async def test_what_takes_a_server_raises_even_if_the_reconcile_catches_it(action, words):
    async def careless(ctx):
        try:
            await action(ctx)
        except Exception:
            return

    with pytest.raises(NotImplementedError, match=f"rehearse cannot stand in for .*{words}"):
        await doing(careless)


async def test_a_run_that_waits_for_the_cluster_is_ended_and_located():
    async def wait(ctx):
        await ck.until(ctx.client, Secret, "never", bool)

    with pytest.raises(ck.WaitTimeout, match=r"test_rehearse\.py.*nothing else changes"):
        await doing(wait, timeout=1)


async def test_a_kind_without_a_class_is_known_from_an_object_or_a_crd():
    class Zone(ck.Resource, api_version="example.com/v1", scope="Cluster", plural="zonen"):
        pass

    zone = {"apiVersion": "example.com/v1", "kind": "Zone", "metadata": {"name": "z"}}
    run = await doing(lambda ctx: ctx.apply(zone), raises=ck.KindNotServed)
    assert isinstance(run.error, ck.KindNotServed)
    assert "give its CRD" in str(run.error)
    run = await doing(lambda ctx: ctx.apply(zone), given=[ck.crd(Zone)])
    assert "namespace" not in run.applied[0]["metadata"]
    run = await doing(lambda ctx: ctx.apply(zone), controller={"owns": ["example.com/v1/Zone"]})
    assert run.applied[0]["metadata"]["namespace"] == "default"


async def test_a_given_crd_fills_in_the_defaults_that_the_server_does(kube_client):
    def number(default, **more):
        return {"type": "integer", "default": default, **more}

    def group(**properties):
        return {"type": "object", "properties": properties}

    port = group(number=number(80))
    spec = group(
        tls=group(port=port | {"default": {}}) | {"default": {}},
        absent=port,
        ports={"type": "array", "items": port},
        named={"type": "object", "additionalProperties": port},
        zero=number(1),
        null=number(2),
        nullable=number(3, nullable=True),
    )
    [(kind, crd)] = new_kinds(1).items()
    schema = group(spec=spec, status=group(runs=number(0)) | {"default": {}})
    crd["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": schema}
    stated = {"ports": [{}, {"number": 1}], "named": {"a": {}}, "zero": 0}
    obj = thing(kind, "a", spec=stated | {"null": None, "nullable": None})
    await install(kube_client, crd)
    stored, seen = await kube_client.create(obj), []

    async def reconcile(key, ctx):
        seen.append(await ctx.get(kind, key))
        async with ctx.status(await ctx.get(kind, key)) as status:
            status["runs"] += 1

    controller = ck.Controller(kind, reconcile)
    run = await rehearse(controller, obj, given=[crd, thing(kind, "b", spec={})])
    assert (seen[0]["spec"], seen[0]["status"]) == (stored["spec"], stored["status"])
    assert run.applied == []  # The status is no child, even where it is not a subresource.
    [other] = [each for each in run.objects if each["metadata"]["name"] == "b"]
    assert other["spec"]["tls"] == {"port": {"number": 80}}
    # The default status does not replace the one that the first run wrote.
    assert (await rehearse(controller, obj, given=run.objects)).status == {"runs": 2}


async def test_a_set_with_a_crd_is_applied_in_order_and_pruned_in_the_next_call():
    class Zone(ck.Resource, api_version="example.com/v1", scope="Cluster"):
        pass

    zone = {"apiVersion": "example.com/v1", "kind": "Zone", "metadata": {"name": "z"}}
    objects = [zone, ck.to_dict(keys()), ck.crd(Zone)]
    run = await doing(lambda ctx: ctx.apply_set("all", objects, orphan=True))
    assert (run.error, run.waiting) == (None, None)
    first, *rest = [each["kind"] for each in run.applied]
    assert (first, sorted(rest)) == ("CustomResourceDefinition", ["Secret", "Zone"])

    run = await doing(lambda ctx: ctx.apply_set("all", objects[1:], orphan=True), given=run.objects)
    assert (run.error, run.applied, [each["kind"] for each in run.deleted]) == (None, [], ["Zone"])
    run = await doing(lambda ctx: ctx.delete_set("all"), given=run.objects)
    assert (run.error, [each["kind"] for each in run.deleted]) == (None, ["Secret"])


async def test_a_json_patch_is_applied_step_by_step():
    steps = [
        {"op": "add", "path": "/data", "value": {"a/b": "1"}},
        {"op": "test", "path": "/data/a~1b", "value": "1"},
        {"op": "move", "from": "/data/a~1b", "path": "/data/c"},
    ]

    async def patch(ctx):
        assert (await ctx.client.patch(ConfigMap, "a", steps, "json")).data == {"c": "1"}

    assert (await doing(patch)).error is None


@pytest.mark.parametrize(
    "step",
    [
        {"op": "test", "path": "/kind", "value": "Pod"},
        {"op": "add", "path": "/x/y", "value": 1},
        {"op": "add", "path": "/kind/y", "value": 1},
        {"op": "add", "path": "no-slash", "value": 1},
        {"op": "replace", "path": "", "value": []},
        {"op": "copy", "path": "/x"},
        {"op": "swap", "path": "/kind"},
        {"path": "/kind"},
    ],
)
async def test_a_json_patch_that_does_not_fit_is_invalid(step):
    run = await doing(lambda ctx: ctx.client.patch("cm", "a", [step], "json"), raises=ck.Invalid)
    assert "cannot be patched" in str(run.error)


async def test_stale_and_impossible_writes_fail_as_on_a_server():
    stale = {"metadata": {"resourceVersion": "1"}}
    for action, error in [
        (lambda ctx: ctx.client.patch(ConfigMap, "a", stale), ck.Conflict),
        (lambda ctx: ctx.client.delete(ConfigMap, "a", uid="other"), ck.Conflict),
        (lambda ctx: ctx.client.patch(ConfigMap, "b", {}), ck.NotFound),
        (lambda ctx: ctx.client.create(ConfigMap(metadata=named("a"))), ck.AlreadyExists),
        (
            lambda ctx: ctx.client.patch("cm", "a", [{"op": "remove", "path": "/x"}], "json"),
            ck.Invalid,
        ),
    ]:
        assert type((await doing(action, raises=error)).error) is error
    run = await doing(lambda ctx: ctx.client.create(keys(), dry_run=True))
    assert (run.error, run.applied, len(run.objects)) == (None, [], 1)


async def test_wrong_arguments_are_named():
    [controller] = manager().runnables
    with pytest.raises(TypeError, match="takes a Controller, a Reconciler or a Manager, not func"):
        await rehearse(manager, web_app())
    with pytest.raises(TypeError, match=r"reconciles web\.example\.com/v1/WebApp, not v1/Secret"):
        await rehearse(controller, keys())
    with pytest.raises(TypeError, match=r"write given=\[...\]"):
        await rehearse(controller, web_app(), given=keys())
    with pytest.raises(ValueError, match=r"needs metadata\.name"):
        await rehearse(controller, web_app(), given=[Secret()])
    with pytest.raises(ValueError, match="needs a time zone"):
        await rehearse(controller, web_app(), now=datetime(2031, 1, 1))
    with pytest.raises(NotImplementedError, match="per_cluster"):
        await rehearse(ck.Controller(Secret, print, per_cluster=True), keys())
    with pytest.raises(ValueError, match="has 0 controllers"):
        await rehearse(ck.Manager(), web_app())


async def test_a_crash_is_raised_unless_it_is_the_expected_one():
    async def crash(ctx):
        raise KeyError("spec")

    for raises in ((), ValueError):
        with pytest.raises(KeyError, match="spec"):
            await doing(crash, raises=raises)
    assert (await doing(crash, raises=(ValueError, LookupError))).error.args == ("spec",)
    with pytest.raises(AssertionError, match="did not raise KeyError; it succeeded"):
        await doing(lambda ctx: ctx.get(ConfigMap, "a"), raises=KeyError)
    with pytest.raises(TypeError, match="raises takes an exception's class"):
        await doing(crash, raises="KeyError")


async def test_fields_are_owned_as_on_a_server(kube_client):
    def having(**data):
        return ConfigMap(metadata=named("shared"), data=data)

    async def story(client):
        one, two, told = client.view(field_manager="one"), client.view(field_manager="two"), []
        for write in (
            lambda: one.create(having(a="1", b="1")),
            lambda: two.apply(having(a="2", c="2")),
            lambda: two.apply(having(a="1", c="2")),
            lambda: two.apply(having(b="2", c="2"), force=True),
            lambda: one.patch(ConfigMap, "shared", {"data": {"c": "1", "b": "2"}}),
            lambda: two.apply(having(c="2")),
            lambda: two.apply(having(d="2")),
        ):
            try:
                stored = ck.to_dict(await write())
            except ck.FieldConflict as error:
                told.append(error.details["causes"])
                continue
            owners = {
                (r["manager"], r["operation"]): r["fieldsV1"]["f:data"].keys() - {"."}
                for r in stored["metadata"].get("managedFields", ())
            }
            told.append((stored["data"], owners))
        return told

    async def rehearsed(ctx):
        found.extend(await story(ctx.client))

    found = []
    await doing(rehearsed)
    assert found == await story(kube_client)
    assert [type(each) for each in found].count(list) == 2
