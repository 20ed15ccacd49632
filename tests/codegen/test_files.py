import ast
import json
import random
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import controllerkit.objects as ck
from controllerkit.cli import main

WIDGET = Path(__file__).with_name("widget.yaml")
TEXT = WIDGET.read_text(encoding="utf-8")


def run(*arguments, input=None):
    return CliRunner().invoke(main, ["types", *map(str, arguments)], input, catch_exceptions=False)


def generated(data, *arguments):
    result = run("-", *arguments, input=data)
    assert result.exit_code == 0, result.output
    return result.stdout


def crd_with(properties, kind="Thing", **root):
    schema = {"type": "object", "properties": properties, **root}
    version = {"name": "v1", "served": True, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": kind, "plural": "things"}
    spec = {"group": "a.example", "scope": "Namespaced", "names": names, "versions": [version]}
    return json.dumps(
        {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    )


def test_generated_class_reads_and_writes_every_type(load):
    module = load(generated(TEXT))
    spec = {
        "class": "small",
        "port": "http",
        "size": "1Ki",
        "since": "2025-01-01T00:00:00Z",
        "caBundle": "aGk=",
        "extra": {"a": None},
        "anything": [1],
        "weights": {"a": 1.5},
        "peerIPs": [{"ip": "::1"}],
    }
    widget = ck.decoder(module.Widget)(ck.encode({"spec": spec}))
    assert (widget.spec.class_, widget.spec.size, widget.spec.ca_bundle) == ("small", 1024, b"hi")
    assert widget.spec.since == datetime(2025, 1, 1, tzinfo=UTC)
    assert widget.spec.peer_ips[0].protocol is None
    assert ck.to_dict(widget)["spec"] == spec
    assert ck.kind_info(module.Widget) == (("types.example.com", "v1", "Widget"), "widgets", False)


def test_required_fields_are_required_unless_all_are_made_optional(load):
    with pytest.raises(TypeError, match="class_"):
        load(generated(TEXT)).WidgetSpec()
    assert ck.to_dict(load(generated(TEXT, "--all-optional")).WidgetSpec()) == {}


def test_version_can_be_chosen_and_an_open_schema_keeps_its_content(load):
    cls = load(generated(TEXT, "--version", "v1beta1")).Widget
    assert cls.api_version == "types.example.com/v1beta1"
    assert ck.decoder(cls)(b'{"spec": {"a": 1}}').spec == {"a": 1}
    assert "it has v1beta1, v1" in run(WIDGET, "--version", "v2").stderr


BUNDLE = f"{TEXT}---\n{crd_with({'spec': {'type': 'string'}})}"


def kinds_in(module):
    classes = {name: getattr(module, name) for name in module.__all__}
    return {name: cls.api_version for name, cls in classes.items() if issubclass(cls, ck.Resource)}


def test_crd_without_the_chosen_version_gets_its_storage_version_and_a_note(load):
    result = run("-", "--version", "v1beta1", input=BUNDLE)
    assert result.stderr == "Note: Thing has no version 'v1beta1'; it has v1. Its class is of v1.\n"
    expected = {"Widget": "types.example.com/v1beta1", "Thing": "a.example/v1"}
    assert kinds_in(load(result.stdout)) == expected


OLD, NEW = "types.example.com/v1beta1", "types.example.com/v1"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--kind=Thing", {"Thing": "a.example/v1"}),
        ("--kind=wdg", {"Widget": NEW}),
        ("--kind=widgets.types --version=v1beta1", {"Widget": OLD}),
        ("--kind=widgets.v1beta1.types.example.com", {"Widget": OLD}),
        (f"--group={OLD} --kind=things", {"Widget": OLD, "Thing": "a.example/v1"}),
        (f"--kind={NEW}/Widget --kind={OLD}/Widget", {"WidgetV1": NEW, "Widget": OLD}),
        ("--kind=wdg --version=v1beta1 --version=v1", {"WidgetV1beta1": OLD, "Widget": NEW}),
    ],
)
def test_kinds_and_versions_can_be_chosen_from_a_bundle(load, arguments, expected):
    assert kinds_in(load(generated(BUNDLE, *arguments.split()))) == expected


def test_choice_that_the_bundle_lacks_is_named():
    assert 'did you mean "Widget"' in run("-", "--kind=Widgte", input=BUNDLE).stderr
    assert "they have a.example/v1, " in run("-", "--group=a.example/v2", input=BUNDLE).stderr


def test_free_fields_beside_declared_ones_are_in_extra(load):
    open_ = {"x-kubernetes-preserve-unknown-fields": True}
    item = {"type": "object", "properties": {"extra": {"type": "string"}}}
    properties = {
        "spec": {**item, **open_},
        "items": {"type": "array", "items": item, **open_},
        "child": {**item, "x-kubernetes-embedded-resource": True},
    }
    cls = load(generated(crd_with(properties, **open_))).Thing
    data = {
        "spec": {"extra": "a", "b": 1},
        "items": [{"c": 2}],
        "child": {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}},
        "top": 3,
    }
    thing = ck.decoder(cls)(ck.encode(data))
    assert (thing.spec.extra, thing.spec.extra_, thing.extra) == ("a", {"b": 1}, {"top": 3})
    assert ck.to_dict(thing).items() >= data.items()


def test_pattern_that_takes_more_than_quantities_gives_no_quantity(load):
    size = {"x-kubernetes-int-or-string": True, "pattern": "^([0-9]+([KMGTPE]i|%)|auto)$"}
    cls = load(generated(crd_with({"size": size}))).Thing
    assert ck.decoder(cls)(b'{"size": "auto"}').size == "auto"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(yaml.safe_load(TEXT), indent="\t").encode("utf-16"),
        json.dumps({"kind": "List", "items": [yaml.safe_load(TEXT)]}).encode(),
        f"---\n---\nkind: Namespace\n---\n{TEXT}---\n{TEXT}".encode(),
        f"kind: A\nlabels: {{a: &x b, a: &x c}}\ndata: !!binary aGk=\n---\n{TEXT}".encode(),
        ('{"kind": "A"}' + json.dumps(yaml.safe_load(TEXT))).encode(),
        json.dumps(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinitionList",
                "items": [{"spec": yaml.safe_load(TEXT)["spec"]}],
            }
        ).encode(),
        "kind: A\n---\n".encode("utf-8-sig") + TEXT.encode("utf-8-sig"),
        TEXT.replace("  scope:", "  scope: Namespaced\n  scope:").encode(),
    ],
    ids=[
        *("bom", "utf-16-crlf", "json", "list", "bundle", "odd-neighbour", "json-in-a-row"),
        *("typed-list", "joined", "repeated-key"),
    ],
)
def test_file_reads_like_a_clean_one_however_it_was_saved(data):
    assert generated(data) == generated(TEXT)


def test_words_dates_and_merges_are_read_as_by_kubectl(load):
    fields = "{on: &a {type: string, enum: [=, 2025-01-01]}, 1: {<<: *a, enum: [x]}}"
    module = load(generated(crd_with("FIELDS").replace('"FIELDS"', fields)))
    schema = ck.crd(module.Thing)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert schema["properties"]["true"] == {"type": "string", "enum": ["=", "2025-01-01"]}
    assert schema["properties"]["1"] == {"type": "string", "enum": ["x"]}


def test_numbers_in_a_schema_are_read_as_by_kubectl(load):
    fields = "{a: {type: number, minimum: 1e-05, maximum: 1e6, default: 1e-05},"
    fields += " b: {type: string, default: 12:30}}"
    module = load(generated(crd_with("FIELDS").replace('"FIELDS"', fields)))
    schema = ck.crd(module.Thing)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    a, b = schema["properties"]["a"], schema["properties"]["b"]
    assert (a["minimum"], a["maximum"], a["default"], b["default"]) == (1e-5, 1e6, 1e-5, "12:30")


def test_any_property_name_survives_a_round_trip(load):
    names = [
        *("class", "None", "list", "str", "ck", "datetime", "Any", "self", "mro", "__init__"),
        *("_", "1st", "a-b", "a_b", "aB", "AB", "a.b", "é", "e", "ﬁ", "fi", "k8sIO", "a b"),
        *("api_version", "Kind", "x = __import__('os')", "ipv4IPs", "sha256sum", "x509", "A1B"),
    ]
    nested = {"type": "object", "properties": {"n": {"type": "array", "items": {"type": "string"}}}}
    cls = load(generated(crd_with(dict.fromkeys(names, nested)))).Thing
    values = {name: {"n": [name]} for name in names}
    assert ck.to_dict(ck.decoder(cls)(ck.encode(values))).items() >= values.items()


def test_object_with_a_name_that_no_field_can_have_becomes_a_dict(load):
    spec = {"type": "object", "properties": {'a"b': {"type": "string"}}}
    cls = load(generated(crd_with({"spec": spec}))).Thing
    assert ck.decoder(cls)(ck.encode({"spec": {'a"b': "c"}})).spec == {'a"b': "c"}


@pytest.mark.parametrize("kind", ["None", "Any", "my-kind", "list"])
def test_any_kind_name_becomes_a_class(load, kind):
    module = load(generated(crd_with({"spec": {"type": "array"}}, kind)))
    assert [each.kind for each in vars(module).values() if hasattr(each, "api_version")] == [kind]


def test_text_from_a_crd_never_becomes_code(load):
    rng = random.Random(6)
    pieces = ['"', '"""', "'''", "\\", "\n", "\r", "\x00", "\x1b", "\u2028", "\u202e", "\x0c", "#"]
    pieces += ["{x}", "\\N{", "é", "😀", " ", "import os", "coding: latin-1", ")", "Thing"]

    def shape(text):
        field = {"type": "string", "description": text, "enum": [text], "pattern": text}
        source = generated(crd_with({"a": field}, description=text))
        assert all(each.isprintable() for each in source.split("\n"))
        [schema] = ck.layout_of(load(source).Thing).members["a"].shape.extras
        assert (schema.enum, schema.pattern) == ([text], text)
        return [type(node) for node in ast.walk(ast.parse(source))]

    plain = shape("plain")
    for _ in range(60):
        before, after = ("".join(rng.choices(pieces, k=3)) for _ in range(2))
        assert shape(f"{before}word{after}") == plain


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
BAD_FILES = {
    "no CustomResourceDefinition in": "",
    "no Kubernetes object": "just words",
    "line 4 is indented with a tab": TEXT.replace("  name: w", "\tname: w"),
    "Markdown fence": f"```yaml\n{TEXT}```\n",
    "no-break space": TEXT.replace("apiVersion: a", "apiVersion:\xa0a"),
    'put "---" between objects': TEXT + TEXT,
    "not UTF-8": TEXT.encode("latin-1"),
    "must be apiextensions.k8s.io/v1": TEXT.replace("k8s.io/v1", "k8s.io/v1beta1"),
    "missing required field `plural`": TEXT.replace("plural: widgets, ", ""),
    '"Namespaced" or "Cluster"': TEXT.replace("Cluster", "cluster"),
    "not a valid group, version and kind": TEXT.replace("kind: Widget", "kind: A B"),
    "Widget.spec.weights[]: the type 'float'": TEXT.replace("number", "float"),
    "Widget.spec.replicas: Expected": TEXT.replace("minimum: 0", "minimum: low"),
    "cannot hold the number": TEXT.replace("minimum: 0", "minimum: .inf"),
    "defined differently": f"{TEXT}---\n{TEXT.replace('minimum: 0', 'minimum: 1')}",
    "which is not defined": crd_with({"a": {"$ref": "#/b"}}),
    "nest": "a: " + "[" * 50_000,
    "levels deep": "a: " + "[" * 201 + "]" * 201,
    "names no anchor that ends above": "&a [*a]",
    "1,000,000 values": BOMB,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file_gets_one_error_with_its_cause_and_writes_nothing(cause, tmp_path):
    result = run("-", "-o", tmp_path / "out.py", input=BAD_FILES[cause])
    assert result.exit_code == 1
    assert cause in result.stderr
    assert "standard input" in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_output_replaces_only_a_generated_file(tmp_path):
    output = tmp_path / "types" / "widgets.py"
    for arguments in ([WIDGET, "--all-optional"], [WIDGET.parent]):
        assert run(*arguments, "-o", output).exit_code == 0
    assert output.read_text(encoding="utf-8") == generated(TEXT)
    output.write_text("mine = 1\n")
    assert "was not generated" in run(WIDGET, "-o", output).stderr
    assert output.read_text() == "mine = 1\n"


def test_a_module_of_release_0_2_still_works_and_regenerating_it_names_what_goes(load, tmp_path):
    earlier = WIDGET.with_name("widget-0.2.0.txt").read_text(encoding="utf-8")
    module, spec = load(earlier), {"class": "small", "size": "1Ki", "peerIPs": [{"ip": "::1"}]}
    widget = ck.decoder(module.Widget)(ck.encode({"spec": spec}))
    assert widget.spec.peer_ips == [module.WidgetSpecPeerIPs(ip="::1")]
    assert ck.to_dict(widget)["spec"] == spec
    (output := tmp_path / "widgets.py").write_text(earlier, encoding="utf-8")
    assert "no longer has WidgetSpecPeerIPs" in run(WIDGET, "-o", output).stderr
    assert run(WIDGET, "-o", output).stderr == ""
    assert output.read_text(encoding="utf-8") == generated(TEXT)


def test_missing_file_and_wrong_usage_are_named(tmp_path):
    assert "No such file" in run(tmp_path / "absent.yaml").stderr
    assert "no YAML or JSON file" in run(tmp_path).stderr
    for arguments in ([], [WIDGET, "--group", "a"], [WIDGET, "--context", "a"]):
        assert run(*arguments).exit_code == 2
