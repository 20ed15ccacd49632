import json
import subprocess

import pytest

import controllerkit as ck
from controllerkit.admission import Mutator, Validator, Webhooks
from controllerkit.kinds.core.v1 import Node, Secret
from controllerkit.manifests import Manifests, generate


class Point(ck.Resource, api_version="manifests.example.com/v1"):
    y: str = "1e3"
    n: str = "0o17"


class Plane(ck.Resource, api_version="manifests.example.com/v1"):
    pass


class Foreign(ck.Resource, api_version="other.example.com/v1"):
    pass


async def reconcile(key, ctx):
    return None


def hook(old, new, request):
    return None


def operator(**settings):
    points = ck.Controller(Point, reconcile, owns=[Secret], reads=[Node, Plane, Foreign])
    webhooks = Webhooks(Validator(Point, hook), Mutator("pods", hook))
    defaults = {"name": "Geo_Op", "crds": [Point, Plane], "http": ":8080", "lease": ck.Lease("geo")}
    return ck.Manager(points, webhooks, **defaults | settings)


def named(*runnables, **settings):
    return ck.Manager(*runnables, name="op", **settings)


async def by_kind(manager, **options):
    made = await generate(manager, **{"image": "operator:1", "namespace": "home"} | options)
    return {each["kind"]: each for each in made.objects}


async def test_the_api_server_accepts_it_under_the_restricted_level(
    control_plane, kube_client, kube_namespace
):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    await kube_client.patch("v1/Namespace", kube_namespace, {"metadata": {"labels": labels}})
    made = await generate(
        operator(namespaces=[kube_namespace]), image="x:1", namespace=kube_namespace, replicas=2
    )
    built_in = [each for each in made.objects if each["apiVersion"] != "cert-manager.io/v1"]
    kubectl = [control_plane.kubectl, "--kubeconfig", control_plane.kubeconfig, "apply", "-f", "-"]
    flags = ["--server-side", "--dry-run=server", "--warnings-as-errors", "-o", "json"]
    text = Manifests(built_in, []).to_yaml()
    done = subprocess.run([*kubectl, *flags], input=text, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    stored = json.loads(done.stdout)["items"]
    assert [each["kind"] for each in stored] == [
        *["CustomResourceDefinition"] * 2,
        "ServiceAccount",
        *("ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"),
        *("Service", "Deployment", "PodDisruptionBudget"),
        *("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"),
    ]
    fields = stored[0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    assert (fields["y"]["default"], fields["n"]["default"]) == ("1e3", "0o17")

    spec = stored[8]["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}
    await kube_client.create(pod, dry_run=True)
    del spec["securityContext"]
    with pytest.raises(ck.Forbidden, match="PodSecurity"):
        await kube_client.create(pod, dry_run=True)


async def test_a_webhook_call_finds_its_way_to_the_port_and_the_certificate():
    found = await by_kind(operator())
    configuration, service = found["ValidatingWebhookConfiguration"], found["Service"]
    certificate, template = found["Certificate"], found["Deployment"]["spec"]["template"]
    [container], [port] = template["spec"]["containers"], service["spec"]["ports"]
    called = configuration["webhooks"][0]["clientConfig"]["service"]
    assert (called["name"], called["port"]) == (service["metadata"]["name"], port["port"])
    assert {"name": port["targetPort"], "containerPort": 9443} in container["ports"]
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert certificate["spec"]["dnsNames"] == ["geo-op-webhooks.home.svc"]
    assert certificate["spec"]["issuerRef"]["name"] == found["Issuer"]["metadata"]["name"]
    assert configuration["metadata"]["annotations"] == {
        "cert-manager.io/inject-ca-from": f"home/{certificate['metadata']['name']}"
    }
    volume, mount = template["spec"]["volumes"][-1], container["volumeMounts"][-1]
    assert volume["secret"]["secretName"] == certificate["spec"]["secretName"]
    assert (mount["name"], mount["mountPath"]) == (volume["name"], "/var/run/controllerkit/tls")


async def test_probes_and_the_grace_period_follow_the_manager():
    found = await by_kind(operator(http="0.0.0.0:81", drain_timeout=100), command=["run", "$(A)"])
    pod = found["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    # The webhooks answer for five more seconds, while the Pod's endpoint is withdrawn.
    assert container["lifecycle"] == {"preStop": {"sleep": {"seconds": 5}}}
    assert pod["terminationGracePeriodSeconds"] == 115
    assert container["ports"][0] == {"name": "http", "containerPort": 81}
    assert container["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": "http"}
    assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "http"}
    assert container["command"] == ["run", "$$(A)"]
    plain = await by_kind(named(ck.Controller(Point, reconcile), crds=[], drain_timeout=100))
    pod = plain["Deployment"]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == 110
    assert "lifecycle" not in pod["containers"][0]


@pytest.mark.parametrize("http", [None, "127.0.0.1:8080", ":0"])
async def test_probes_that_a_kubelet_could_not_reach_are_left_out_with_a_note(http):
    made = await generate(operator(http=http), image="x", namespace="home")
    assert "Probe" not in made.to_yaml()
    assert 'the Deployment has no probes; give the manager http=":8080"' in made.notes


async def test_without_a_lease_two_replicas_never_run_together():
    found = await by_kind(operator(lease=None))
    assert found["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}
    with pytest.raises(ck.ConfigError, match="2 replicas would all do the same work"):
        await by_kind(operator(lease=None), replicas=2)
    only_hooks = await by_kind(named(Webhooks(Validator(Secret, hook))), replicas=2)
    assert only_hooks["Deployment"]["spec"]["strategy"] == {"type": "RollingUpdate"}


async def crds_of(manager, **options):
    made = await generate(manager, image="x", namespace="home", **options)
    return [each["spec"]["names"]["kind"] for each in made.objects if "Custom" in each["kind"]]


async def test_only_the_crds_that_are_named_are_printed():
    assert await crds_of(operator(crds=[Point])) == ["Point"]
    assert await crds_of(operator(crds=[Point]), crds=["Foreign", "Point"]) == ["Foreign", "Point"]
    assert await crds_of(operator(crds=None), crds=["Plane"]) == ["Plane"]
    assert await crds_of(operator(), crds=[]) == []
    assert await crds_of(operator(crds=[])) == []
    assert await crds_of(named(crds=[Plane])) == ["Plane"]
    assert await crds_of(named(ck.Controller(Secret, print, reads=[Foreign]))) == []
    with pytest.raises(ck.ConfigError, match='did you mean "Point"'):
        await crds_of(operator(), crds=["Pointt"])


async def test_a_class_that_may_be_another_projects_is_refused_with_the_step():
    with pytest.raises(ck.ConfigError, match=r"crds=\[Point, Plane\]\) or with --crd, or pass"):
        await crds_of(operator(crds=None))


async def test_a_crd_goes_to_the_clusters_that_use_its_kind():
    there = ck.Controller(Plane, reconcile, per_cluster=True)
    manager = named(ck.Controller(Point, reconcile), there, fleet=ck.Fleet(), crds=[Point, Plane])
    assert await crds_of(manager) == ["Point"]
    assert await crds_of(manager, fleet=True) == ["Plane"]


@pytest.mark.parametrize("options", [{}, {"name": "other"}])
async def test_a_manager_without_a_name_is_refused_with_the_step(options):
    with pytest.raises(ck.ConfigError, match='or name="controllerkit" if it is deployed already'):
        await by_kind(operator(name=None), **options)
    found = await by_kind(operator(name="controllerkit"))
    assert found["Deployment"]["metadata"]["name"] == "controllerkit"


async def test_two_versions_of_a_kind_do_not_overwrite_each_other():
    class Next(ck.Resource, api_version="manifests.example.com/v2", kind="Plane"):
        pass

    class Wider(ck.Resource, api_version="manifests.example.com/v3", kind="Plane"):
        width: int = 1

    class Rival(Plane):
        width: int = 1

    found = await by_kind(named(ck.Controller(Next, print, reads=[Plane]), crds=[Next]))
    versions = found["CustomResourceDefinition"]["spec"]["versions"]
    assert [(each["name"], each["storage"]) for each in versions] == [("v2", True), ("v1", False)]
    with pytest.raises(ck.ConfigError, match="schemas of Plane and Wider differ"):
        await by_kind(named(ck.Controller(Plane, print, reads=[Wider]), crds=[Plane]))
    with pytest.raises(ck.ConfigError, match=r"two classes define planes\.manifests"):
        await by_kind(named(ck.Controller(Plane, print, reads=[Rival])), crds=["Plane"])
    found = await by_kind(named(ck.Controller(Plane, print, reads=[Rival]), crds=[Rival]))
    assert found["CustomResourceDefinition"] == ck.crd(Rival)


@pytest.mark.parametrize(
    ("webhooks", "message"),
    [
        (Webhooks(Validator("example.com/v1/Mouse", hook)), "give its webhook the kind as a class"),
        (Webhooks(Validator(Secret, hook), port=0), "need a fixed port"),
        (Webhooks(Validator(Secret, hook), port=8080), "a port of its own"),
        (Webhooks(Validator(Secret, hook), cert_dir="tls"), "cert_dir must be absolute"),
    ],
)
async def test_webhooks_that_could_not_work_in_a_cluster_are_refused(webhooks, message):
    with pytest.raises(ck.ConfigError, match=message):
        await by_kind(named(webhooks, http=":8080"))


async def test_the_selector_and_the_webhooks_names_never_change():
    made = await by_kind(operator(name="geo"))
    assert made["Deployment"]["spec"]["selector"] == {
        "matchLabels": {"app.kubernetes.io/name": "geo", "app.kubernetes.io/component": "operator"}
    }
    configuration = made["ValidatingWebhookConfiguration"]
    [webhook] = configuration["webhooks"]
    assert configuration["metadata"]["name"] == "geo.home"
    assert webhook["name"] == "point.manifests.example.com.geo.home.controllerkit.dev"
    assert webhook["clientConfig"]["service"]["path"] == "/validate/point.manifests.example.com"


async def test_a_builder_that_returns_no_controllers_is_an_error_not_missing_rules():
    manager = named(builder=lambda manager, gvks: None)
    with pytest.raises(ck.ConfigError, match="a builder returns controllers, not NoneType"):
        await generate(manager, image="op:1", namespace="ops", kinds=["v1/Pod"])
