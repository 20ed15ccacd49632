"""An object that is only too large has no left-overs: what others keep in it is their data."""

import pytest

import controllerkit as ck
from tests.apply.support import edit, owners, put, stored


@pytest.mark.parametrize("kind", ["Secret", "ConfigMap"])
async def test_no_room_is_made_by_removing_another_writers_key(kube_client, kind):
    large = "AAAA" * 200_000
    obj = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}, "data": {"ours": "AAAA"}}
    await put(kube_client, obj)
    await edit(kube_client, obj, {"data": {"theirs": large}})
    before = await stored(kube_client, obj)
    with pytest.raises(ck.Invalid, match="Too long"):
        await put(kube_client, obj | {"data": {"ours": large}})
    after = await stored(kube_client, obj)
    assert (after["data"], owners(after)) == (before["data"], owners(before))
