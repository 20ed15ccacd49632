import enum
import importlib
import json
import pkgutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import pytest
from rich.pretty import pretty_repr

import controllerkit.objects as ck
from controllerkit import kinds
from controllerkit.errors import DecodeError
from controllerkit.kinds.authentication.v1 import TokenReviewSpec
from controllerkit.kinds.coordination.v1 import LeaseSpec
from controllerkit.kinds.core.v1 import Secret


class Color(enum.Enum):
    RED = "red"


class Port(ck.Struct):
    number: int
    tags: list[str] = []


class Spec(ck.Struct):
    secret_name: str = ""
    replicas: Annotated[int, ck.Schema(maximum=9)] = 0
    paused: bool = False
    args: list[str] = ["serve"]
    ports: list[Port] = []
    limit: int | None = 5
    pod_ip: str | None = ck.field(default=None, name="podIP")
    cpu: ck.Quantity | None = None
    color: Color | None = None
    mode: Literal["fast"] | None = None
    since: datetime | None = None
    extra: Any = None


class Status(ck.Struct):
    conditions: list[ck.Condition] = []


class App(ck.Resource, api_version="example.com/v1"):
    examples: ClassVar[list[str]] = ["a"]
    spec: Spec = Spec()
    status: Status | None = None


def read(spec):
    return ck.decoder(App)(json.dumps({"spec": spec}).encode()).spec


def test_only_none_is_left_out():
    app = App(spec=Spec(limit=None, pod_ip="1.2.3.4", extra={"kept": None}))
    assert ck.to_dict(app) == {
        "apiVersion": "example.com/v1",
        "kind": "App",
        "metadata": {},
        "spec": {
            "secretName": "",
            "replicas": 0,
            "paused": False,
            "args": ["serve"],
            "ports": [],
            "podIP": "1.2.3.4",
            "extra": {"kept": None},
        },
    }


def test_object_survives_encoding():
    spec = Spec(cpu=ck.Quantity("500m"), color=Color.RED, since=datetime.now(UTC))
    app = App(metadata=ck.ObjectMeta(name="a", namespace="b"), spec=spec)
    assert ck.decoder(App)(ck.encode(app)) == app


def test_instances_share_no_default():
    App().spec.args.append("changed")
    assert App().spec.args == ["serve"]
    assert App.examples == ["a"]


def test_fields_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        Port(80)


def test_to_dict_of_a_dict_is_a_json_shaped_copy():
    original = {"spec": {"ports": [Port(number=1)], "data": b"hi", "cpu": ck.Quantity(2)}}
    copy = ck.to_dict(original)
    assert copy == {"spec": {"ports": [{"number": 1, "tags": []}], "data": "aGk=", "cpu": "2"}}
    assert copy["spec"] is not original["spec"]


def test_times_are_written_in_utc_and_micro_times_with_six_decimals():
    noon = datetime(2025, 1, 2, 12, tzinfo=timezone(timedelta(hours=2)))
    assert ck.to_dict(Spec(since=noon))["since"] == "2025-01-02T10:00:00Z"
    assert ck.to_dict(LeaseSpec(renew_time=noon)) == {"renewTime": "2025-01-02T10:00:00.000000Z"}


@pytest.mark.parametrize(
    ("value", "cause"), [(datetime(2025, 1, 1), "time zone"), (float("nan"), "cannot hold")]
)
def test_value_that_would_be_written_wrongly_is_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        ck.to_dict(Spec(extra=value))


def test_reads_do_not_enforce_the_schema():
    assert read({"replicas": 99}).replicas == 99


def test_null_reads_as_the_default_unless_the_field_takes_none():
    spec = read({"args": None, "limit": None, "ports": [{"number": 1, "tags": None}]})
    assert (spec.args, spec.limit, spec.ports) == (["serve"], None, [Port(number=1)])


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"ports": [{"number": "hunter2"}]}, "$.spec.ports[0].number"),
        ({"ports": [{"number": None}]}, "$.spec.ports[0].number"),
        ({"args": None, "cpu": "hunter2"}, "$.spec.cpu"),
        ({"cpu": ["hunter2"]}, "$.spec.cpu"),
        ({"color": "hunter2"}, "$.spec.color"),
        ({"mode": "a - at `$hunter2`"}, "$.spec.mode"),
        ({"since": "hunter2"}, "$.spec.since"),
    ],
)
def test_misfit_names_the_path_and_never_the_value(spec, path):
    with pytest.raises(DecodeError) as caught:
        read(spec)
    assert f"`{path}`" in str(caught.value)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__suppress_context__


@pytest.mark.parametrize("kind", [App, "pods", ck.GVK("", "v1", "Pod")])
@pytest.mark.parametrize(
    "data",
    [b'{"x":' + b"[" * 10**6 + b"]" * 10**6 + b"}", b"{", b"[]", b'{"spec":{"args":["\xff"]}}'],
    ids=["deep", "cut", "array", "not-utf-8"],
)
def test_unreadable_data_is_a_decode_error(kind, data):
    with pytest.raises(DecodeError):
        ck.decoder(kind)(data)


def test_secrets_and_tokens_never_show_in_a_repr():
    class SlimSecret(ck.Resource, api_version="v1", kind="Secret"):
        data: dict[str, str]

    applied = {"kubectl.kubernetes.io/last-applied-configuration": "hunter2"}
    secret = Secret(
        metadata=ck.ObjectMeta(name="db", annotations=applied),
        data={"a": b"hunter2"},
        string_data={"b": "hunter2"},
    )
    for obj in (secret, SlimSecret(data={"a": "hunter2"}), TokenReviewSpec(token="hunter2")):
        assert "hunter2" not in f"{obj} {[obj]!r} {pretty_repr(obj)}"
    assert "name='db'" in repr(secret)


def test_class_keywords_have_defaults_and_are_inherited():
    class Policy(ck.Resource, api_version="example.com/v1", scope="Cluster"):
        pass

    class Slim(Policy):
        pass

    class Next(Policy, api_version="example.com/v2", kind="Policy"):
        pass

    assert ck.kind_info(Slim) == (("example.com", "v1", "Policy"), "policies", False)
    assert ck.kind_info(Next) == (("example.com", "v2", "Policy"), "policies", False)
    assert ck.kind_of(Slim()) is Slim


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"api_verison": "a.b/v1"}, 'did you mean "api_version"'),
        ({"plural": "things"}, "needs api_version"),
        ({"api_version": "example.com"}, "must look like"),
        ({"api_version": "a.b/v1", "scope": "cluster"}, "scope is"),
        ({"api_version": "a.b/v1", "short_names": "th"}, "takes a list"),
    ],
)
def test_wrong_class_keyword_fails_at_the_class_statement(keywords, cause):
    with pytest.raises((TypeError, ValueError), match=cause):

        class Thing(ck.Resource, **keywords):
            pass


@pytest.mark.parametrize("kind", [ck.Resource, Spec, App(), dict, None])
def test_what_is_no_kind_is_a_type_error(kind):
    with pytest.raises(TypeError, match="is not a kind"):
        ck.gvk_of(kind)


@pytest.mark.parametrize("function", [ck.Key.of, ck.kind_of, ck.metadata_of, ck.to_dict])
def test_class_given_for_an_object_is_named(function):
    with pytest.raises(TypeError, match="not the class App"):
        function(App)


def test_optional_fields_of_every_built_in_class_default_to_none():
    defaults = set()
    for found in pkgutil.walk_packages(kinds.__path__, f"{kinds.__name__}."):
        for cls in vars(importlib.import_module(found.name)).values():
            if isinstance(cls, type) and cls.__module__ == found.name:
                optional = (each for each in msgspec.structs.fields(cls) if not each.required)
                defaults |= {each.default for each in optional if each.name != "metadata"}
    assert defaults == {None}


def test_dict_knows_its_kind_key_and_metadata():
    obj = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "a", "uid": "1"}}
    assert ck.kind_of(obj) == ck.GVK("apps", "v1", "Deployment")
    assert ck.Key.of(obj) == ("", "a")
    assert ck.metadata_of(obj) == ck.ObjectMeta(name="a", uid="1")
    with pytest.raises(ValueError, match="apiVersion"):
        ck.kind_of({"metadata": {}})


@pytest.mark.parametrize("as_dict", [False, True])
def test_condition_keeps_its_transition_time_until_its_value_changes(as_dict):
    then = datetime(2020, 1, 1, tzinfo=UTC)
    status = Status(conditions=[ck.Condition(type="Up", status="True", last_transition_time=then)])
    status = ck.to_dict(status) if as_dict else status

    def conditions():
        return ck.decoder(Status)(ck.encode(status)).conditions

    ck.set_condition(status, "Up", True, "Fine", "é" * 20_000)
    ck.set_condition(status, "Other", None, "Waiting")
    first, second = conditions()
    assert (first.last_transition_time, first.reason, len(first.message)) == (then, "Fine", 16384)
    assert second.status == "Unknown"
    ck.set_condition(status, "Up", False, "Broken")
    assert conditions()[0].last_transition_time > then


def test_mypy_accepts_typed_kinds_and_catches_slips(tmp_path):
    program = """\
from typing import Annotated
import controllerkit.objects as ck
class Spec(ck.Struct):
    replicas: Annotated[int, ck.Schema(minimum=0)] = 1
    image: str
    pod_ip: str = ck.field(name="podIP")
class App(ck.Resource, api_version="example.com/v1", columns=[ck.Column("A", ".spec.image")]):
    spec: Spec
app = App(metadata=ck.ObjectMeta(name="a"), spec=Spec(image="b", pod_ip=""))
name: str = app.metadata.name
class Misspelt(ck.Resource, api_verison="example.com/v1"): ...  # wrong
class Scoped(ck.Resource, api_version="example.com/v1", scope="cluster"): ...  # wrong
Spec(image="b")  # wrong
Spec(image=1, pod_ip="")  # wrong
app.spec.imgae  # wrong
"""
    (tmp_path / "program.py").write_text(program)
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nmypy_path = {Path(ck.__file__).parents[2]}\n"
        # The top-level package would bring in every layer.
        "[mypy-controllerkit]\nfollow_imports = skip\n"
    )
    command = [sys.executable, "-m", "mypy", "--cache-dir=/dev/null", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    flagged = [line.split(": error")[0] for line in output.splitlines() if ": error" in line]
    wrong = [n for n, line in enumerate(program.splitlines(), 1) if line.endswith("# wrong")]
    assert flagged == [f"program.py:{number}" for number in wrong], output
