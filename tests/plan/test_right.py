"""A plan equals what the real upgrade then does."""

import asyncio
import random

import pytest

from controllerkit.admission import Mutator
from controllerkit.testing import install
from examples.gitops.main import Bundle
from tests.plan.support import deployment, service
from tests.support.operators import Gadget, config_map, gadget


async def test_children_are_created_changed_and_pruned_and_then_nothing_is_left_to_do(bench):
    await bench.run("""
        async def body(owner, ctx):
            await ctx.apply(deployment("web", MODE="a"), owner)
            await ctx.apply(service("old"), owner)
            await ctx.prune(owner)
    """)
    plan = await bench.check("""
        async def body(owner, ctx):
            await ctx.apply(deployment("web", MODE="b"), owner)
            await ctx.apply(config_map("new", {"a": "1"}), owner)
            await ctx.prune(owner)
    """)
    assert plan.actions == ["delete Service old", "change Deployment web", "create ConfigMap new"]
    changed = plan.data["changes"][1]
    path = "spec.template.spec.containers[web].env[MODE]"
    assert changed["fields"] == [{"path": path, "old": "a", "new": "b"}]
    assert changed["restartsPods"] == 3
    again = await bench.plan(text=True)
    assert (again.code, again.out.splitlines()[-1]) == (0, "No changes for 1 Gadget.")


async def test_a_recreation_is_validated_under_a_spare_name(bench):
    source = """
        async def body(owner, ctx):
            await ctx.apply(deployment("web", selector="{0}"), owner, recreate="Background")
            await ctx.apply(job("seed", "job:{0}"), owner, recreate="Background")
    """
    await bench.run(source.format("a"))
    plan = await bench.check(source.format("b"))
    assert plan.actions == ["recreate Deployment web", "recreate Job seed"]
    assert plan.data["changes"][0]["restartsPods"] == 3


async def test_steps_behind_a_rollout_are_planned_and_marked(bench, kubelet):
    async def has_last():
        return await bench.client.get("v1/ConfigMap", "last")

    plan = await bench.check(
        """
        async def body(owner, ctx):
            async with ctx.status(owner, condition="Ready"):
                ctx.require_ready(await ctx.apply(deployment("web", replicas=1), owner))
                ctx.require_ready(await ctx.apply(job("migrate"), owner))
                await ctx.apply(config_map("last"), owner)
        """,
        until=has_last,
    )
    marks = {change["name"]: change["afterRollout"] for change in plan.data["changes"]}
    assert marks == {"web": False, "migrate": True, "last": True}
    assert plan.data["waiting"] == []


async def test_a_finalizer_is_added_and_a_cleanup_is_followed_to_the_children(bench):
    source = """
        async def body(owner, ctx):
            await ctx.apply(config_map(f"child-{owner.metadata.name}"), owner)

        async def cleanup(owner, ctx):
            await ctx.client.create(config_map("farewell"))

        OPTIONS = {"finalizer": ck.Finalizer("tests.example.com/bye", cleanup)}
    """
    plan = await bench.check(source)
    assert plan.actions == ["change Gadget a", "create ConfigMap child-a"]
    await bench.client.delete(Gadget, "a")
    plan = await bench.plan()
    assert plan.actions == [
        "delete ConfigMap child-a",
        "delete Gadget a",
        "create ConfigMap farewell",
    ]
    assert plan.data["changes"][0]["notes"] == ["with its owner"]


async def test_controllers_react_to_each_other(bench):
    plan = await bench.check("""
        async def first(owner, ctx):
            await ctx.apply(config_map("wish", {"size": "7"}, labels={"wish": ""}), owner)
            if answer := await ctx.get("v1/Secret", "answer"):
                await ctx.apply(service("thanks"), owner)

        async def second(key, ctx):
            if wish := await ctx.get("v1/ConfigMap", key):
                await ctx.apply(config_map("wish", labels={"seen": "yes"}))
                await ctx.apply({"apiVersion": "v1", "kind": "Secret",
                                 "metadata": {"name": "answer"}, "stringData": wish["data"]})

        wishes = ck.ListOptions(labels="wish")
        manager = ck.Manager(
            for_gadgets(first),
            ck.Controller("v1/ConfigMap", second, options=wishes, side_effects=False),
            name="tested",
        )
    """)
    assert plan.actions == [
        "create ConfigMap wish",
        "create Secret answer",
        "create Service thanks",
    ]


async def test_taking_over_from_another_operator_shows_the_fields_that_go(bench):
    theirs = deployment("web", OLD="1", KEPT="2")
    theirs["spec"]["minReadySeconds"] = 5
    await bench.client.view(field_manager="kopf").create(theirs)
    sidecar = deployment("web")
    sidecar["spec"] = {"template": {"spec": {"containers": [{"name": "proxy", "image": "p:1"}]}}}
    await bench.client.view(field_manager="mesh").apply(sidecar)
    plan = await bench.check("""
        async def body(owner, ctx):
            await ctx.apply(deployment("web", KEPT="2"), owner, adopt=True, take_over=["kopf"])
    """)
    paths = {field["path"] for field in plan.data["changes"][0]["fields"]}
    assert {"spec.minReadySeconds", "spec.template.spec.containers[web].env[OLD]"} < paths


async def test_later_reads_and_writes_see_earlier_ones(bench):
    await bench.client.create(config_map("shared", {"kept": "1", "gone": "1"}))
    await bench.client.create(config_map("doomed"))
    await bench.client.create(deployment("web"))
    plan = await bench.check("""
        async def body(owner, ctx):
            client, kind = ctx.client, "v1/ConfigMap"
            if await client.get(kind, "done"):
                return
            await client.patch(kind, "shared", {"data": {"kept": "2", "gone": None}})
            shared = await client.get(kind, "shared")
            shared["data"]["copy"] = shared["data"]["kept"]
            await client.update(shared)
            await client.patch(kind, "shared", {"data": {"kept": "1"}})
            await client.delete(kind, "doomed")
            await client.create(config_map("brief"))
            await client.delete(kind, "brief")
            for name in "AB":
                web = {"name": "web", "env": [{"name": name, "value": "1"}]}
                patch = {"spec": {"template": {"spec": {"containers": [web]}}}}
                await client.patch("deployments", "web", patch, type="strategic")
            here = ck.ListOptions(owner.metadata.namespace)
            names = [each["metadata"]["name"] for each in await client.list(kind, here)]
            names = [name for name in names if name != "kube-root-ca.crt"]
            await client.create(config_map("done", {"names": " ".join(names)}))
    """)
    assert plan.effects["ConfigMap", "done"] == ("create", {"data.names": (None, "shared")})
    assert plan.effects["ConfigMap", "shared"][1].keys() == {"data.gone", "data.copy"}


async def test_a_generated_api_lists_and_watches_planned_objects(bench):
    plan = await bench.plan("""
        from kubernetes_asyncio import watch
        from kubernetes_asyncio.client import CoreV1Api

        async def body(owner, ctx):
            for name in "xyz":
                await ctx.apply(config_map(name, labels={"ours": ""}))
            where = {"namespace": owner.metadata.namespace, "label_selector": "ours"}
            listed = ctx.client.api(CoreV1Api).list_namespaced_config_map
            names = [each.metadata.name for each in (await listed(**where)).items]
            async for event in watch.Watch().stream(listed, timeout_seconds=1, **where):
                names.append(event["object"].metadata.name)
            await ctx.apply(config_map("-".join(names)))
    """)
    assert (plan.gaps, plan.actions[1]) == ([], "create ConfigMap x-y-z-x-y-z")


async def test_a_set_is_planned_without_its_record(bench):
    source = """
        async def body(owner, ctx):
            things = [config_map(name, {{"v": "{1}"}}) for name in "{0}"]
            await ctx.apply_set("things", things, orphan=True)
    """
    await bench.check(source.format("xy", 1))
    plan = await bench.check(source.format("yz", 2))
    assert plan.actions == ["delete ConfigMap x", "change ConfigMap y", "create ConfigMap z"]
    assert (await bench.plan()).code == 0


async def test_a_set_may_bring_its_own_namespace_and_crd(bench):
    plan = await bench.plan(f"""
        from tests.support.operators import new_kinds, thing
        [(GVK, CRD)] = new_kinds(1).items()
        NEW = "{bench.namespace}-new"

        async def body(owner, ctx):
            namespace = {{"apiVersion": "v1", "kind": "Namespace", "metadata": {{"name": NEW}}}}
            objects = [namespace, CRD, deployment("web"), thing(GVK, "one")]
            result = await ctx.apply_set("all", objects, namespace=NEW, orphan=True)
            ctx.require_ready(*result.objects)
    """)
    assert (plan.code, plan.gaps, plan.data["waiting"]) == (1, [], [])
    changes = {change["kind"]: change for change in plan.data["changes"]}
    assert changes.keys() == {"Namespace", "CustomResourceDefinition", "Deployment", "Thing0"}
    assert changes["Deployment"]["namespace"] == f"{bench.namespace}-new"
    assert {"path": "spec.revisionHistoryLimit", "new": 10} in changes["Deployment"]["fields"]
    assert changes["Thing0"]["notes"] == ["not validated, as its CRD is only planned"]
    assert await bench.client.get("v1/Namespace", f"{bench.namespace}-new") is None


async def test_a_state_machine_is_followed_through_its_short_delays(bench):
    plan = await bench.plan("""
        async def body(owner, ctx):
            async with ctx.status(owner) as status:
                if status.count < 3:
                    status.count += 1
                    return ck.Requeue(after=30)
            await ctx.apply(config_map("done"), owner)

        OPTIONS = {"when": ck.generation_changed}
    """)
    assert (plan.code, plan.actions) == (1, ["create ConfigMap done"])


async def test_what_others_write_meanwhile_is_no_part_of_the_plan(bench):
    await bench.client.create(config_map("busy", {"count": "0"}))
    bench.write("""
        async def body(owner, ctx):
            await ctx.get("v1/ConfigMap", "busy")
            await asyncio.sleep(0.1)
            await ctx.apply(config_map("busy", {"ours": "1"}))
    """)
    planning, count = asyncio.create_task(bench.plan()), 0
    while not planning.done():
        count += 1
        await bench.client.patch("v1/ConfigMap", "busy", {"data": {"count": str(count)}})
        await asyncio.wait([planning], timeout=0.05)
    plan = planning.result()
    assert plan.gaps == []
    assert [p for p in plan.effects["ConfigMap", "busy"][1] if "data" in p[:4]] == ["data.ours"]


async def test_a_mutating_webhook_shapes_the_plan(bench, serving):
    def label(old, new, request):
        new["metadata"].setdefault("labels", {})["team"] = "blue"

    async with serving(Mutator("v1/ConfigMap", label)):
        plan = await bench.check("""
            async def body(owner, ctx):
                await ctx.apply(config_map("child", {"a": "1"}), owner)
        """)
    assert plan.effects["ConfigMap", "child"][1]["metadata.labels.team"] == (None, "blue")


RANDOM_OPERATOR = """
    VERSION = {!r}

    async def body(owner, ctx):
        name, size = owner.metadata.name, owner.spec.size
        async with ctx.status(owner, condition="Ready") as status:
            status.count = len(VERSION["steps"])
            members = [config_map(f"{{name}}-member")]
            for step, (what, value, extra) in VERSION["steps"].items():
                child = f"{{name}}-{{what}}-{{step}}"
                if what == "web":
                    web = deployment(child, f"web:{{value}}", size, "ab"[value % 2], **extra)
                    await ctx.apply(web, owner, recreate="Background")
                elif what == "service":
                    await ctx.apply(service(child, 80 + value), owner)
                elif what == "job":
                    await ctx.apply(job(child, f"job:{{value}}"), owner, recreate="Background")
                elif what == "once":
                    await ctx.create_if_missing(config_map(child, {{"v": str(value)}}), owner)
                elif what == "member":
                    members.append(config_map(child, extra))
                elif what == "patched":
                    await ctx.apply(config_map(child, extra), owner)
                    await ctx.client.patch("v1/ConfigMap", child, {{"data": {{"p": str(value)}}}})
                else:
                    labels = {{"copy": ""}} if value else {{}}
                    await ctx.apply(config_map(child, extra, labels=labels), owner)
            await ctx.apply_set("members", members, orphan=True)
            await ctx.prune(owner)

    async def copy(key, ctx):
        if source := await ctx.get("v1/ConfigMap", key):
            await ctx.apply({{"apiVersion": "v1", "kind": "Secret",
                             "metadata": {{"name": key.name}},
                             "stringData": source.get("data") or {{}}}})

    async def cleanup(owner, ctx):
        pass

    finalizer = ck.Finalizer("tests.example.com/bye", cleanup) if VERSION["finalizer"] else None
    copied = ck.ListOptions(labels="copy")
    manager = ck.Manager(
        for_gadgets(body, finalizer=finalizer),
        ck.Controller("v1/ConfigMap", copy, options=copied, side_effects=False),
        name="tested",
    )
"""


def random_version(chance, old=None):
    """Each step is kept, edited, dropped or new."""
    kinds = ("web", "service", "job", "once", "member", "patched", "source")

    def step(what):
        extra = {name: chance.choice("12") for name in chance.sample("ABC", chance.randint(0, 3))}
        return what, chance.randint(0, 2), extra

    steps = {}
    for number in range(10):
        was, roll = old and old["steps"].get(number), chance.random()
        if roll < 0.8:
            steps[number] = (
                (was if roll < 0.3 else step(was[0])) if was else step(chance.choice(kinds))
            )
    return {"steps": steps, "finalizer": chance.random() < 0.5}


@pytest.mark.parametrize("seed", range(3))
async def test_the_plan_of_a_random_upgrade_equals_what_it_does(bench, seed):
    chance = random.Random(seed)
    await bench.client.create(gadget("b", 2))
    version = None
    for _ in range(3):
        version = random_version(chance, version)
        plan = await bench.check(RANDOM_OPERATOR.format(version))
        assert plan.code == 1
    running = await bench.plan(None, "--status")
    assert (running.code, running.actions) == (0, [])


async def test_a_repair_and_a_recreation_around_running_pods_are_planned(bench):
    source = """
        def body(owner, ctx):
            web = deployment("web")
            web["spec"]["strategy"] = {{"type": "{0}"}}
            ctx.apply(web, owner)
            servers = deployment("db") | {{"kind": "StatefulSet"}}
            servers["spec"]["serviceName"] = "{0}".lower()
            ctx.apply(servers, owner, recreate="Orphan", initial=["spec.replicas"])

        def reconcile(key, ctx):
            body(ctx.get(Gadget, key), ctx)

        manager = ck.Manager(ck.Controller(Gadget, reconcile, side_effects=False), name="tested")
    """
    await bench.run(source.format("RollingUpdate"))
    await bench.client.patch("statefulsets", "db", {"spec": {"replicas": 1}})
    await bench.client.patch(
        "deployments", "web", {"spec": {"strategy": {"rollingUpdate": {"maxSurge": 2}}}}
    )
    plan = await bench.check(source.format("Recreate"))
    assert plan.actions == ["recreate StatefulSet db", "change Deployment web"]
    assert [change["restartsPods"] for change in plan.data["changes"]] == [0, 0]


async def test_another_operators_resource_is_taken_to_become_ready(bench):
    await install(bench.client, Bundle)
    plan = await bench.plan("""
        from examples.gitops.main import Bundle, BundleSpec

        async def body(owner, ctx):
            theirs = Bundle(metadata=ck.ObjectMeta(name="theirs"), spec=BundleSpec(folder="x"))
            ctx.require_ready(await ctx.apply(theirs, owner))
            await ctx.apply(config_map("after"), owner)
    """)
    assert (plan.gaps, plan.actions) == ([], ["create Bundle theirs", "create ConfigMap after"])


async def test_keys_that_write_one_object_at_once_lose_nothing(bench):
    for name in "bcdefgh":
        await bench.client.create(gadget(name))
    await bench.client.create(config_map("shared"))
    plan = await bench.check("""
        async def body(owner, ctx):
            await ctx.client.patch("v1/ConfigMap", "shared", {"data": {owner.metadata.name: "1"}})
    """)
    assert len(plan.effects["ConfigMap", "shared"][1]) == 8


async def test_the_operators_own_roles_are_enough_for_its_plan(bench):
    source = """
        async def body(owner, ctx):
            async with ctx.status(owner, condition="Ready"):
                await ctx.apply(job("seed", "job:{0}"), owner, recreate="Background")
                await ctx.apply(config_map("child-{0}"), owner)
                await ctx.prune(owner)

        async def cleanup(owner, ctx): ...

        OPTIONS = {{"finalizer": ck.Finalizer("tests.example.com/bye{0}", cleanup)}}
    """
    await bench.run(source.format(1))
    bench.write(source.format(2))
    user = await bench.plane.grant(bench.load(), namespace=bench.namespace)
    plan = await bench.plan(kubeconfig=bench.plane.kubeconfig_for(user, namespace=bench.namespace))
    assert (plan.gaps, plan.actions) == (
        [],
        [
            "delete ConfigMap child-1",
            "recreate Job seed",
            "change Gadget a",
            "create ConfigMap child-2",
        ],
    )


async def test_controllers_that_a_builder_starts_need_the_promise_too(bench):
    await bench.client.create(config_map("source"))
    plan = await bench.plan("""
        async def start(owner, ctx):
            await ctx.manager.restart(["v1/ConfigMap", "v1/Secret"])

        async def copy(key, ctx):
            if key.name == "source":
                await ctx.apply(service("copy"))

        def build(gvk):
            return ck.Controller(gvk, copy, side_effects=gvk.kind == "Secret")

        manager = ck.Manager(for_gadgets(start), builder=ck.per_kind(build), name="tested")
    """)
    assert (plan.code, plan.actions) == (2, ["create Service copy"])
    assert plan.gaps == [("not-run", 'the controller "secret", which lacks side_effects=False')]


async def test_what_is_changed_and_put_back_is_shown(bench):
    await bench.run("""
        async def body(owner, ctx):
            await ctx.apply(deployment("db"), owner)
    """)
    plan = await bench.plan("""
        async def body(owner, ctx):
            if not (owner.status and owner.status.note):
                ctx.require_ready(await ctx.apply(deployment("db", replicas=0), owner))
                ctx.require_ready(await ctx.apply(job("migrate"), owner))
                async with ctx.status(owner) as status:
                    status.note = "migrated"
            await ctx.apply(deployment("db"), owner)
            await ctx.prune(owner)
    """)
    assert (plan.code, plan.actions) == (1, ["change Deployment db", "temporary Job migrate"])
    scaled = plan.data["changes"][0]
    assert (scaled["fields"], scaled["restartsPods"]) == ([], 3)
    assert scaled["onTheWay"] == [{"path": "spec.replicas", "old": 3, "new": 0}]


async def test_a_rollout_that_is_under_way_hides_no_step_and_adds_no_status(bench):
    source = """
        async def body(owner, ctx):
            async with ctx.status(owner, condition="Ready"):
                ctx.require_ready(await ctx.apply(deployment("db"), owner))
                {}
    """
    await bench.run(source.format("pass"), until=lambda: has_replicas(bench, "db"))
    running = await bench.plan(None, "--status")
    assert (running.code, running.actions) == (0, [])
    plan = await bench.plan(source.format('await ctx.apply(config_map("next"), owner)'))
    assert (plan.code, plan.actions) == (1, ["create ConfigMap next"])
    assert plan.data["changes"][0]["afterRollout"]


async def has_replicas(bench, name):
    return (await bench.client.get("deployments", name))["status"].get("updatedReplicas") == 3


async def test_a_service_that_declares_no_side_effects_is_entered(bench):
    source = """
        from contextlib import asynccontextmanager

        LOADED = {}

        @asynccontextmanager
        async def settings():
            LOADED["name"] = "loaded"
            yield

        async def body(owner, ctx):
            await ctx.apply(config_map(LOADED["name"]), owner)

        loader = settings()
        loader.side_effects = bool(os.environ.get("EFFECTS"))
        manager = ck.Manager(loader, for_gadgets(body), name="tested")
    """
    plan = await bench.plan(source)
    assert (plan.code, plan.actions) == (1, ["create ConfigMap loaded"])
    assert ("not-run", 'the service "settings"') in (await bench.plan(env={"EFFECTS": "1"})).gaps


async def test_a_port_that_the_plan_frees_can_be_taken(bench):
    old = service("old")
    old["spec"]["type"] = "NodePort"
    port = (await bench.client.create(old))["spec"]["ports"][0]["nodePort"]
    plan = await bench.plan(f"""
        async def body(owner, ctx):
            await ctx.client.delete("v1/Service", "old")
            new = service("new")
            new["spec"] |= {{"type": "LoadBalancer", "ports": [{{"port": 80, "nodePort": {port}}}]}}
            ctx.require_ready(await ctx.apply(new, owner))
    """)
    assert (plan.gaps, plan.actions) == ([], ["delete Service old", "create Service new"])
