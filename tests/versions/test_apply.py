"""Server-side apply removes what is no longer sent, whichever versions the managers use."""

import pytest

import controllerkit as ck

pytestmark = pytest.mark.usefixtures("converting")

HTTP = {"name": "http", "port": 80, "protocol": "TCP"}
TLS = {"name": "tls", "port": 443, "protocol": "TCP"}


async def someone_else_writes_through(client, version):
    await client.patch(version, "a", {"status": {"seen": "1"}}, subresource="status")


async def test_fields_go_that_are_dropped_through_the_old_version(kube_client, kind):
    labels = {"labels": {"a": "b"}}
    spec = {"replicas": 5, "args": ["-v"], "minutes": 2, "legacy": "x", "debug": "y"}
    await kube_client.apply(kind.v1(metadata=labels, **spec))
    await kube_client.patch(kind.V2, "a", {"spec": {"zone": "UTC"}}, field_manager="other")
    for dropped, then in (("replicas", 1), ("args", []), ("minutes", None), ("debug", None)):
        del spec[dropped]
        stored = (await kube_client.apply(kind.v1(metadata=labels, **spec)))["spec"]
        assert stored.get(dropped) == then
        assert stored.items() >= spec.items()
    assert (await kube_client.get(kind.New, "a")).spec.zone == "UTC"


async def test_fields_go_that_are_dropped_through_the_new_version(kube_client, kind):
    spec = {"zone": "UTC", "owner": "me", "policy": "Forbid", "replicas": 5}
    ports = [HTTP | {"weight": 1}, TLS | {"weight": 2}]
    await kube_client.apply(kind.v2(ports=ports, **spec))
    await someone_else_writes_through(kube_client, kind.V1)
    for dropped, then in (("zone", None), ("policy", "Allow"), ("replicas", 1)):
        del spec[dropped]
        stored = await kube_client.apply(kind.v2(ports=ports, **spec))
        assert stored["spec"].get(dropped) == then
        assert stored["spec"].items() >= (spec | {"ports": ports}).items()
    for ports in ([HTTP, TLS | {"weight": 2}], [HTTP]):
        stored = await kube_client.apply(kind.v2(ports=ports, **spec))
        assert stored["spec"]["ports"] == ports
    assert "annotations" not in stored["metadata"]


@pytest.mark.parametrize("with_others", [False, True])
async def test_a_manifest_moves_to_the_new_version(kube_client, kind, with_others):
    labels = {"labels": {"a": "b"}}
    await kube_client.apply(kind.v1(metadata=labels, replicas=5, minutes=2))
    if with_others:
        await kube_client.patch(kind.V1, "a", {"spec": {"args": ["-v"]}}, field_manager="other")
        await someone_else_writes_through(kube_client, kind.V2)
    stored = await kube_client.apply(kind.v2(metadata=labels, images=["zip", "gz"], zone="UTC"))
    assert {"args": []} | stored["spec"] | {"ports": []} == {
        **kind.v2(images=["zip", "gz"], zone="UTC", replicas=1, policy="Allow", ports=[])["spec"],
        "args": ["-v"] if with_others else [],
    }
    assert "annotations" not in stored["metadata"]


async def test_an_apply_that_changes_nothing_stores_nothing(kube_client, kind):
    await kube_client.apply(kind.v1(legacy="x"))
    await kube_client.patch(kind.V2, "a", {"spec": {"zone": "UTC"}}, field_manager="other")
    before = await kube_client.get(kind.V1, "a")
    assert await kube_client.apply(kind.v1(legacy="x")) == before


async def test_managers_of_different_versions_still_conflict(kube_client, kind):
    await kube_client.apply(kind.v2(replicas=2), field_manager="new")
    with pytest.raises(ck.FieldConflict, match="images"):
        await kube_client.apply(kind.v1(image="zip"), field_manager="old")


async def test_a_missing_required_field_is_refused_and_not_invented(kube_client, kind):
    await kube_client.apply(kind.v1())
    with pytest.raises(ck.Invalid, match=r"ports\[0\].port: Required"):
        await kube_client.apply(kind.v2(ports=[{"name": "http"}]))
