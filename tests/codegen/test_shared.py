import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest

import controllerkit.objects as ck
from controllerkit.kinds.apps.v1 import Deployment, DeploymentSpec
from controllerkit.kinds.core import v1 as core
from controllerkit.testing import install
from tests.codegen.test_files import crd_with, generated, run

STRING = {"type": "string"}


def struct(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def array(items):
    return {"type": "array", "items": items}


def shared(**spec):
    return generated(crd_with({"spec": struct(**spec)}))


def schema_of(annotation):
    """A built-in class's schema, as a CRD holds it: a copy without names."""

    class Holder(ck.Resource, api_version="a.example/v1"):
        spec: annotation

    return ck.crd(Holder)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]


def newer_template():
    template = schema_of(core.PodTemplateSpec)
    pod = template["properties"]["spec"]["properties"]
    pod["containers"]["items"]["properties"]["futureField"] = STRING
    del pod["hostUsers"]
    return template


def test_equal_schemas_are_one_class_with_a_name_for_each_place(load):
    module = load(
        shared(
            primary={**struct(host=STRING), "description": "One."},
            replicas=array(struct(host={**STRING, "description": "Another."})),
            strict=struct(["host"], host=STRING),
            short=struct(host={**STRING, "maxLength": 3}),
        )
    )
    assert module.Primary is module.Replica
    assert len({module.Primary, module.Strict, module.Short}) == 3


def test_names_are_short_at_any_depth_and_distinct_where_schemas_differ(load):
    deep = struct(leaf=STRING)
    for level in range(30):
        deep = struct(someRatherLongPropertyName=deep, **{f"level{level}": STRING})
    module = load(
        shared(
            policies=array(struct(tls=struct(ca=STRING), spec=struct(a=STRING))),
            tls=struct(key=STRING),
            exception=struct(b=STRING),
            deep=deep,
        )
    )
    assert max(map(len, module.__all__)) <= 40
    assert {"ThingSpec", "Policy", "PolicySpec", "SpecException"} <= set(module.__all__)
    assert (module.Tls(key="a").key, module.PolicyTls(ca="b").ca) == ("a", "b")


def test_order_of_files_and_properties_makes_no_difference():
    first = crd_with({"spec": struct(a=struct(x=STRING), b=struct(x=STRING))})
    second = crd_with({"spec": struct(b=struct(y=STRING), a=struct(x=STRING))}, "Other")
    assert generated(f"{first}\n---\n{second}") == generated(f"{second}\n---\n{first}")


def test_regenerating_keeps_each_name_with_its_place(load, tmp_path):
    output = tmp_path / "things.py"

    def regenerate(**spec):
        result = run("-", "-o", output, input=crd_with({"spec": struct(**spec)}))
        assert result.exit_code == 0, result.output
        return output.read_text()

    server = {"a/b c": struct(tls=struct(ca=STRING)), "gone": struct(x=STRING)}
    assert load(regenerate(**server)).Tls(ca="a")
    del server["gone"]
    text = regenerate(**server, tls=struct(key=STRING))
    module = load(text)
    assert (module.Tls(ca="a").ca, module.SpecTls(key="b").key) == ("a", "b")
    assert "Gone" not in module.__all__
    assert regenerate(**server, tls=struct(key=STRING)) == text


def test_schemas_from_kubernetes_are_the_built_in_classes(load):
    module = load(
        shared(
            pod=schema_of(core.PodTemplateSpec),
            sidecars=array(schema_of(core.Container)),
            conditions=schema_of(list[ck.Condition]),
            passwordSecret=schema_of(core.SecretKeySelector),
            options=array(struct(name=STRING, value=STRING, ensure=STRING)),
        )
    )
    assert module.__all__ == ["Option", "Thing", "ThingSpec"]
    assert module.Option.__bases__ == (ck.Struct,)
    data = {
        "pod": {},
        "sidecars": [{"name": "a"}],
        "conditions": [{"type": "Ready", "status": "True"}],
        "passwordSecret": {},
    }
    spec = ck.decoder(module.ThingSpec)(ck.encode(data))
    found = spec.pod, spec.sidecars[0], spec.conditions[0], spec.password_secret
    expected = core.PodTemplateSpec, core.Container, ck.Condition, core.SecretKeySelector
    assert tuple(map(type, found)) == expected


@pytest.mark.parametrize(
    ("change", "value"),
    [
        ({"env": {"type": "object", "additionalProperties": STRING}}, {"env": {"A": "b"}}),
        ({"args": array({**STRING, "nullable": True})}, {"args": [None]}),
        ({"name": {**STRING, "nullable": True}}, {"name": None}),
        ({"source": STRING}, {"source": "print()"}),
        (
            {"resources": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            {"resources": {"limits": "plenty"}},
        ),
    ],
)
def test_schema_that_differs_from_a_built_in_class_loses_no_value(load, change, value):
    container = schema_of(core.Container)
    container["properties"] |= copy.deepcopy(change)
    data = {"container": {"name": "a", **value}}
    spec = ck.decoder(load(shared(container=container)).ThingSpec)(ck.encode(data))
    assert ck.to_dict(spec.container) == {
        k: v for k, v in data["container"].items() if v is not None
    }


def test_condition_without_reason_or_message_is_not_given_them(load):
    module = load(shared(conditions=array(struct(type=STRING, status=STRING, message=STRING))))
    assert ck.to_dict(module.Condition(type="Ready")) == {"type": "Ready"}


async def test_template_of_a_newer_release_goes_into_a_deployment_whole(kube_client, load):
    definition = json.loads(crd_with({"spec": struct(template=newer_template())}))
    definition["metadata"] = {"name": "things.a.example"}
    definition["spec"]["versions"][0]["storage"] = True
    await install(kube_client, definition)
    module = load(generated(json.dumps(definition)))
    labels = {"app": "a"}
    template = core.PodTemplateSpec(
        metadata=ck.ObjectMeta(labels=labels),
        spec=core.PodSpec(containers=[core.Container(name="a", image="a")]),
    )
    meta = ck.ObjectMeta(name="a")
    thing = module.Thing(metadata=meta, spec=module.ThingSpec(template=template))
    thing = await kube_client.create(thing)
    spec = DeploymentSpec(
        selector=ck.LabelSelector(match_labels=labels), template=thing.spec.template
    )
    stored = await kube_client.create(Deployment(metadata=meta, spec=spec), dry_run=True)
    assert stored.spec.template.spec.containers[0].image == "a"

    thing.spec.template.spec.containers[0].future_field = "b"
    spec.template = (await kube_client.update(thing)).spec.template
    assert ck.to_dict(spec)["template"]["spec"]["containers"][0]["futureField"] == "b"


USE = """
from controllerkit.kinds.apps.v1 import DeploymentSpec
from controllerkit.kinds.core.v1 import Container, PodSpec, PodTemplateSpec
from things import Script, ThingSpec

spec = ThingSpec(template=PodTemplateSpec(), sidecars=[Container(name="a")])
DeploymentSpec(template=spec.template)
PodSpec(containers=spec.sidecars)
PodSpec(containers=[Script(name="a", source="b")])
ThingSpec(template=PodSpec())  # type: ignore[arg-type]
"""


def test_type_checker_takes_built_in_objects_in_both_directions(tmp_path):
    unnamed = {**schema_of(core.Container), "required": []}
    script = {**unnamed, "properties": {**unnamed["properties"], "source": STRING}}
    text = shared(template=newer_template(), sidecars=array(unnamed), script=script)
    (tmp_path / "things.py").write_text(text)
    (tmp_path / "use.py").write_text(USE)
    command = [sys.executable, "-m", "mypy", "--strict", *map(str, tmp_path.glob("*.py"))]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False
    )
    assert result.returncode == 0, result.stdout
