"""The apply of `rehearse` and `plan` needs no schema, and must still agree with a server."""

import random

import pytest

import controllerkit as ck
from controllerkit.testing import rehearse

KIND = "v1/PodTemplate"


def random_template(rng):
    def some(names):
        return [name for name in names if rng.random() < 0.6]

    def container(name):
        env = [{"name": each, "value": rng.choice("12")} for each in some("ABC")]
        return {"name": name, "image": "i", "args": some("pq") or ["r"], "env": env}

    labels = {name: rng.choice("12") for name in some("abc")}
    spec = {"containers": [container(name) for name in ["x", *some("y")]]}
    metadata = {"name": "shared", "labels": labels, "finalizers": some(["a.io/a", "a.io/b"])}
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata} | {
        "template": {"spec": spec}
    }


def essence(obj):
    """Without the server's defaults, and whatever the order."""
    containers = {
        each["name"]: (each["image"], each.get("args"), env)
        for each in obj["template"]["spec"]["containers"]
        for env in [{variable["name"]: variable.get("value") for variable in each.get("env", ())}]
    }
    metadata = obj["metadata"]
    return metadata.get("labels") or {}, set(metadata.get("finalizers", ())), containers


async def story(client, seed):
    rng, told = random.Random(seed), []
    for _ in range(12):
        writer = client.view(field_manager=rng.choice(["one", "two"]))
        try:
            if told and rng.random() < 0.2:
                patch = {"metadata": {"labels": {rng.choice("abc"): rng.choice(["3", None])}}}
                stored = await writer.patch(KIND, "shared", patch)
            else:
                stored = await writer.apply(random_template(rng), force=rng.random() < 0.7)
        except ck.FieldConflict:
            told.append("conflict")
        else:
            told.append(essence(stored))
    await client.patch(KIND, "shared", {"metadata": {"finalizers": None}})
    return told


@pytest.mark.parametrize("seed", range(6))
async def test_two_managers_share_an_object_as_on_a_server(kube_client, seed):
    rehearsed = []

    async def reconcile(key, ctx):
        rehearsed.extend(await story(ctx.client, seed))

    await rehearse(ck.Reconciler("story", reconcile), "once")
    assert rehearsed == await story(kube_client, seed)
