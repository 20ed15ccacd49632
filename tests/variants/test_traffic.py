import pytest

from controllerkit.errors import Forbidden
from controllerkit.objects import Key, ListOptions, Resource, Scale, Struct
from controllerkit.testing import install
from controllerkit.variants import Provisioner
from tests.support import eventually
from tests.variants.support import deployment, file, names, real_writes, resource, service

POLICY = "networking.k8s.io/v1/NetworkPolicy"
APP = {"matchLabels": {"app": "checkout"}}


class FleetSpec(Struct):
    replicas: int = 0


class FleetStatus(Struct):
    replicas: int = 0
    selector: str = ""


class Fleet(
    Resource,
    api_version="traffic.variants.example.com/v1",
    scale=Scale(".spec.replicas", ".status.replicas", ".status.selector"),
):
    spec: FleetSpec
    status: FleetStatus | None = None


def autoscaler(name, kind):
    api_version, _, kind = kind.rpartition("/")
    target = {"apiVersion": api_version, "kind": kind, "name": name}
    kind = "autoscaling/v2/HorizontalPodAutoscaler"
    return resource(kind, name, scaleTargetRef=target, maxReplicas=3)


@pytest.fixture
async def shop(kube_client):
    for each in (
        deployment(replicas=1),
        service("checkout", app="checkout"),
        service("web", tier="web"),
        service("elsewhere", app="cart"),
        autoscaler("checkout", "apps/v1/Deployment"),
        resource(POLICY, "only-checkout", podSelector=APP),
        resource(POLICY, "whole-team", podSelector={"matchLabels": {"team": "payments"}}),
    ):
        await kube_client.create(each)


async def test_neither_side_picks_up_the_others_pods(shop, variant, kube_client):
    provisioner = variant()
    [plan] = await provisioner.plan()
    [made] = await provisioner.apply()

    async def both():
        return len(pods := await names(kube_client, "v1/Pod")) == 2 and pods

    pods = await eventually(both)
    [theirs] = [pod for pod in pods if not pod.startswith(made.metadata.name)]
    for selector in ("app=checkout", "tier=web"):
        assert await names(kube_client, "v1/Pod", selector) == [theirs]
    assert await names(kube_client, "v1/Pod", made.spec.selector) == [*{*pods} - {theirs}]
    assert plan.services == ()
    assert plan.warnings == (
        "NetworkPolicy only-checkout applies to the source's Pods but not the variant's",
    )


async def test_a_service_sends_traffic_to_a_variant_only_if_the_file_asks(
    shop, variant, kube_client, kubelet
):
    for provisioner in (variant(variant="hidden"), variant(variant="open", traffic="shared")):
        await provisioner.apply()
        await provisioner.await_readiness(60)

    async def addressed():
        options = ListOptions(kube_client.namespace, labels="kubernetes.io/service-name=checkout")
        slices = await kube_client.list("discovery.k8s.io/v1/EndpointSlice", options)
        pods = [each["targetRef"]["name"] for s in slices for each in s["endpoints"] or ()]
        return any("-open-" in pod for pod in pods) and len(pods) > 1 and pods

    assert not any("-hidden-" in pod for pod in await eventually(addressed))


async def test_a_shared_plan_names_the_services_and_warns_of_overlaps(shop, proxy, proxied):
    [plan] = await Provisioner.from_yaml(file({"image": "x:2"}, traffic="shared"), proxied).plan()
    assert (plan.action, plan.services) == ("create", ("checkout", "web"))
    assert [warning.partition(" also selects")[0] for warning in plan.warnings] == [
        "Deployment checkout",
        "HorizontalPodAutoscaler checkout",
    ]
    assert "-        image: shop/checkout:1\n+        image: x:2\n" in plan.diff
    assert [request.query["dryRun"] for request in proxy.sent(verb="create")] == ["All"]
    assert real_writes(proxy) == []


async def test_labels_follow_the_file_through_updates_and_cancel(source, variant, kube_client):
    def labelled(**labels):
        return variant(changes={"replicas": 0, "labels": labels}, traffic="shared")

    async def stored():
        [name] = await names(kube_client, labels="controllerkit.dev/variant")
        live = await kube_client.get("apps/v1/Deployment", name)
        own, pods = (
            {k: v for k, v in each["metadata"]["labels"].items() if "/" not in k and k != "app"}
            for each in (live, live["spec"]["template"])
        )
        assert own == {**pods, "run": "7"}
        return pods

    first = labelled(version="canary", team=None)
    await first.apply()
    await first.annotate("checkout", {"run": "7"})
    assert await stored() == {"version": "canary", "tier": "web"}
    assert [plan.action for plan in await first.plan()] == ["unchanged"]

    second = labelled(tier="edge", absent=None)
    await second.apply()
    assert await stored() == {"team": "payments", "tier": "edge"}
    await second.cancel()
    assert await stored() == {"version": "canary", "tier": "web"}

    [made] = await labelled().apply()
    assert await stored() == {"team": "payments", "tier": "web"}
    assert "controllerkit.dev/variant-labels" not in made.metadata.annotations


async def test_isolation_escapes_the_autoscaler_of_a_custom_kind(source, variant, kube_client):
    await install(kube_client, Fleet)
    await kube_client.create(resource("traffic.variants.example.com/v1/Fleet", "all", replicas=1))
    await kube_client.patch(Fleet, "all", {"status": {"selector": "team"}}, subresource="status")
    await kube_client.create(autoscaler("all", "traffic.variants.example.com/v1/Fleet"))
    await kube_client.create(autoscaler("dangling", "gone.example.com/v1/Fleet"))
    await kube_client.create(autoscaler("missing", "apps/v1/Deployment"))
    [clone] = await variant().clone()
    assert {"tier", "team"} & clone.spec.template.metadata.labels.keys() == {"tier"}


async def test_the_plan_warns_of_a_policy_in_another_namespace(source, variant, kube_client):
    here = {"matchLabels": {"kubernetes.io/metadata.name": kube_client.namespace}}
    there = Key("default", kube_client.namespace)
    rule = {"from": [{"namespaceSelector": here, "podSelector": APP}]}
    policy = resource(POLICY, there.name, podSelector={}, ingress=[rule])
    policy["metadata"]["namespace"] = there.namespace
    await kube_client.create(policy)
    [plan] = await variant().plan()
    await kube_client.delete(POLICY, there)
    assert plan.warnings == (
        f"NetworkPolicy {there} lets the source's Pods through but not the variant's",
    )


async def test_what_may_not_be_listed_is_never_taken_for_absent(source, proxy, proxied):
    provisioner = Provisioner.from_yaml(file(), proxied)
    with proxy.answer(403, resource="networkpolicies"):
        [plan] = await provisioner.plan()
    assert plan.warnings == ("no NetworkPolicy was checked, as listing them is forbidden",)
    with proxy.answer(403, resource="services"), proxy.no_writes(), pytest.raises(Forbidden):
        await provisioner.apply()
