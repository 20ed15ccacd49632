"""The real kubectl is the reference: both read the same file, and must see the same values."""

import contextlib
import copy
import json
import random
import subprocess
import sys
import time
import traceback

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from kubernetes_asyncio.client import V1ConfigMap

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Container, Secret
from controllerkit.testing._assets import DEFAULT_VERSION, find_assets

HEAD = "apiVersion: example.com/v1\nkind: Thing\nmetadata: {name: a}\n"
JSON = '{"apiVersion": "example.com/v1", "kind": "Thing", "metadata": {"name": "a"}, "v": %s}'
WORDS = """
    y Y n N yes No NO yEs on On OFF oFF true True TRUE tRue false nil none = << 0 -0 +0 00 007 08
    0o17 0O17 0x1F 0X1f -0x1f +0b11 0b12 0x 1_000 _1 1_ 1__0 0_7 1.0 1.10 -1. .5 -.5 +.5e3 . .e1 ._5
    .5_5 .5_ 1e3 1e-05 1E+6 1e6 1e21 1e22 1e999 1e-999 1e 1.5e300 -0.0 12:30 1:2:3 190:20:30.15
    2025-01-01 2025-1-1T1:2:3Z 1.2.3 0.1 123456.7 1234567.8 0.00001234 16777217.0 3.4e39 1e-46 5Gi
    500m 9223372036854775807 -9223372036854775808 -9223372036854775809 1.2345678901234567e18
    123456789012345678901234567890 0xFFFFFFFFFFFFFFFFF 0777777777777777777777777 ١٢ é 😀 inf NaN -x
""".split()  # noqa: SIM905
ONLY_VALUES = ["~", "null", "Null", "NULL", "", "9223372036854775808", "18446744073709551616"]
ONLY_VALUES += ["!!binary aGk=", "!!binary 4oI=", "!!int '12'", "!!float 1", "!!bool yes", "!x 1"]
ONLY_VALUES += ["!!null ~", "! 12", "!!timestamp 2025-01-01", '"\\u00e9\\x41\\t"', "!!set {a}"]


@pytest.fixture
def like_kubectl(control_plane, tmp_path):
    # Older releases refuse some files that the newest reads.
    kubectl = find_assets(DEFAULT_VERSION, False, lambda: time.sleep(0.1)) / "kubectl"

    def compare(data=None, path=tmp_path / "file.yaml"):
        if data is not None:
            path.write_bytes(data.encode() if isinstance(data, str) else data)
        command = [kubectl, f"--kubeconfig={control_plane.kubeconfig}", "patch"]
        command += ["--local", "--type=merge", "-p", "{}", "-o", "jsonpath={@}{'\\n'}", "-f", path]
        done = subprocess.run(command, capture_output=True)
        assert done.returncode == 0, done.stderr
        theirs = [json.loads(line) for line in done.stdout.splitlines()]
        ours = ck.load_yaml(path, recursive=False)
        assert len(ours) == len(theirs) > 0
        for mine, reference in zip(ours, theirs, strict=True):
            assert typed(mine) == typed(reference)
        return ours

    return compare


def typed(value):
    """Tells 1 from 1.0 and from True. Go prints a large float without an exponent."""
    if isinstance(value, dict):
        return {key: typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [typed(each) for each in value]
    if type(value) is int and not -(2**63) < value < 2**63:
        value = float(value)
    return type(value), value


def test_every_odd_word_reads_as_in_kubectl_as_a_value_and_as_a_key(like_kubectl):
    values = [f"v: {word}" for word in WORDS + ONLY_VALUES]
    keys = [f"v:\n  {word}: x" for word in WORDS if word != "<<"]
    like_kubectl("\n---\n".join(HEAD + each for each in values + keys))


def random_document(chance):
    anchors, mappings = [], []

    def word():
        if chance.random() < 0.5:
            return chance.choice([each for each in WORDS if each != "<<"])
        return chance.choice("0123456789.+") + "".join(
            chance.choices("00112789._eExob+-", k=chance.randint(0, 6))
        )

    def node(indent):
        pad, roll = "\n" + " " * indent, chance.random()
        if roll < 0.1 and anchors:
            return "*" + chance.choice(anchors)
        if roll < 0.2:
            return chance.choice(ONLY_VALUES)
        if roll < 0.3:
            style = chance.choice(["|", "|-", "|+", ">", ">-"])
            return f"{style}{pad}{word()}{pad}{word()} # text\n"
        if roll < 0.65 or indent > 8:
            return chance.choice(["{}", "{}", "'{}'", '"{}"', "!!str {}", "{}\t# why"]).format(
                word()
            )
        if roll < 0.7:
            return f"[{word()}, {{k: {word()} }}]"
        if roll < 0.8:
            return "".join(f"{pad}- {node(indent + 2)}" for _ in range(chance.randint(1, 3)))
        # Keys that differ in YAML but not in JSON have no fixed winner, so each odd key is alone.
        entries = ""
        for key in [*chance.choices(["a", "b", "c", "<<"], k=3), word()]:
            if key != "<<":
                entries += f"{pad}{key}: {node(indent + 2)}"
            elif mappings:
                entries += f"{pad}<<: [*{chance.choice(mappings)}, *{chance.choice(mappings)}]"
        name = f"n{len(anchors)}"
        anchors.append(name)
        return f"&{name}{entries}"

    mappings += ["m1", "m2"]
    text = HEAD + "m1: &m1 {a: 1, b: 1}\nm2: &m2 {b: 2, c: 2}\n"
    return text + "".join(f"v{n}: {node(2)}\n" for n in range(4))


@pytest.mark.parametrize("seed", range(4))
def test_seeded_documents_read_as_in_kubectl(like_kubectl, seed):
    chance = random.Random(seed)
    like_kubectl("---\n".join(random_document(chance) for _ in range(150)))


FILES = {
    "bom": (HEAD + "v: é").encode("utf-8-sig"),
    "utf-16 and crlf": (HEAD + "v: |\n  é\n  b\n").replace("\n", "\r\n").encode("utf-16"),
    "joined": (HEAD + "---\n").encode("utf-8-sig") * 2,
    "no last line break": HEAD + "v: |\n  text",
    "empty documents": f"---\n# nothing\n---\n{HEAD}...\n--- # next\nnull\n---\n{HEAD}---",
    "an anchor name twice": HEAD + "a: &x 1\nb: *x\nc: &x [&x 2]\nd: *x",
    "a repeated key": HEAD + "v: {a: {b: 1}, a: {c: 2}}",
    "json in a row": JSON % "1.0" + JSON % "1e2" + "\n" + JSON % "-0",
    "json with escapes": (JSON % '"\\ud83d\\ude00 \\ud83d"').replace(" ", "\t", 3),
    "json with large numbers": JSON % "[9223372036854775808, 1e30, 0.1, 1.5e3]",
    "json between dashes": JSON % 1 + "\n---\n" + JSON % 2,
    "flow style": "{apiVersion: v1, kind: Thing, metadata: {name: a}, v: [on, 1,],}",
    "lists": yaml.safe_dump(
        {"apiVersion": "v1", "kind": "List", "items": [yaml.safe_load(HEAD)] * 2}
    ),
    "a typed list": "apiVersion: v1\nkind: PodList\nitems:\n- metadata: {name: a}",
    "an empty list": HEAD + "---\napiVersion: v1\nkind: List\nitems: []",
}


@pytest.mark.parametrize("name", FILES)
def test_file_reads_as_in_kubectl(like_kubectl, name):
    like_kubectl(FILES[name])


def test_folder_reads_as_in_kubectl(like_kubectl, tmp_path):
    (tmp_path / "inner.yaml").mkdir()
    for name in ("b.yml", "a.yaml", "C.json", ".d.yaml", "e.txt", "f.YAML", "inner.yaml/g.yaml"):
        (tmp_path / name).write_text(f"{HEAD}v: {name}")
    (tmp_path / "empty.yaml").touch()
    read = like_kubectl(path=tmp_path)
    assert [each["v"] for each in read] == [".d.yaml", "C.json", "a.yaml", "b.yml"]


@pytest.mark.parametrize("first", [HEAD, "---\n" + HEAD, JSON % 1 + "\n"])
def test_joined_files_need_no_separator_if_each_has_a_byte_order_mark(first):
    assert len(ck.load_yaml(first.encode("utf-8-sig") * 2)) == 2


def test_objects_are_plain_and_share_nothing():
    loaded = ck.load_yaml(HEAD + "a: &x {k: v}\nb: *x")
    loaded[0]["a"]["k"] = "changed"
    assert loaded[0]["b"] == {"k": "v"}
    assert type(loaded[0]) is dict
    assert copy.deepcopy(loaded) == ck.load_yaml(yaml.safe_dump_all(loaded))
    assert ck.load_yaml("# The template gave nothing.") == []


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (HEAD + 'v: "hunter2\n', 5, "not valid YAML"),
        (HEAD + "v:\n\ta: hunter2", 5, "indented with a tab"),
        (HEAD + "---\n\napiVersion: v1\nmetadata: {name: hunter2}", 6, 'no "kind"'),
        (HEAD + "---\nkind: A\nmetadata: {name: a}", 5, 'no "apiVersion"'),
        (HEAD.replace("name", "nam"), 1, 'Thing has no "metadata.name"'),
        (HEAD.replace("{name: a}", "a"), 1, 'Thing has no "metadata.name"'),
        (HEAD.replace("name: a", "name: 12"), 1, "put it in quotes"),
        ("kind: List\nitems:\n- hunter2", "1, item 1", "no Kubernetes object"),
        (HEAD + HEAD, 5, 'put "---" between objects'),
        (HEAD + "v: !!int hunter2", 4, "does not fit its YAML tag"),
        (HEAD + "v: !!binary hunter2", 4, "not base64"),
        (HEAD + "v: .inf", 4, "JSON cannot hold"),
        (HEAD + "~: hunter2", 4, "a key must be text"),
        (HEAD + "v: {{ .Values.hunter2 }}", 4, "a key must be text"),
        (HEAD + "v: &x 1\n---\nv: *x", 6, "names no anchor"),
        (HEAD + "<<: hunter2", 4, "merges a mapping"),
        (HEAD.encode() + b"v: hunter2\xe9", 4, "not valid UTF-8"),
        ("\n".join([JSON % 1, JSON % 2, JSON % "hunter2"]), 3, "not valid JSON"),
        ("\ufeff" + HEAD + "\ufeff" + HEAD + "v: [", 8, "not valid YAML"),
        (JSON % ("[" * 300 + "]" * 300), 1, "200 levels"),
        ("[" * 100_000, 1, "nest"),
        (BOMB, 19, "through its aliases"),
        (f"a: &a {'x' * 10**6}\nb: [{'*a, ' * 100}]", 2, "through its aliases"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_bad_file_is_named_with_its_line_and_never_quoted(tmp_path, content, line, cause):
    path = tmp_path / "bad.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ck.DecodeError, match=cause) as caught:
        ck.load_yaml(tmp_path)
    assert str(caught.value).startswith(f"{path}:{line}: ")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_missing_or_empty_folder_is_an_error(tmp_path):
    with pytest.raises(ck.ConfigError, match="absent: No such file"):
        ck.load_yaml(tmp_path / "absent")
    (tmp_path / "comments.yaml").write_text("# Nothing yet.\n")
    with pytest.raises(ck.ConfigError, match="holds no manifest"):
        ck.load_yaml(tmp_path)
    (tmp_path / "link.yaml").symlink_to("gone")
    with pytest.raises(ck.ConfigError, match=r"link\.yaml: No such file"):
        ck.load_yaml(tmp_path)
    with pytest.raises(ck.DecodeError, match="pass a Path"):
        ck.load_yaml(str(tmp_path))


@settings(max_examples=200, deadline=None, database=None)
@given(st.integers(0, 90), st.text("{}[]:,&*!|>-?#'\"<\\\n\ufeff a~0.", max_size=6), st.booleans())
def test_damaged_file_raises_nothing_but_a_decode_error(at, junk, as_json):
    text = JSON % "[1, 2]" if as_json else HEAD + "v: &a {b: [1, 2]}\nw: *a\n"
    with contextlib.suppress(ck.DecodeError):
        assert all(each["kind"] for each in ck.load_yaml(text[:at] + junk + text[at:]))


def test_from_dict_is_the_inverse_of_to_dict():
    [data] = ck.load_yaml("apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata: {k: v}")
    for kind in (ConfigMap, V1ConfigMap):
        obj = ck.from_dict(kind, data)
        assert (type(obj), obj.data, ck.to_dict(obj)) == (kind, {"k": "v"}, data)
    assert ck.from_dict(Container, {"name": "a"}) == Container(name="a")
    with pytest.raises(ck.DecodeError, match='no v1/Secret: its kind is "ConfigMap"'):
        ck.from_dict(Secret, data)
    with pytest.raises(ck.DecodeError, match=r"\$\.data"):
        ck.from_dict(ConfigMap, data | {"data": {"k": 1}})


def test_a_short_file_is_read_in_memory_that_fits_its_size(tmp_path):
    (manifest := tmp_path / "a.yaml").write_text(HEAD)
    (kubeconfig := tmp_path / "config").write_text("kind: Config\nusers: [\n")
    program = """
import pathlib, resource, sys, psutil, yaml, controllerkit as ck
limit = psutil.Process().memory_info().vms + 32 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(ck.load_yaml(pathlib.Path(sys.argv[1]))[0]["kind"])
try:
    ck.Client(kubeconfig=sys.argv[2]).namespace
except ck.ConfigError as error:
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", program, manifest, kubeconfig], text=True)
    assert said.startswith("Thing\n") and f"{kubeconfig} is malformed: line 3" in said
