from typing import Annotated

import pytest

import controllerkit as ck
from controllerkit.testing import install
from tests.apply.support import edit, owners, put, service, stored, workload
from tests.support import eventually

CONTAINER = "/spec/template/spec/containers/0"
HTTP = {"httpGet": {"port": 80}}
FROM_FIELD = {"fieldRef": {"fieldPath": "metadata.name"}}


def replace(path, value):
    return [{"op": "add", "path": path, "value": value}]


def web(container=None, **spec):
    return workload(container=container, **spec)


def with_volume(**source):
    obj = web()
    obj["spec"]["template"]["spec"]["volumes"] = [{"name": "data", **source}]
    return obj


# What we apply, what someone then does, what we apply next (if not the same), and what must go.
CASES = {
    "edited port": (
        service(),
        replace("/spec/ports/0/port", 81),
        None,
        "spec.ports[port=81,protocol=TCP]",
    ),
    "edited port without a name": (
        service([{"port": 80}]),
        replace("/spec/ports/0/port", 81),
        None,
        "spec.ports[port=81,protocol=TCP]",
    ),
    "edited container port": (
        web({"ports": [{"name": "http", "containerPort": 80}]}),
        replace(f"{CONTAINER}/ports/0/containerPort", 81),
        None,
        "containers[name=web].ports[containerPort=81,protocol=TCP]",
    ),
    "defaulted strategy": (
        web(),
        None,
        web(strategy={"type": "Recreate"}),
        "spec.strategy.rollingUpdate",
    ),
    "other probe": (
        web({"livenessProbe": HTTP}),
        replace(f"{CONTAINER}/livenessProbe", {"tcpSocket": {"port": 80}, "periodSeconds": 7}),
        None,
        "livenessProbe.tcpSocket",
    ),
    "earlier probe": (
        web({"livenessProbe": HTTP}),
        replace(f"{CONTAINER}/livenessProbe", {"exec": {"command": ["true"]}}),
        None,
        "livenessProbe.exec",
    ),
    "value became a reference": (
        web({"env": [{"name": "A", "value": "1"}]}),
        replace(f"{CONTAINER}/env", [{"name": "A", "valueFrom": FROM_FIELD}]),
        None,
        "env[name=A].valueFrom",
    ),
    "reference became a value": (
        web({"env": [{"name": "A", "valueFrom": FROM_FIELD}]}),
        replace(f"{CONTAINER}/env", [{"name": "A", "value": "1"}]),
        None,
        "env[name=A].value",
    ),
    "other volume": (
        with_volume(configMap={"name": "x"}),
        replace("/spec/template/spec/volumes", [{"name": "data", "emptyDir": {}}]),
        None,
        "volumes[name=data].emptyDir",
    ),
    "one of several limits": (
        web(),
        replace(f"{CONTAINER}/resources", {"limits": {"cpu": "1", "memory": "1Gi"}}),
        web({"resources": {"requests": {"cpu": "2"}}}),
        "resources.limits.cpu",
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_only_the_left_over_field_goes(kube_client, case):
    first, patch, second, gone = CASES[case]
    second = second or first
    await put(kube_client, first)
    if patch:
        await edit(kube_client, first, patch)
    foreign = {"metadata": {"labels": {"foreign": "yes"}}}
    if first["kind"] == "Deployment":
        containers = [{"name": "web"}, {"name": "sidecar", "image": "sidecar:1"}]
        foreign["spec"] = {"replicas": 0, "template": {"spec": {"containers": containers}}}
    before = await edit(kube_client, first, foreign, "mesh")
    with pytest.raises(ck.Invalid):
        await kube_client.apply(second, force=True)

    planned = await put(kube_client, second, dry_run=True)
    assert owners(await stored(kube_client, first)) == owners(before)
    result = await put(kube_client, second)

    assert (result.action, result.removed) == (planned.action, planned.removed)
    assert [path.endswith(gone) for path in result.removed] == [True], result.removed
    after = await stored(kube_client, first)
    assert after["metadata"]["labels"] == {"foreign": "yes"}
    assert owners(after)["mesh", "Update"] == owners(before)["mesh", "Update"]
    assert (await kube_client.apply(second))["spec"] == after["spec"]

    async def is_settled():
        return (await put(kube_client, second)).action == "unchanged"

    await eventually(is_settled)  # A Deployment's controller annotates it meanwhile.


async def test_a_port_that_someone_added_stays_when_an_edited_one_goes(kube_client):
    await put(kube_client, service())
    ports = [{"name": "metrics", "port": 90}, {"name": "http", "port": 81}]
    await edit(kube_client, service(), replace("/spec/ports", ports))
    await put(kube_client, service())
    ports = (await stored(kube_client, service()))["spec"]["ports"]
    assert {port["name"]: port["port"] for port in ports} == {"http": 80, "metrics": 90}


class Source(ck.Struct):
    git: str | None = None
    bucket: str | None = None
    note: str | None = None
    replicas: int | None = None


class Mirror(ck.Resource, api_version="apply.tests.example.com/v1"):
    spec: Annotated[Source, ck.Schema(rules=["has(self.git) != has(self.bucket)"])]


async def test_a_rule_of_a_custom_resource_is_met_again(kube_client):
    await install(kube_client, Mirror)
    mirror = ck.to_dict(Mirror(metadata=ck.ObjectMeta(name="x"), spec=Source(git="a")))
    await put(kube_client, mirror)
    theirs = {"git": None, "bucket": "b", "note": "kept", "replicas": 3}
    await edit(kube_client, mirror, {"spec": theirs})
    assert (await put(kube_client, mirror)).removed == ("spec.bucket",)
    assert (await stored(kube_client, mirror))["spec"] == {
        "git": "a",
        "note": "kept",
        "replicas": 3,
    }


@pytest.mark.parametrize("terms", [{}, {"recreate": "Background"}, {"take_over": ["someone"]}])
async def test_apply_that_is_invalid_by_itself_changes_nothing(kube_client, terms):
    await put(kube_client, service())
    before = await edit(kube_client, service(), replace("/spec/ports/0/port", 81))
    with pytest.raises(ck.Invalid, match="sessionAffinity"):
        await put(kube_client, service(sessionAffinity="Nonsense"), **terms)
    assert await stored(kube_client, before) == before


async def test_a_sidecar_is_not_removed_to_make_an_apply_valid(kube_client):
    await put(kube_client, with_volume(emptyDir={}))
    mounts = [{"name": "data", "mountPath": "/data"}]
    sidecar = {"name": "sidecar", "image": "sidecar:1", "volumeMounts": mounts}
    before = await edit(
        kube_client, web(), {"spec": {"template": {"spec": {"containers": [sidecar]}}}}
    )
    with pytest.raises(ck.Invalid, match="volumeMounts"):
        await put(kube_client, web())
    after = await stored(kube_client, before)
    assert (after["spec"], owners(after)) == (before["spec"], owners(before))


async def test_fields_get_their_owners_back_if_the_repaired_apply_is_refused(kube_client):
    class RefuseAfterClaim:
        claimed = False

        def before_write(self, write):
            if write.verb == "apply" and self.claimed:
                raise ck.Forbidden("refused", 403)

        def after_failure(self, write, may_have_landed):
            pass

        async def after_write(self, write, reply):
            self.claimed = True

    await put(kube_client, service())
    before = await edit(kube_client, service(), replace("/spec/ports/0/port", 81))
    with pytest.raises(ck.Forbidden):
        await put(kube_client.view(hooks=RefuseAfterClaim()), service())
    after = await stored(kube_client, before)
    assert after["metadata"]["resourceVersion"] != before["metadata"]["resourceVersion"]
    assert (after["spec"], owners(after)) == (before["spec"], owners(before))
