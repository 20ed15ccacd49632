import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

import controllerkit as ck
from controllerkit._sample import Sample
from controllerkit.cli import main
from controllerkit.testing import install
from tests.cli.test_new import in_an_empty_folder, passes  # noqa: F401


class Spec(ck.Struct):
    image: str


class Status(ck.Struct):
    conditions: list[ck.Condition] = []


class Cache(ck.Resource, api_version="example.com/v2"):
    spec: Spec
    status: Status | None = None


class OldCache(Cache, api_version="example.com/v1", kind="Cache"):
    pass


class Zone(ck.Resource, api_version="example.com/v1", scope="Cluster", plural="zonen"):
    pass


def new(*arguments):
    definitions = [ck.crd(Cache, OldCache), ck.crd(Zone)]
    definitions[0]["metadata"] |= {"uid": "1", "resourceVersion": "2"}
    Path("all.yaml").write_text("\n---\n".join(map(json.dumps, definitions)))
    return CliRunner().invoke(main, ["new", "cache-op", *arguments], catch_exceptions=False)


@pytest.mark.parametrize("kind", ["Cache", "Zone"])
def test_the_project_passes_its_checks_and_keeps_the_crd_whole(kind):
    assert new("--crd", "all.yaml", "--kind", kind).exit_code == 0
    project = Path("cache-op")
    expected = ck.crd(Cache, OldCache) if kind == "Cache" else ck.crd(Zone)
    assert ck.load_yaml(project / "crd.yaml") == [expected]
    assert ('condition="Ready"' in (project / "cache_op/main.py").read_text()) == (kind == "Cache")
    assert "3 passed" in passes(project, "pytest", "-q", "-W", "error")
    passes(project, "ruff", "check")
    if kind == "Cache":
        passes(project, "mypy")
    manifests = "controllerkit", "manifests", "cache_op.main", "--image", "x", "-n", "home"
    assert "CustomResourceDefinition" not in passes(project, *manifests)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--crd", "all.yaml"], 2, "defines Cache, Zone; choose one with --kind"),
        (["--crd", "all.yaml", "--kind", "Cach"], 2, "Cach"),
        (["--crd", "all.yaml", "--group", "example.com"], 2, "either --group and --kind, or --crd"),
        (["--kind", "Cache"], 2, "either --group and --kind, or --crd"),
        (["--crd", "none.yaml"], 1, "cannot read none.yaml"),
        (["--crd", os.devnull], 1, "there is no CustomResourceDefinition"),
    ],
)
def test_what_is_wrong_is_named_and_nothing_is_written(arguments, code, message):
    result = new(*arguments)
    assert (result.exit_code, os.listdir()) == (code, ["all.yaml"])
    assert message in result.stderr


def struct(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


async def test_the_server_accepts_the_sample_of_a_strict_schema(kube_client):
    text, number, whole = {"type": "string"}, {"type": "number"}, {"type": "integer"}
    spec = struct(
        mode=text | {"enum": ["Fast", "Safe"]},
        size=text | {"pattern": "^[0-9]+Gi$"},
        token=text | {"minLength": 20},
        code=text | {"maxLength": 2},
        since=text | {"format": "date-time"},
        port=whole | {"minimum": 1024, "exclusiveMinimum": True, "multipleOf": 10},
        debt=whole | {"maximum": -5},
        share=number | {"minimum": 0, "maximum": 1, "exclusiveMaximum": True},
        target={"x-kubernetes-int-or-string": True},
        servers={"type": "array", "minItems": 1, "items": struct(on={"type": "boolean"})},
        labels={"type": "object", "minProperties": 1, "additionalProperties": text},
        source=struct(a=text, b=text)
        | {"required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    )

    class Strict(ck.Resource, api_version=f"{kube_client.namespace}.example.com/v1"):
        pass

    definition = ck.crd(Strict)
    definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = struct(spec=spec)
    await install(kube_client, definition)
    head = {"apiVersion": Strict.api_version, "kind": "Strict", "metadata": {"name": "a"}}
    await kube_client.create(head | Sample(struct(spec=spec)).value, dry_run=True)
    await kube_client.delete("crd", definition["metadata"]["name"])
    assert Sample(struct(spec=struct(id=text | {"pattern": "^x{9}$"}))).doubts == ["spec.id"]
