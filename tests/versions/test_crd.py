import asyncio

import pytest

import controllerkit as ck
from controllerkit.testing import install


class Spec(ck.Struct):
    """Today's words."""

    colour: str
    sizes: list[int] = []


class OldSpec(Spec):
    """Yesterday's words."""


async def test_versions_of_one_schema_share_a_crd_without_a_webhook(kube_client, control_plane):
    group = f"{kube_client.namespace}.example.com"

    class Gone(ck.Resource, api_version=f"{group}/v0", kind="Shirt", served=False, deprecated="no"):
        spec: OldSpec

    class Old(Gone, api_version=f"{group}/v1", kind="Shirt", deprecated="use v2"):
        pass

    class Shirt(Old, api_version=f"{group}/v2", selectable_fields=["spec.colour"]):
        spec: Spec

    versions = ck.crd(Shirt, Old, Gone)["spec"]["versions"]
    assert [(x["served"], x["storage"], x.get("deprecationWarning")) for x in versions] == [
        (True, True, None),
        (True, False, "use v2"),
        (False, False, "no"),
    ]
    assert versions[0]["selectableFields"] == [{"jsonPath": ".spec.colour"}]
    await install(kube_client, Shirt, Old, Gone)
    await kube_client.create(Old(metadata=ck.ObjectMeta(name="a"), spec=OldSpec(colour="red")))
    assert (await kube_client.get(Shirt, "a")).spec.colour == "red"
    with pytest.raises(ck.KindNotServed):
        await kube_client.get(Gone, "a")
    process = await asyncio.create_subprocess_exec(
        *(control_plane.kubectl, "--kubeconfig", control_plane.kubeconfig),
        *("get", "--raw", f"/apis/{group}/v1/shirts"),
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    assert b"Warning: use v2" in (await process.communicate())[1]


def test_short_names_belong_to_the_kind_whichever_version_has_them():
    class Old(ck.Resource, api_version="example.com/v1", kind="Shirt", short_names=["sh"]):
        pass

    class Shirt(ck.Resource, api_version="example.com/v2", short_names=["top", "sh"]):
        pass

    class Bare(ck.Resource, api_version="example.com/v3", kind="Shirt"):
        pass

    assert ck.crd(Bare, Old, Shirt)["spec"]["names"]["shortNames"] == ["sh", "top"]


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"selectable_fields": ".spec.colour"}, "takes a list"),
        ({"selectable_fields": [".spec.color"]}, 'did you mean "colour"'),
        ({"selectable_fields": [".spec.sizes"]}, "a string, an integer or a boolean"),
        ({"selectable_fields": [".metadata.uid"]}, "outside metadata"),
        ({"deprecated": True}, "takes a warning's text"),
        ({"deprecated": "two\nlines"}, "one line"),
        ({"served": "no"}, "True or False"),
    ],
)
def test_a_keyword_that_the_server_would_refuse_is_named(keywords, cause):
    with pytest.raises(TypeError, match=cause):

        class Shirt(ck.Resource, api_version="example.com/v1", **keywords):
            spec: Spec

        ck.crd(Shirt)
