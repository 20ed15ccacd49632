from typing import Any

import pytest
from kubernetes_asyncio.client import V1NetworkPolicy, V1Pod

import controllerkit as ck
from controllerkit.kinds.core.v1 import Pod
from controllerkit.kinds.networking.v1 import NetworkPolicy


def pod(**metadata):
    container = {"name": "a", "securityContext": {"runAsNonroot": True}}
    return {"metadata": {"name": "a", **metadata}, "spec": {"containers": [container]}}


@pytest.mark.parametrize("kind", [Pod, V1Pod])
def test_a_misspelt_key_is_named_with_its_path_and_the_nearest_one(kind):
    path = r"\$\.spec\.containers\[0\]\.securityContext\.runAsNonroot"
    with pytest.raises(ck.DecodeError, match=f'`{path}`; did you mean "runAsNonRoot"'):
        ck.from_dict(kind, pod())


@pytest.mark.parametrize("kind", [NetworkPolicy, V1NetworkPolicy])
def test_a_python_name_is_no_key(kind):
    with pytest.raises(ck.DecodeError, match='did you mean "from"'):
        ck.from_dict(kind, {"spec": {"ingress": [{"from_": []}]}})


@pytest.mark.parametrize("kind", [Pod, V1Pod])
def test_unknown_keys_are_dropped_on_request_and_from_what_a_server_sent(kind):
    for obj in (ck.from_dict(kind, pod(), strict=False), ck.from_dict(kind, pod(uid="1"))):
        assert ck.to_dict(obj)["spec"]["containers"] == [{"name": "a", "securityContext": {}}]


class Cron(ck.Struct, tag="cron"):
    schedule: str = ""


class Once(ck.Struct, tag="once"):
    delay: int = 0


class Open(ck.Struct):
    when: Cron | Once | None = None
    extra: dict[str, Any] = ck.field(default_factory=dict, inline=True)


class Limits(ck.Struct):
    max_running: int = 1
    teams: dict[str, list[Open]] = {}
    free: Any = None


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"max_running": 8}, r'`\$.max_running`; did you mean "maxRunning"'),
        ({"a": 1, "b": None}, r"`\$.a`.*`\$.b`"),
        ({"teams": {"x": [{"when": {"type": "once", "schedule": ""}}]}}, r"x\[0\].when.schedule`"),
        ({"\x1b": 1}, r"\\x1b"),
    ],
)
def test_each_unknown_key_is_found_in_maps_lists_and_variants(data, cause):
    with pytest.raises(ck.DecodeError, match=cause):
        ck.from_dict(Limits, data)


def test_what_takes_any_key_still_does():
    item = {"when": {"type": "once", "delay": 1}, "other": 1}
    data = {"maxRunning": 1, "teams": {"x": [item]}, "free": {"a": 1}}
    assert ck.to_dict(ck.from_dict(Limits, data)) == data
