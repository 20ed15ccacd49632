"""Plans of the examples, and of a fleet."""

import json

import pytest

import controllerkit as ck
from controllerkit.testing import ControlPlane, FaultProxy, install
from examples.cronjob.main import CronJob
from examples.database.main import Database
from examples.fleet.main import Policy
from examples.gitops.main import Bundle
from examples.webapp.main import WebApp
from tests.plan.support import ROOT, Bench, deployment
from tests.support.operators import config_map

EXAMPLES = sorted(file.parent.name for file in ROOT.glob("examples/*/main.py"))
EXPECTED = {
    "cronjob": [],  # It is not due.
    "database": ["change Database db", "create Secret db-password", "create StatefulSet db"],
    "fleet": ["change Policy limits", "create ResourceQuota limits"],
    "gitops": ["change Bundle cafe", "create ConfigMap menu"],
    "labeler": ["change Deployment theirs"],
    "replicator": ["change Secret keys", "create Secret keys"],
    "webapp": ["create Deployment shop", "create Service shop"],
}


def custom(kind, name, **spec):
    named = {"apiVersion": kind.api_version, "kind": kind.__name__, "metadata": {"name": name}}
    return named | {"spec": spec}


def core(kind, name, fields=(), **metadata):
    return {
        "apiVersion": "v1",
        "kind": kind,
        "metadata": {"name": name, **metadata},
        **dict(fields),
    }


@pytest.fixture(scope="module")
def hub():
    """It has no controllers, so nothing but a plan could write to it."""
    with ControlPlane() as plane:
        yield plane


async def versions(client):
    kinds = await client.kinds(verbs=["list", "watch"])
    return {
        (kind, ck.Key.of(obj)): obj["metadata"]["resourceVersion"]
        for kind in kinds
        for obj in await client.list(kind, ck.ListOptions(ck.ALL_NAMESPACES))
        # The API server renews its own Lease.
        if not obj["metadata"]["name"].startswith("apiserver-")
    }


async def test_a_plan_of_each_example_leaves_every_version_as_it_was(
    hub, own_control_plane, tmp_path
):
    (tmp_path / "cafe").mkdir()
    (tmp_path / "cafe" / "menu.json").write_text(json.dumps(config_map("menu")))
    edge = {"stringData": {"kubeconfig": own_control_plane.kubeconfig.read_text()}}
    source = {"replicator.example.com/role": "source"}
    async with hub.client() as client, own_control_plane.client() as there:
        await install(client, CronJob, Database, Policy, Bundle, WebApp)
        for obj in (
            core("Namespace", "default", labels={"example.com/team": "blue"}),
            core("Namespace", "willing", labels={"from.replicator.example.com/default": "accept"}),
            core(
                "Secret",
                "keys",
                {"stringData": {"a": "b"}},
                labels=source,
                annotations={"replicator.example.com/to": "willing"},
            ),
            core("Secret", "edge", edge, labels={"example.com/cluster": ""}),
            custom(
                CronJob,
                "yearly",
                image="job:1",
                schedule={"month": "2", "dayOfMonth": "29"},
                suspend=True,
            ),
            custom(Database, "db"),
            custom(Policy, "limits", hard={"pods": "5"}),
            custom(Bundle, "cafe", folder="cafe"),
            custom(WebApp, "shop", image="shop:1", secretName="keys", port=80),
            deployment("theirs"),
        ):
            await client.apply(obj, force=True)
        before, bench = await versions(client), Bench(hub, client, tmp_path)
        for example in EXAMPLES:
            env = {"BUNDLE_DIR": str(tmp_path), "FLEET_NAMESPACE": "default"}
            plan = await bench.plan(target=ROOT / "examples" / example / "main.py", env=env)
            if example in EXPECTED:
                assert (plan.gaps, plan.actions) == ([], EXPECTED[example]), example
                assert plan.code == bool(plan.actions)
            else:
                assert (plan.code, plan.out) == (2, ""), example
            if example == "fleet":
                assert [each["cluster"] for each in plan.data["changes"]] == [None, "edge"]
        assert await versions(client) == before
        assert await there.get("v1/ResourceQuota", "limits") is None


async def test_each_cluster_of_a_fleet_has_its_own_plan_and_one_that_is_down_is_named(
    bench, own_control_plane
):
    name = bench.namespace
    async with (
        own_control_plane.client(namespace=name) as there,
        FaultProxy(own_control_plane) as down,
    ):
        await there.create(core("Namespace", name))
        await there.create(config_map("source", {"v": "there"}, labels={"source": ""}))
        down.refuse_connections()
        for cluster, plane in (("east", own_control_plane), ("west", down)):
            data = {"stringData": {"kubeconfig": plane.kubeconfig.read_text()}}
            await bench.client.create(core("Secret", cluster, data, labels={"cluster": ""}))
        plan = await bench.plan(f"""
            async def copy(key, ctx):
                if source := await ctx.get("v1/ConfigMap", key):
                    await ctx.apply(config_map("copy", source["data"]))
                    await ctx.hub.apply(config_map("copy", {{"from": ctx.cluster_name}}))

            sources = ck.ListOptions(labels="source")
            manager = ck.Manager(
                ck.Controller(
                    "v1/ConfigMap", copy, options=sources, per_cluster=True, side_effects=False
                ),
                fleet=ck.Fleet(secrets=ck.ListOptions("{name}", labels="cluster")),
                name="tested",
            )
        """)
        assert await there.get("v1/ConfigMap", "copy") is None
    found = {c["cluster"]: c["fields"][-1]["new"] for c in plan.data["changes"]}
    assert (plan.code, found) == (2, {None: "east", "east": "there"})
    [(_, message)] = plan.gaps
    assert message.startswith("the cluster west cannot be read")
