import copy
import uuid
from datetime import UTC, date, datetime
from typing import Annotated, Any

import pytest

import controllerkit.objects as ck
from controllerkit.errors import DecodeError, Invalid
from controllerkit.kinds.certificates.v1 import CertificateSigningRequestSpec
from controllerkit.kinds.policy.v1 import PodDisruptionBudget
from controllerkit.testing import install

NUMBER = r"(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))"
LOOSE_QUANTITY = ck.Schema(pattern=f"^{NUMBER}(([KMGTPE]i)|[numkMGTPE]|([eE]{NUMBER}))?$")


class Values(ck.Struct):
    time: datetime | None = None
    times: dict[str, list[datetime]] | None = None
    day: date | None = None
    id: uuid.UUID | None = None
    data: bytes | None = None
    count: int | None = None
    port: int | str | None = None
    size: Annotated[ck.Quantity, LOOSE_QUANTITY] | None = None


class Plugin(ck.Struct):
    name: str
    extra: dict[str, Any] = ck.field(default_factory=dict, inline=True)


class Odd(ck.Resource, api_version="stored.example.com/v1"):
    spec: Values | None = None
    plugins: dict[str, list[Plugin]] | None = None


def moment(*parts):
    return datetime(2031, 3, *parts, tzinfo=UTC)


STORED = [
    ("time", "2031-03-04T05:06:07,5Z", moment(4, 5, 6, 7, 500000)),
    ("time", "2031-03-04t05:06:07x25z", moment(4, 5, 6, 7, 250000)),
    ("time", "2031-03-04T05:06:07+25:61", moment(3, 3, 5, 7)),
    ("time", "2031-03-04T05:06:07-24:00", moment(5, 5, 6, 7)),
    ("time", "2031-03-04T05:06:07Ztomorrow", moment(4, 5, 6, 7)),
    ("time", "0000-02-29T00:00:00Z", datetime.min.replace(tzinfo=UTC)),
    ("time", "0001-01-01T00:00:00+01:00", datetime.fromisoformat("0001-01-01T00:00:00+01:00")),
    ("time", "9999-12-31T23:59:59.999999999Z", datetime.max.replace(tzinfo=UTC)),
    ("time", "9999-12-31T23:59:59-99:00", datetime.max.replace(tzinfo=UTC)),
    ("times", {"a": ["2031-03-04T05:06:07,0Z"]}, {"a": [moment(4, 5, 6, 7)]}),
    ("day", "0000-03-04", date.min),
    ("id", "00000000-000000000000-00000000000A", uuid.UUID(int=10)),
    ("data", "aGl=", b"hi"),
    ("count", 3.0, 3),
    ("count", 3.000000001, 3),
    ("port", 8e3, 8000),
    ("size", "2e3.0", 2000),
    ("size", "0e99999999999999999999", 0),
]


async def test_class_reads_whatever_the_server_stores_and_an_update_keeps_its_spelling(
    kube_client, kube_namespace
):
    await install(kube_client, Odd)
    for number, (field, value, _) in enumerate(STORED):
        body = {"apiVersion": Odd.api_version, "kind": "Odd", "spec": {field: value}}
        await kube_client.create({**body, "metadata": {"name": f"odd-{number:02}"}})
    listed = await kube_client.list(Odd, ck.ListOptions(kube_namespace))
    for odd, (field, value, expected) in zip(listed, STORED, strict=True):
        assert getattr(odd.spec, field) == expected, value
        assert (await kube_client.update(odd)).metadata.generation == 1, value


async def test_what_the_server_refuses_is_not_guessed_at(kube_client):
    await install(kube_client, Odd)
    for spec in (
        {"time": "2031-02-30T05:06:07,5Z"},
        {"time": "2031-03-04"},
        {"count": 1.5},
        {"size": "1e"},
        {"data": "a"},
    ):
        body = {"apiVersion": Odd.api_version, "kind": "Odd", "metadata": {"name": "a"}}
        with pytest.raises(Invalid):
            await kube_client.create({**body, "spec": spec})
        with pytest.raises(DecodeError, match=rf"\$\.spec\.{next(iter(spec))}"):
            ck.decoder(Odd)(ck.encode({"spec": spec}))


async def test_go_s_zero_time_reads_as_none(kube_client):
    await kube_client.create(PodDisruptionBudget(metadata=ck.ObjectMeta(name="a")))
    status = {"status": {"disruptedPods": {"web": "0001-01-01T00:00:00Z"}}}
    stored = await kube_client.patch(PodDisruptionBudget, "a", status, subresource="status")
    assert stored.status.disrupted_pods == {"web": None}
    assert ck.to_dict(stored)["status"]["disruptedPods"] == {"web": None}


def test_go_s_nil_slice_in_a_map_reads_as_empty():
    assert ck.decoder(CertificateSigningRequestSpec)(b'{"extra": {"a": null}}').extra == {"a": []}


async def test_free_fields_can_be_read_set_removed_and_copied(kube_client):
    await install(kube_client, Odd)
    free = {"depth": {"a": [1, None]}, "<inline>": 1, "extra": 2}
    plugins = {"a": [Plugin(name="p", extra=free)]}
    odd = await kube_client.create(Odd(metadata=ck.ObjectMeta(name="a"), plugins=plugins))
    stored = await kube_client.get(ck.gvk_of(Odd), "a")
    assert stored["plugins"] == {"a": [{"name": "p", **free}]}

    twin = Odd(metadata=ck.ObjectMeta(name="b"), plugins=copy.deepcopy(odd.plugins))
    assert (await kube_client.create(twin)).plugins == plugins

    odd.plugins["a"][0].extra = {"new": True}
    assert ck.to_dict(await kube_client.update(odd))["plugins"]["a"] == [{"name": "p", "new": True}]


def test_inline_field_of_a_kind_leaves_out_its_identity():
    class Open(ck.Resource, api_version="stored.example.com/v1"):
        extra: dict[str, Any] = ck.field(default_factory=dict, inline=True)

    data = {"apiVersion": Open.api_version, "kind": "Open", "metadata": {"name": "a"}, "b": None}
    obj = ck.decoder(Open)(ck.encode(data))
    assert (obj.extra, ck.to_dict(obj)) == ({"b": None}, data)


def test_inline_field_cannot_stand_in_for_a_declared_one():
    with pytest.raises(ValueError, match="declares 'name'"):
        ck.to_dict(Plugin(name="a", extra={"name": "b"}))
    with pytest.raises(TypeError, match="default_factory=dict"):
        ck.field(inline=True)
