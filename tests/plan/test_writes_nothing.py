"""Whatever the code does, a plan writes nothing, and says what it did not let through."""

import json
import socket
import sys

import pytest

import controllerkit as ck
from controllerkit.client.http import Planned, Request, is_harmless, only_dry_runs
from controllerkit.testing import FaultProxy, settle
from tests.plan.support import deployment, effects, job
from tests.support.operators import config_map

POD = {"containers": [{"name": "c", "image": "c"}], "automountServiceAccountToken": False}


@pytest.fixture
async def things(bench):
    client = bench.client
    for obj in (
        config_map("kept", {"a": "1"}, labels={"all": ""}),
        job("job"),
        deployment("web", replicas=0),
    ):
        await client.create(obj)
    await client.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "pod"}})
    spec = POD | {"serviceAccountName": "pod"}
    await client.create(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
    )


async def test_writes_by_every_way_reach_the_server_only_as_dry_runs(bench, things):
    kinds = ["v1/ConfigMap", "v1/Pod", "batch/v1/Job", "apps/v1/Deployment"]
    before = await bench.objects(kinds)
    async with FaultProxy(bench.plane, namespace=bench.namespace) as proxy:
        plan = await bench.plan(
            """
            from kubernetes_asyncio.client import AppsV1Api, BatchV1Api, CoreV1Api

            with ck.SyncClient() as early:
                early.apply(config_map("at-import"))

            async def body(owner, ctx):
                assert ctx.dry_run
                here, core = owner.metadata.namespace, ctx.client.api(CoreV1Api)
                ctx.event(owner, "Seen", "by a plan")
                await ctx.client.delete("batch/v1/Job", "job", propagation="Foreground")
                await core.create_namespaced_config_map(here, config_map("by-api"))
                assert (await core.read_namespaced_config_map("by-api", here)).metadata.uid
                await core.delete_collection_namespaced_config_map(here, label_selector="all")
                eviction = {"metadata": {"name": "pod"}}
                await core.create_namespaced_pod_eviction("pod", here, eviction)
                apps, scale = ctx.client.api(AppsV1Api), {"spec": {"replicas": 2}}
                await apps.patch_namespaced_deployment_scale("web", here, scale)
                async with ck.Client() as own:
                    await own.create(config_map("by-own"))
                    await own.raw.request("POST", f"/api/v1/namespaces/{here}/configmaps",
                                          body=config_map("by-raw"))
                await asyncio.to_thread(in_a_thread)

            def in_a_thread():
                with ck.SyncClient() as client:
                    client.create(config_map("by-thread"))
                    assert client.get("v1/ConfigMap", "by-own")

            OPTIONS = {"when": ck.generation_changed}
            """,
            kubeconfig=proxy.kubeconfig,
        )
        writes = [each for each in proxy.sent() if each.method != "GET"]
    assert plan.gaps == []
    assert sorted(plan.actions) == [
        "change Deployment web",
        *(
            f"create ConfigMap {n}"
            for n in ("at-import", "by-api", "by-own", "by-raw", "by-thread")
        ),
        *("delete ConfigMap kept", "delete Job job", "delete Pod pod"),
    ]
    assert len(writes) >= 9
    assert all(each.query["dryRun"] == "All" for each in writes)
    after = await bench.objects(kinds)
    assert effects(before, after) == {}
    assert not any("deletionTimestamp" in obj["metadata"] for obj in after.values())
    seen = ck.ListOptions(bench.namespace, fields={"reason": "Seen"})
    assert await bench.client.list("v1/Event", seen) == []


async def test_another_library_is_stopped_although_the_code_swallows_the_error(bench):
    plan = await bench.plan(f"""
        from contextlib import suppress
        from kubernetes_asyncio import client, config

        async def body(owner, ctx):
            await config.load_kube_config("{bench.kubeconfig}")
            async with client.ApiClient() as api:
                with suppress(Exception):
                    await client.CoreV1Api(api).create_namespaced_config_map(
                        owner.metadata.namespace, config_map("sneaked"))
    """)
    assert plan.code == 2
    [(cause, message)] = plan.gaps
    assert (cause, message.split(":")[0]) == ("stopped", "connects to 127.0.0.1")
    assert await bench.client.get("v1/ConfigMap", "sneaked") is None


async def test_another_library_cannot_connect_to_the_api_server_even_if_that_is_allowed(bench):
    server = bench.plane.server.removeprefix("https://")
    source = f"""
        async def body(owner, ctx):
            await asyncio.open_connection(*"{server}".split(":"))
    """
    for flags in ((), ("--allow", "127.0.0.1")):
        plan = await bench.plan(source, *flags)
        assert plan.code == 2
        assert plan.gaps == [("stopped", f"connects to {server} (main.py:16)")]


async def test_a_further_cluster_is_barred_too_and_a_servers_name_is_no_outside_call(bench):
    named = bench.folder / "named.yaml"
    named.write_text(bench.kubeconfig.read_text().replace("127.0.0.1", "localhost"))
    plan = await bench.plan(
        "async def body(owner, ctx): ...", "--allow", "127.0.0.1", kubeconfig=named
    )
    assert (plan.code, plan.gaps) == (0, [])
    async with FaultProxy(bench.plane, namespace=bench.namespace) as second:
        server = second.server.partition("//")[2]
        source = f"""
            async def body(owner, ctx):
                async with ck.Client("{second.kubeconfig}") as client:
                    await client.get(Gadget, "a")
                await asyncio.open_connection(*"{server}".split(":"))
        """
        plan = await bench.plan(source, "--allow", "127.0.0.1")
    assert plan.gaps == [("stopped", f"connects to {server} (main.py:18)")]


async def test_threads_and_exit_handlers_that_outlast_the_plan_write_nothing(bench):
    plan = await bench.plan(
        """
        import atexit, pathlib, sys, threading

        def at_exit():
            with ck.SyncClient() as client:
                client.create(config_map("at-exit"))
            print("tried", file=sys.stderr)
            pathlib.Path("at-exit").touch()

        atexit.register(at_exit)
        if os.environ.get("THREAD"):
            threading.Thread(target=threading.Event().wait).start()

        async def body(owner, ctx): ...
    """,
        env={"KUBECONFIG": str(bench.kubeconfig)},
    )
    assert (plan.code, "tried" in plan.err) == (0, True)
    assert await bench.client.get("v1/ConfigMap", "at-exit") is None
    assert not (bench.folder / "at-exit").exists()
    assert (await bench.plan(env={"THREAD": "never ends"})).code == 0


async def test_a_credential_plugin_and_a_host_name_pass_the_guard(bench):
    config = json.loads(bench.kubeconfig.read_text())
    user = config["users"][0]["user"]
    version = "client.authentication.k8s.io/v1"
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": user})
    plugin = {"apiVersion": version, "interactiveMode": "Never", "command": sys.executable}
    config["users"][0]["user"] = {"exec": plugin | {"args": ["-c", f"print({answer!r})"]}}
    cluster = config["clusters"][0]["cluster"]
    cluster["server"] = cluster["server"].replace("127.0.0.1", "localhost")
    (file := bench.folder / "kubeconfig").write_text(json.dumps(config))
    source = """
        async def body(owner, ctx):
            await ctx.apply(config_map("child"), owner)
    """
    plan = await bench.plan(source, kubeconfig=file)
    assert (plan.gaps, plan.actions) == ([], ["create ConfigMap child"])


async def test_an_aggregated_api_is_sent_no_dry_run(bench):
    """The proxy answers as the server does for a group that another server has taken over."""
    async with FaultProxy(bench.plane, namespace=bench.namespace) as proxy:
        proxy.answer(200, {"spec": {"service": {"name": "other"}}}, resource="apiservices")
        source = """
            async def body(owner, ctx):
                await ctx.client.patch(Gadget, "a", {"spec": {"size": 2}})
        """
        plan = await bench.plan(source, kubeconfig=proxy.kubeconfig)
        assert [each for each in proxy.sent() if each.method != "GET"] == []
    assert (plan.code, plan.actions) == (2, ["unknown Gadget a"])


async def test_an_allowed_host_is_reached(bench):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        source = f"""
            async def body(owner, ctx):
                (await asyncio.open_connection("127.0.0.1", {port}))[1].close()
        """
        assert (await bench.plan(source, "--allow", f"127.0.0.1:{port}")).code == 0


async def test_tasks_services_exec_and_other_controllers_are_listed_and_not_run(bench, things):
    source = """
        def never(*args):
            os._exit(99)

        async def backup(manager):
            never()

        async def first(owner, ctx):
            ctx.ensure_task("copy", never)
            if os.environ.get("EXEC"):
                await ctx.client.exec("pod", ["rm", "-r", "/data"])

        async def second(owner, ctx):
            never()

        manager = ck.Manager(
            for_gadgets(first), for_gadgets(second, name="billing", side_effects=True), backup,
            initial_sync=never, name="tested",
        )
    """
    plan = await bench.plan(source, env={"EXEC": "1"})
    assert plan.code == 2
    assert sorted(plan.gaps) == [
        ("not-run", f"exec of pods {bench.namespace}/pod"),
        ("not-run", "initial_sync"),
        ("not-run", 'the controller "billing", which lacks side_effects=False'),
        ("not-run", 'the service "backup"'),
        ("not-run", 'the task "copy"'),
    ]
    skips = [
        part for name in ("initial_sync", "billing", "backup", "copy") for part in ("--skip", name)
    ]
    plan = await bench.plan(None, *skips)
    assert (plan.code, len(plan.data["notes"])) == (0, 4)


async def test_without_a_promise_no_code_is_run(bench):
    plan = await bench.plan("""
        async def body(owner, ctx):
            os._exit(99)

        OPTIONS = {"side_effects": True}
    """)
    assert (plan.code, plan.out) == (2, "")
    assert "side_effects=False" in plan.err


async def test_the_running_operator_keeps_its_lease_and_its_claims(bench):
    bench.write("""
        async def body(owner, ctx):
            assert ctx.manager.is_leader

        async def cleanup(owner, ctx): ...

        controller = for_gadgets(body, finalizer=ck.Finalizer("tests.example.com/bye", cleanup))
        lease = ck.Lease(os.environ["CONTROLLERKIT_NAMESPACES"])
        manager = ck.Manager(controller, name="tested", lease=lease)
    """)
    async with bench.load() as running:
        await settle(running)
        before = await bench.client.get("leases", bench.namespace)
        # This kubeconfig's namespace is another than the operator's, which its claim records.
        plan = await bench.plan(kubeconfig=bench.plane.kubeconfig)
        after = await bench.client.get("leases", bench.namespace)
        assert running.is_leader
    assert (plan.code, plan.data["operatorNamespace"]) == (0, bench.namespace)
    for name in ("holderIdentity", "acquireTime", "leaseTransitions"):
        assert before["spec"].get(name) == after["spec"].get(name)


JOBS, PODS = "/apis/batch/v1/namespaces/n/jobs", "/api/v1/namespaces/n/pods"


@pytest.mark.parametrize(
    ("method", "target", "body", "harmless"),
    [
        ("GET", f"{JOBS}?watch=true", None, True),
        ("GET", f"{PODS}/p/log", None, True),
        ("GET", "/version", None, True),
        ("PATCH", f"{JOBS}/j/status?fieldManager=m&dryRun=All", b"{}", True),
        ("DELETE", f"{JOBS}/j?dryRun=All", None, True),
        ("DELETE", f"{JOBS}/j?dryRun=All", b'{"dryRun":["All"]}', True),
        ("DELETE", f"{JOBS}/j?dryRun=All", b'{"propagationPolicy":"Background"}', False),
        ("DELETE", f"{JOBS}/j?dryRun=All", b'{"dryRun":[]}', False),
        ("DELETE", f"{JOBS}/j?dryRun=All", b"dryRun: [All]", False),
        ("POST", JOBS, b"{}", False),
        ("POST", f"{JOBS}?dryRun=", b"{}", False),
        ("POST", f"{JOBS}?fieldManager=dryRun=All", b"{}", False),
        ("POST", f"{JOBS}?a=#&dryRun=All", b"{}", False),
        ("POST", f"{PODS}/p/exec?dryRun=All", None, False),
        ("GET", f"{PODS}/p/exec?command=rm", None, False),
        ("GET", f"{PODS}/p/proxy/shutdown", None, False),
        ("GET", f"{PODS}/p/%70roxy", None, False),
        ("GET", f"{PODS}/p/log/../proxy", None, False),
        ("POST", "/other?dryRun=All", b"{}", False),
    ],
)
def test_only_reads_and_provable_dry_runs_are_harmless(method, target, body, harmless):
    assert is_harmless(Request(method, target, body=body)) is harmless


async def test_a_mistake_of_the_planner_does_not_leave_the_transport(kube_client):
    async def careless(connection, request):
        target = f"{request.target}?dryRun=All"  # The server ignores this, as there is a body.
        return await connection.send(Planned(request.method, target, request.headers, request.body))

    await kube_client.create(job("job"))
    with only_dry_runs(careless), pytest.raises(ck.PermanentError, match="was not sent"):
        await kube_client.delete("batch/v1/Job", "job")
    assert "deletionTimestamp" not in (await kube_client.get("batch/v1/Job", "job"))["metadata"]
