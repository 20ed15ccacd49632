import asyncio
import importlib
import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import controllerkit.kinds
import controllerkit.objects as ck
from controllerkit.cli import main
from controllerkit.errors import Invalid
from controllerkit.kinds import lookup
from controllerkit.kinds.apiextensions.v1 import CustomResourceDefinition
from controllerkit.kinds.apps.v1 import Deployment, DeploymentSpec
from controllerkit.kinds.core.v1 import Container, PodTemplateSpec
from controllerkit.testing import ControlPlane, install
from tests.codegen.test_files import generated
from tests.support import eventually

KINDS = Path(controllerkit.kinds.__file__).parent
WIDGET = Path(__file__).with_name("widget.yaml")
GENERATED_FROM = "1.34"


async def types(control_plane, *arguments):
    arguments = ["types", f"--kubeconfig={control_plane.kubeconfig}", *arguments]
    return await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)


def built_in_classes():
    for path in sorted(KINDS.glob("*/v*.py")):
        module = importlib.import_module(f"controllerkit.kinds.{path.parent.name}.{path.stem}")
        yield from (each for each in vars(module).values() if hasattr(each, "api_version"))


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


async def test_built_in_kinds_are_what_the_generator_makes(
    control_plane, kube_client, tmp_path, monkeypatch
):
    version = json.loads(await kube_client.raw.request("GET", "/version"))
    if f"{version['major']}.{version['minor']}" == GENERATED_FROM:
        result = await types(control_plane, f"--built-in={tmp_path}")
    else:
        monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
        async with ControlPlane(version=GENERATED_FROM) as reference:
            result = await types(reference, f"--built-in={tmp_path}")
    assert result.exit_code == 0, result.output

    def files(folder):
        return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*.py")}

    shipped = files(KINDS)
    del shipped["__init__.py"], shipped["_lookup.py"]
    assert files(tmp_path) == shipped


def deployment():
    labels = {"app": "web"}
    container = {"name": "a", "image": "a", "resources": {"limits": {"cpu": 0.5}}}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"selector": {"matchLabels": labels}, "template": pod}
    return ck.decoder(Deployment)(ck.encode({"metadata": {"name": "a"}, "spec": spec}))


async def test_every_object_of_the_cluster_decodes_without_loss(kube_client, kube_namespace):
    await kube_client.create(deployment())
    await eventually(lambda: kube_client.list("v1/Event", ck.ListOptions(kube_namespace)))
    await eventually(lambda: kube_client.list("v1/Pod", ck.ListOptions(kube_namespace)))
    served = {"v1"} | {
        version["groupVersion"]
        for group in json.loads(await kube_client.raw.request("GET", "/apis"))["groups"]
        for version in group["versions"]
    }
    seen = set()
    for cls in built_in_classes():
        if not issubclass(cls, ck.Resource):
            continue
        decode = ck.decoder(cls)
        # Listing component statuses makes the server probe ports that are not ours.
        if cls.api_version not in served or cls.kind == "ComponentStatus":
            continue
        base = "/api/v1" if cls.api_version == "v1" else f"/apis/{cls.api_version}"
        for resource in json.loads(await kube_client.raw.request("GET", base))["resources"]:
            if resource["kind"] == cls.kind and "list" in resource["verbs"]:
                assert lookup(cls) == (ck.gvk_of(cls), resource["name"], resource["namespaced"])
                assert lookup(cls) == ck.kind_info(cls)
                scope = f"/namespaces/{kube_namespace}" if resource["namespaced"] else ""
                path = f"{base}{scope}/{resource['name']}"
                page = await kube_client.raw.request("GET", path, query={"limit": "30"})
                for item in json.loads(page).get("items", []):
                    written = ck.to_dict(decode(ck.encode(item)))
                    expected = {"apiVersion": cls.api_version, "kind": cls.kind, **item}
                    assert without_nulls(written) == without_nulls(expected)
                    seen.add(cls.kind)
    assert seen >= {"ClusterRole", "FlowSchema", "APIService", "Pod", "ReplicaSet", "Event"}


async def test_partial_object_can_be_applied(kube_client):
    await kube_client.apply(deployment())
    part = Deployment(metadata=ck.ObjectMeta(name="a"), spec=DeploymentSpec(paused=True))
    stored = await kube_client.apply(part, field_manager="scaler")
    assert (stored.spec.paused, stored.spec.template.spec.containers[0].image) == (True, "a")


def test_star_import_of_a_group_gives_only_its_classes():
    names = {}
    exec("from controllerkit.kinds.apps.v1 import *", names)
    del names["__builtins__"]
    assert "Deployment" in names
    assert all(each.__module__ == Deployment.__module__ for each in names.values())


async def test_a_clusters_kinds_use_built_in_classes(control_plane, load):
    module = load((await types(control_plane, "--kind=deploy", "--kind=crd")).stdout)
    copy = ck.decoder(module.Deployment)(ck.encode(deployment()))
    assert isinstance(copy.spec.template.spec.containers[0], Container)
    # A Pod of Kubernetes 1.30 has a `ClaimSource`, which the built-in classes could not read.
    assert isinstance(copy.spec.template, PodTemplateSpec) != hasattr(module, "ClaimSource")
    assert ck.to_dict(copy) == ck.to_dict(deployment())
    crd = yaml.safe_load(WIDGET.read_bytes())
    assert ck.to_dict(ck.decoder(module.CustomResourceDefinition)(ck.encode(crd))) == crd


def test_recursive_schema_decodes():
    crd = ck.decoder(CustomResourceDefinition)(ck.encode(yaml.safe_load(WIDGET.read_bytes())))
    spec = crd.spec.versions[1].schema.open_apiv3_schema.properties["spec"]
    assert spec.properties["replicas"].default == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deploy", "apps/v1/Deployment"),
        ("Pod", "v1/Pod"),
        ("v1/Node", "v1/Node"),
        ("events", "v1/Event"),
        ("events.events.k8s.io", "events.k8s.io/v1/Event"),
        ("roles.rbac", "rbac.authorization.k8s.io/v1/Role"),
        ("hpa", "autoscaling/v2/HorizontalPodAutoscaler"),
        ("horizontalpodautoscalers.v1.autoscaling", "autoscaling/v1/HorizontalPodAutoscaler"),
        ("deployments.example.com", None),
        ("example.com/v1/Pod", None),
    ],
)
def test_lookup_takes_what_kubectl_takes(name, expected):
    found = lookup(name)
    assert (found and str(found.gvk)) == expected


async def test_crd_survives_the_way_to_classes_and_the_cluster_and_back(
    control_plane, kube_client, load
):
    from_file = load(generated(WIDGET.read_bytes()))
    await install(kube_client, from_file.Widget)
    by_group = await types(control_plane, "--group=types.example.com")
    assert by_group.stdout == (await types(control_plane, "--kind=wdg")).stdout
    module = load(by_group.stdout)

    def schema(cls):
        return ck.crd(cls)["spec"]["versions"][0]["schema"]

    assert schema(module.Widget) == schema(from_file.Widget)
    widget = module.Widget(metadata=ck.ObjectMeta(name="a"), spec=module.WidgetSpec(class_="small"))
    stored = await kube_client.create(widget, dry_run=True)
    assert (stored.spec.replicas, stored.spec.enabled) == (1, False)
    widget.spec.replicas = 10
    with pytest.raises(Invalid, match="too many"):
        await kube_client.create(widget, dry_run=True)


async def test_built_in_kind_can_be_chosen_by_its_plural(control_plane, load):
    source = (await types(control_plane, "--kind=statefulsets")).stdout
    assert ck.decoder(load(source).StatefulSet)(b'{"spec": {"replicas": 2}}').spec.replicas == 2


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--group=aps", 'did you mean "apps"'),
        ("--group=apps/v9", "serves apps in v1"),
        ("--kind=deploymnts", "did you mean"),
        ("--kind=a/b/c/d", "is not a kind"),
        ("--context=absent", "absent"),
    ],
)
async def test_what_the_cluster_lacks_is_named(control_plane, argument, cause):
    result = await types(control_plane, "--kind=cm", argument)
    assert result.exit_code != 0
    assert cause in result.stderr
