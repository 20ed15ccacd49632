"""A class and its CRD accept the same values, as the real server judges them."""

import json
import random
from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
import pydantic
import pytest

import controllerkit as ck
from controllerkit.objects import decoder
from controllerkit.testing import install
from tests.objects.annotations import IN_PYDANTIC, IN_STRUCTS, Annotations, struct


async def stored(client, kind, spec):
    """What the server would store, or `None`."""
    path = f"/apis/{kind.api_version}/namespaces/{client.namespace}/things"
    body = {"apiVersion": kind.api_version, "kind": "Thing", "metadata": {"name": "a"}}
    try:
        data = json.dumps(body | {"spec": spec}).encode()
        return await client.raw.request("POST", path, query={"dryRun": "All"}, body=data)
    except ck.ApiError as error:
        if error.status not in (400, 422):
            raise
        return None


async def compare(client, group, cases, make=struct, tries=6):
    fields = {f"f{number}": (case.annotation | None, None) for number, case in enumerate(cases)}
    spec = {"spec": (make("Spec", fields), ...)}
    kind = struct("Thing", spec, ck.Resource, api_version=f"{group}.same.example.com/v1")
    await install(client, kind)
    counts = Counter()
    for name, case in zip(fields, cases, strict=True):
        for draw in (case.good, case.good, *[case.near] * tries):
            value = draw()
            data = await stored(client, kind, {name: value})
            assert data or draw is not case.good, (case.annotation, value)
            counts[draw is case.good, data is not None] += 1
            if data is not None:
                obj = decoder(kind)(data)
                again = await stored(client, kind, ck.to_dict(obj)["spec"])
                assert again is not None, (case.annotation, value)
                assert decoder(kind)(again).spec == obj.spec, (case.annotation, value)
    assert counts[False, True] and counts[False, False]


@pytest.mark.parametrize("by_pydantic", [False, True])
async def test_each_annotation_reads_what_the_server_stores(kube_client, by_pydantic):
    annotations = Annotations(random.Random(0))
    cases = [annotations.leaf(*each) for each in (IN_PYDANTIC if by_pydantic else IN_STRUCTS)]
    make = (lambda name, fields: pydantic.create_model(name, **fields)) if by_pydantic else struct
    await compare(kube_client, f"leaves{by_pydantic:d}", cases, make, tries=10)


@pytest.mark.parametrize("seed", [4, 13, 16])
async def test_random_classes_install_and_read_what_the_server_stores(kube_client, seed):
    annotations = Annotations(random.Random(seed))
    await compare(kube_client, f"seed{seed}", [annotations.any(1 + n % 3) for n in range(18)])


class Git(ck.Struct, tag="git"):
    url: str
    branch: str = "main"


class Bucket(ck.Struct, tag="bucket"):
    url: Annotated[str, msgspec.Meta(pattern="^s3:")]
    region: str
    extra: dict[str, Any] = {}


class Port(ck.Struct):
    number: int


class SiteSpec(ck.Struct):
    """What to serve."""

    source: Git | Bucket
    """Where the pages
    come from."""

    ca_bundle: bytes = b""
    key: Annotated[bytes, ck.Schema(rules=["self != b'weak'"])] | None = None
    ports: Annotated[list[Port], ck.Schema(list_map_keys=["number"])] = []
    mode: Annotated[Literal["a"], ck.Schema(description="Stated.")] = "a"
    """Not this."""


class Site(ck.Resource, api_version="same.example.com/v1"):
    spec: SiteSpec


def site(source, **spec):
    return Site(metadata=ck.ObjectMeta(name="a"), spec=SiteSpec(source=source, **spec))


async def test_an_apply_switches_the_variant_whoever_wrote_the_other(kube_client):
    await install(kube_client, Site)
    await kube_client.create(site(Git(url="g")))
    for source in (Bucket(url="s3:b", region="r"), Git(url="h")):
        sent = site(source, ports=[Port(number=1)], key=b"strong")
        assert (await kube_client.apply(sent, force=True)).spec == sent.spec
    read = await kube_client.get(Site, "a")
    read.spec.source = Bucket(url="s3:c", region="r")
    assert (await kube_client.update(read)).spec == read.spec


@pytest.mark.parametrize(
    "spec",
    [
        {"source": {"type": "git", "url": "g", "region": "r"}},
        {"source": {"type": "bucket", "url": "s3:b"}},
        {"source": {"type": "bucket", "url": "g", "region": "r"}},
        {"source": {"type": "ftp", "url": "g"}},
        {"source": {"url": "g"}},
        {"ports": [{"number": 1}, {"number": 1}]},
        {"key": "d2Vhaw=="},
    ],
)
async def test_the_server_refuses_a_mixture_a_repeat_and_what_a_rule_forbids(kube_client, spec):
    await install(kube_client, Site)
    body = ck.to_dict(site(Git(url="g")))
    with pytest.raises(ck.Invalid, match=f"spec.{next(iter(spec))}"):
        await kube_client.create(body | {"spec": body["spec"] | spec})


def test_the_docstring_below_a_field_describes_it_also_in_a_subclass():
    class Wider(SiteSpec):
        size: int = 1
        """How many."""

    class Wide(ck.Resource, api_version="same.example.com/v1"):
        spec: Wider

    root = ck.crd(Wide)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    fields = root["properties"]["spec"]["properties"]
    assert {
        name: each["description"] for name, each in fields.items() if "description" in each
    } == {
        "source": "Where the pages\ncome from.",
        "mode": "Stated.",
        "size": "How many.",
    }


class Waiting(ck.Struct, tag=1):
    conditions: list[ck.Condition] = []


class Serving(ck.Struct, tag=2):
    url: str


class Phased(ck.Resource, api_version="same.example.com/v1"):
    status: Waiting | Serving | None = None


async def test_a_status_can_be_a_union(kube_client):
    await install(kube_client, Phased)
    obj = await kube_client.create(Phased(metadata=ck.ObjectMeta(name="a")))
    assert ck.readiness(obj).reason == "NotObserved"
    # The server takes this for an integer.
    patch = {"status": {"type": 2.0000000001, "url": "u"}}
    obj = await kube_client.patch(Phased, "a", patch, subresource="status")
    assert obj.status == Serving(url="u")
    obj.status = Waiting()
    assert (await kube_client.update(obj, subresource="status")).status == Waiting()
