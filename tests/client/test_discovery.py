import asyncio

import pytest
from aiohttp import web
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.errors import ApiError, KindNotServed
from controllerkit.objects import GVK
from tests.client.servers import kubeconfig, save
from tests.support import eventually

NAMES = {
    "pods": "v1/Pod",
    "po": "v1/Pod",
    "Pod": "v1/Pod",
    "events": "v1/Event",
    "events.events.k8s.io": "events.k8s.io/v1/Event",
    "deploy": "apps/v1/Deployment",
    "deploy.apps": "apps/v1/Deployment",
    "Deployment.v1.apps": "apps/v1/Deployment",
    "hpa": "autoscaling/v2/HorizontalPodAutoscaler",
    "horizontalpodautoscalers.v1.autoscaling": "autoscaling/v1/HorizontalPodAutoscaler",
    "roles.rbac": "rbac.authorization.k8s.io/v1/Role",
}


async def test_kubectl_names_resolve_as_their_kinds_do(client):
    for name, kind in NAMES.items():
        resource = await client.resolve(name)
        assert resource.gvk == GVK.parse(kind)
        assert resource == await client.resolve(kind)
    pods = await client.resolve("pods")
    assert {"status", "log"} <= pods.subresources
    assert "watch" in pods.verbs
    assert (await client.resolve("ns")).scope == "Cluster"


async def test_known_kind_costs_no_request_unless_refreshed(client, proxy):
    await client.view().resolve("v1/Secret")
    assert not proxy.requests
    await client.resolve("v1/Secret", refresh=True)
    assert [request.path for request in proxy.requests] == ["/api/v1"]


async def test_unknown_kind_suggests_the_nearest(client):
    for wrong, right in [
        ("deploymnets", "deployments"),
        ("deployments.aps", "deployments.apps"),
        ("apps/v1/Deploymnet", "apps/v1/Deployment"),
        ("apps/v2/Deployment", "apps/v1/Deployment"),
        ("v1/Deployment", "apps/v1/Deployment"),
    ]:
        with pytest.raises(KindNotServed, match=f'"{wrong}"; did you mean "{right}"'):
            await client.get(wrong, "x")


async def test_misses_share_their_requests(client, proxy):
    await client.resolve("pods")
    proxy.requests.clear()
    kinds = [f"absent.example.com/v1/Kind{number}" for number in range(50)]
    outcomes = await asyncio.gather(*map(client.resolve, kinds), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {KindNotServed}
    assert len(proxy.requests) <= 2


async def test_caller_that_gives_up_does_not_fail_the_others(client, proxy):
    with proxy.delay_replies(60):
        first, second = (asyncio.create_task(client.resolve("batch/v1/Job")) for _ in range(2))
        await eventually(lambda: proxy.requests)
        first.cancel()
        await asyncio.wait([first])
    assert (await second).plural == "jobs"


async def test_busy_server_is_not_taken_for_a_missing_kind(client, proxy):
    with proxy.answer(503, "busy", headers={"Retry-After": "600"}), pytest.raises(ApiError):
        await client.resolve("apps/v1/Deployment")
    assert await client.resolve("apps/v1/Deployment")


async def test_stale_group_affects_no_other(own_control_plane):
    # Its Service does not exist, so the server has nowhere to connect to.
    spec = {"group": "broken.example.com", "version": "v1", "insecureSkipTLSVerify": True}
    spec |= {"groupPriorityMinimum": 1, "versionPriority": 1}
    spec["service"] = {"namespace": "default", "name": "absent"}
    service = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "spec": spec}
    async with own_control_plane.client() as client:
        await client.create(service | {"metadata": {"name": "v1.broken.example.com"}})

        async def reported():
            with pytest.raises(KindNotServed) as caught:
                await client.resolve("things")
            return "unavailable: broken.example.com/v1" in str(caught.value)

        try:
            await eventually(reported)
            with pytest.raises(KindNotServed, match="check its APIService"):
                await client.resolve("broken.example.com/v1/Thing")
            assert (await client.resolve("deploy", refresh=True)).plural == "deployments"
            with capture_logs() as logs:
                assert await client.kinds("broken.*") == []
                assert GVK("apps", "v1", "Deployment") in await client.kinds()
            assert [line["api"] for line in logs] == ["broken.example.com/v1"]
        finally:
            await client.delete("apiservices", "v1.broken.example.com")


async def test_server_without_aggregated_discovery_is_asked_group_by_group(server):
    def resources(*names):
        return {
            "resources": [{"name": name, "kind": "Thing", "namespaced": True} for name in names]
        }

    versions = [{"version": "v1"}, {"version": "v2"}]
    groups = [{"name": "a.test", "versions": versions, "preferredVersion": versions[1]}]
    documents = {
        "/api": {"versions": ["v1"]},
        "/api/v1": resources("pods"),
        "/apis": {"groups": [{"name": "broken.test", "versions": versions}, *groups]},
        "/apis/a.test/v1": resources("things"),
        "/apis/a.test/v2": resources("things/status", "things"),
    }

    async def answer(request):
        found = documents.get(request.path)
        return web.json_response(found) if found else web.Response(status=500)

    server.handler = answer
    async with server.client() as client:
        things = await client.resolve("things")
        assert (things.gvk, things.subresources) == (GVK("a.test", "v2", "Thing"), {"status"})
        assert (await client.resolve("pods")).gvk.group == ""


async def test_kinds_are_those_that_kubectl_lists(own_control_plane, kubectl):
    flags = [f"--kubeconfig={own_control_plane.kubeconfig}", "--no-headers", "--verbs=watch,delete"]
    status, output = await kubectl("api-resources", *flags)
    assert status == 0, output
    theirs = {f"{row[-3]}/{row[-1]}" for row in map(str.split, output.splitlines())}
    async with own_control_plane.client() as client:
        assert sorted(map(str, await client.kinds(verbs=["watch", "delete"]))) == sorted(theirs)
        assert await client.kinds("autosc*") == [
            GVK("autoscaling", "v2", "HorizontalPodAutoscaler")
        ]
        assert {gvk.group for gvk in await client.kinds("")} == {""}
        assert await client.kinds("authorization.k8s.io", ["watch"]) == []
        with pytest.raises(TypeError, match="must be a list"):
            await client.kinds(verbs="watch")


async def test_kinds_follow_a_new_definition(kube_client, kube_namespace):
    group = f"{kube_namespace}.example.com"

    class Gadget(ck.Resource, api_version=f"{group}/v1"):
        pass

    assert await kube_client.kinds(group) == []
    made = await kube_client.create(ck.crd(Gadget))
    try:
        await eventually(lambda: kube_client.kinds(group))
        assert GVK(group, "v1", "Gadget") in await kube_client.kinds("*.example.com", ["watch"])
    finally:
        await kube_client.delete("crd", made["metadata"]["name"])


async def test_kind_under_two_resources_is_written_where_kubectl_writes(server, kubectl, tmp_path):
    def resource(name, *verbs):
        return {"name": name, "kind": "Template", "namespaced": True, "verbs": verbs}

    version = {"groupVersion": "a.test/v1", "version": "v1"}
    both = [resource("processedtemplates", "create"), resource("templates", "create", "watch")]
    documents = {
        "/api": {"versions": []},
        "/apis": {"groups": [{"name": "a.test", "versions": [version]}]},
        "/apis/a.test/v1": {"groupVersion": "a.test/v1", "resources": both},
    }
    template = {"apiVersion": "a.test/v1", "kind": "Template", "metadata": {"name": "a"}}

    async def answer(request):
        return web.json_response(documents.get(request.path, template))

    server.handler = answer
    flags = ["--kubeconfig", save(tmp_path / "config", kubeconfig(server.cluster))]
    path = save(tmp_path / "template.json", template)
    status, output = await kubectl("create", "--validate=false", "-f", path, *flags)
    assert status == 0, output
    theirs = server.seen[-1].path
    async with server.client() as client:
        await client.create(template)
        assert server.seen[-1].path == theirs == "/apis/a.test/v1/namespaces/default/templates"
        assert (await client.resolve("template")).plural == "templates"
        assert (await client.resolve("processedtemplates")).plural == "processedtemplates"
        assert await client.kinds(verbs=["watch"]) == [GVK("a.test", "v1", "Template")]
