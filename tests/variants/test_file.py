import codecs
import contextlib
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controllerkit.variants import Provisioner, VariantError
from controllerkit.variants._file import parse

HEAD = "experiment: cpu\nvariant: more\ntarget: {namespace: shop, name: checkout}\n"
WEB = HEAD + "changes:\n  containers:\n    web:\n      "
CLEAN = WEB + 'env: {CACHE: "on", NOTE: "é"}\n      resources: {limits: {cpu: "2"}}\n'


def refusal(text, allow=None):
    with pytest.raises(VariantError) as caught:
        parse(text, "v.yaml", allow)
    return str(caught.value)


@pytest.mark.parametrize(
    "written",
    [
        CLEAN.encode(),
        "\ufeff" + CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  # why\n"),
        CLEAN.replace('"', ""),
        CLEAN.replace('"on"', "!!str on"),
        "---\n" + CLEAN,
        "# note\n---\n" + CLEAN + "...\n",
        CLEAN + "---\n",
        CLEAN.rstrip(),
        CLEAN.replace("cpu\n", "&cpu cpu\n").replace("{cpu:", "{*cpu :"),
        CLEAN.replace('CACHE: "on"', "<<: [{CACHE: on, NOTE: lost}, {CACHE: lost}]"),
    ],
    ids=lambda _: "",
)
def test_files_as_people_write_them_read_like_a_clean_one(written):
    assert parse(written, "v.yaml") == parse(CLEAN, "v.yaml")


@pytest.mark.parametrize(
    "typed", ["on", "No", "8080", "1.10", "0755", "1e3", "22:30", "2024-01-01"]
)
def test_unquoted_values_are_kept_as_typed(typed):
    web = parse(f"{WEB}env:\n        A: {typed}\n      args:\n      - {typed}", "f").containers[
        "web"
    ]
    assert (web.env, web.args) == ({"A": typed}, [typed])


def test_only_an_unquoted_null_removes_a_variable():
    web = parse(WEB + 'env: {A: null, B: "null", C: ""}', "f").containers["web"]
    assert web.env == {"A": None, "B": "null", "C": ""}


def test_containers_share_changes_through_anchors():
    text = HEAD + "changes:\n containers:\n  a: &a {image: x, args: [y]}\n  b: {<<: *a, image: z}"
    b = parse(text, "f").containers["b"]
    assert (b.image, b.args) == ("z", ["y"])


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "the file is empty"),
        ("# nothing\n---\n", 1, "the file is empty"),
        ("- a", 1, "expected a mapping, found a list"),
        ("experiment: a\nvariant: b", 1, 'the key "target" is missing'),
        (HEAD + "trafic: shared", 4, 'unknown key "trafic"; did you mean "traffic"?'),
        (HEAD + "traffic: share", 4, 'did you mean "shared"?'),
        (HEAD + "variant: again", 4, 'duplicate key "variant", first on line 2'),
        (HEAD + "changes:\n  labels:\n    version:", 6, "or null to remove the label"),
        (HEAD + "changes:\n  labels:\n    version: a b", 6, "a b"),
        (HEAD + "changes:\n  labels:\n    a,b: null", 6, "a,b"),
        (HEAD + "changes: {labels: {helm.sh/chart: a}}", 4, "which tool owns"),
        (HEAD + "changes: {labels: {controllerkit.dev/variant: null}}", 4, "which tool owns"),
        (HEAD + "allow: image", 4, "allow: expected a list, found text"),
        (HEAD + "allow:\n- env\n- images", 6, 'did you mean "image"?'),
        (HEAD + "changes:\n  replicas: two", 5, "changes.replicas: expected a whole number"),
        (HEAD + "changes:\n  replicas: -1", 5, "expected a whole number"),
        (HEAD + "changes:\n  replicas: true", 5, "expected a whole number"),
        (HEAD + "changes:\n\treplicas: 1", 5, "indent with spaces"),
        ("```yaml\n" + HEAD + "```", 1, "Markdown fence"),
        (HEAD.replace(": ", ":\xa0", 1), 1, "no-break space"),
        (HEAD + "changes:\n  replicas:\xa01", 4, "no-break space"),
        (HEAD + "changes: *missing", 4, "names no anchor"),
        (HEAD + "changes: &self {containers: *self}", 4, "names no anchor"),
        (HEAD + "changes: !!python/object:os.system {}", 4, "is not supported"),
        (HEAD + "changes: " + "[" * 100_000, 4, "nest"),
        (HEAD + "changes: " + "[" * 40 + "]" * 40, 4, "nested more than 32"),
        (HEAD + "? [a]\n: b", 4, "a key must be text"),
        (HEAD + "changes: {<<: 3}", 4, "<< merges a mapping"),
        (HEAD + "---\n" + HEAD, 5, "a second document"),
        (HEAD + "traffic: \x00", 4, "not valid YAML"),
        (HEAD + "traffic: \ud800", 4, "not valid UTF-8"),
        (HEAD.encode() + b"# caf\xe9", 4, "not valid UTF-8"),
        (HEAD + '"\\e[2J": 1', 4, 'unknown key "\\x1b[2J"'),
        (HEAD.replace("more", '""'), 2, "expected a name"),
        (HEAD.replace("name: checkout", "name: a/b"), 3, "target.name"),
        (HEAD.replace("shop", "../x"), 3, "target.namespace"),
        (HEAD.replace("name: checkout", 'labels: ""'), 3, "would select every Deployment"),
        (HEAD.replace("name: checkout", 'labels: "a in b"'), 3, "invalid label selector"),
        (HEAD.replace("checkout", "a, labels: a=b"), 3, 'either "name" or "labels"'),
        (WEB + "imgae: x", 7, 'changes.containers.web: unknown key "imgae"; did you mean "image"'),
        (WEB + "image:", 7, "expected text, found nothing"),
        (WEB + "image: a b", 7, "not an image reference"),
        (WEB + "command: sh -c x", 7, "expected a list"),
        (WEB + "env: [A]", 7, "env: expected a mapping, found a list"),
        (WEB + "env: {A: }", 7, 'write "" for an empty one'),
        (WEB + "env: {A=1}", 7, "write NAME: value"),
        (WEB + "resources: {limit: {}}", 7, 'did you mean "limits"?'),
        (WEB + "resources: {limits: {memroy: 1}}", 7, 'did you mean "memory"?'),
        (WEB + "resources:\n        limits:\n          memory: 1GB", 9, '"1GB" is not a quantity'),
        (WEB + "resources: {limits: {cpu: -1}}", 7, "is negative"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_bad_input_gives_the_file_the_line_and_the_cause(text, line, cause):
    message = refusal(text)
    assert message.startswith(f"v.yaml:{line}: ")
    assert cause in message
    assert message.isprintable()


def test_a_syntax_error_does_not_quote_the_line():
    assert "hunter2" not in refusal(WEB + 'env: {PASSWORD: "hunter2}')


def test_a_file_over_1_mb_is_refused():
    assert "over 1 MB" in refusal(HEAD + "#" * 2**20)
    assert parse(HEAD + "#" * (2**20 - len(HEAD)), "f").variant == "more"


@pytest.mark.parametrize("shape", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_that_expand_past_1_mb_are_refused(shape):
    levels = [f"a{n + 1}: &a{n + 1} " + shape.format(f"*a{n}, " * 9) for n in range(20)]
    assert "through its aliases" in refusal("\n".join(["a0: &a0 {k: v}", *levels]))


@pytest.mark.parametrize(
    ("text", "field"),
    [
        (HEAD + "changes: {replicas: 2}", "replicas"),
        (HEAD + "changes: {labels: {version: null}}", "labels"),
        (WEB + "image: x", "image"),
        (WEB + "env: {A: b}", "env"),
        (WEB + "resources: {limits: {cpu: 1}}", "resources"),
        (WEB + "command: [x]", "command"),
        (WEB + "args: null", "args"),
    ],
    ids=lambda value: value[-9:],
)
def test_a_change_needs_both_the_file_and_the_caller_to_allow_it(text, field):
    allowing = f"{text}\nallow: [{field}]"
    assert parse(allowing, "f", [field]) == parse(text, "f")
    assert f"{field}: changing {field} is not allowed; the file's" in refusal(f"{text}\nallow: []")
    assert f"{field}: changing {field} is not allowed; the caller" in refusal(allowing, [])


def test_a_misspelt_allowlist_is_the_callers_error():
    with pytest.raises(ValueError, match='did you mean "image"'):
        parse(HEAD, "f", ["imag"])


@settings(max_examples=200, deadline=None, database=None)
@given(
    st.integers(0, len(CLEAN)), st.integers(0, 8), st.text("{}[]:,&*!|>-?#'\"<\\\n a~", max_size=5)
)
def test_a_damaged_file_raises_nothing_but_a_variant_error(at, cut, junk):
    with contextlib.suppress(VariantError):
        assert parse(CLEAN[:at] + junk + CLEAN[at + cut :], "f").experiment


def test_an_open_file_is_named_and_read_no_further_than_the_limit():
    file = io.BytesIO(b"#" * 2**21)
    file.name = "<stdin>"
    with pytest.raises(VariantError, match="<stdin>:1: the file is over 1 MB"):
        Provisioner.from_file(file, None)
    assert file.tell() == 2**20 + 1
