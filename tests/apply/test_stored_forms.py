"""Without any memory, as after a restart, an apply is skipped only if it would change nothing."""

import itertools

import pytest

from controllerkit.apply import Desired, entry_of
from controllerkit.apply.field_sets import ABSENT, copied
from controllerkit.apply.unchanged import looks_applied
from controllerkit.objects import Key, kind_of
from tests.apply.support import edit, put, workload

POD, WEB = "spec.template.spec.", "spec.template.spec.containers.0."
NAME = {"fieldPath": "metadata.name"}
CLAIM = {
    "metadata": {"name": "data"},
    "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1024Mi"}}},
}
POLICY = {
    "apiVersion": "networking.k8s.io/v1",
    "kind": "NetworkPolicy",
    "metadata": {"name": "web"},
    "spec": {"podSelector": {}, "policyTypes": ["Ingress"]},
}
DEPLOYMENT = workload(paused=True)


def variable(**fields):
    return [{"name": "A", **fields}]


# An object, a path in it, and the values to try there.
FIELDS = [
    (DEPLOYMENT, "metadata.annotations", [{}, {"a": "b"}, {"a": ""}]),
    (DEPLOYMENT, "spec.minReadySeconds", [None, 0, 1]),
    (DEPLOYMENT, POD + "initContainers", [None, [], [{"name": "init", "image": "init:1"}]]),
    (DEPLOYMENT, POD + "tolerations", [None, [], [{"key": "a", "value": ""}], [{"key": "b"}]]),
    (DEPLOYMENT, POD + "nodeSelector", [None, {}, {"a": "b"}, {"a": "b", "c": ""}]),
    (DEPLOYMENT, POD + "hostNetwork", [None, False, True]),
    (DEPLOYMENT, POD + "automountServiceAccountToken", [None, False, True]),
    (DEPLOYMENT, POD + "affinity", [None, {}]),
    (DEPLOYMENT, WEB + "args", [None, [], ["a"], [""]]),
    (DEPLOYMENT, WEB + "resources", [None, {}, {"limits": {}}, {"limits": {"cpu": "0.5"}}]),
    (DEPLOYMENT, WEB + "securityContext", [None, {}, {"runAsUser": 0}, {"runAsUser": None}]),
    (
        DEPLOYMENT,
        WEB + "env",
        [[], variable(value=""), variable(value="a"), variable(valueFrom={"fieldRef": NAME})],
    ),
    (
        POLICY,
        "spec.ingress",
        [
            [],
            [{}],
            [{"ports": [{"port": 53}]}],
            [{"ports": [{"port": 53, "protocol": "UDP"}]}],
            [{"from": [{"podSelector": {}}]}],
            [{"from": [{"podSelector": {}, "namespaceSelector": {}}]}],
            [{"from": [{"podSelector": {}, "namespaceSelector": None}]}],
        ],
    ),
]


def with_value(obj, path, value):
    obj = holder = copied(obj)
    *steps, name = path.split(".")
    for step in steps:
        holder = holder[int(step) if step.isdigit() else step]
    if value is not ABSENT:
        holder[name] = value
    return obj


async def is_skipped(client, obj):
    resource, manager = await client.resolve(kind_of(obj)), client.raw.field_manager
    key = Key(client.namespace, "web")
    live = entry_of(await client.raw.get(resource, key), manager)
    return looks_applied(Desired(obj, resource, key, made_by=manager), live, manager)


def content(obj):
    annotations = obj["metadata"].get("annotations", {})
    return obj["spec"], {name: value for name, value in annotations.items() if "/" not in name}


@pytest.mark.parametrize(("base", "path", "values"), FIELDS, ids=[each[1] for each in FIELDS])
async def test_a_repeat_is_skipped_and_a_change_never_is(kube_client, base, path, values):
    for first, second in itertools.product([ABSENT, *values], repeat=2):
        before = content(await kube_client.apply(with_value(base, path, first), force=True))
        obj = with_value(base, path, second)
        if await is_skipped(kube_client, obj):
            after = content(await kube_client.apply(obj, force=True, dry_run=True))
            assert after == before, (first, second)
        else:
            assert first is not second


async def test_the_defaults_of_a_claim_template_need_no_apply(kube_client):
    obj = workload("StatefulSet", replicas=0, volumeClaimTemplates=[CLAIM])
    await put(kube_client, obj)
    assert await is_skipped(kube_client, obj)


@pytest.mark.parametrize(
    ("path", "empty", "theirs", "stays"),
    [
        ("metadata.annotations", {}, {"a": "b"}, True),
        (POD + "initContainers", [], [{"name": "proxy", "image": "proxy:1"}], True),
        (POD + "tolerations", [], [{"key": "a"}], False),
        (POD + "nodeSelector", {}, {"a": "b"}, False),
    ],
)
async def test_an_empty_field_that_another_writer_fills(kube_client, path, empty, theirs, stays):
    obj = with_value(DEPLOYMENT, path, empty)
    await put(kube_client, obj)
    before = content(await edit(kube_client, obj, with_value(DEPLOYMENT, path, theirs)))
    assert await is_skipped(kube_client, obj) == stays
    assert (content(await kube_client.apply(obj, force=True)) == before) == stays
