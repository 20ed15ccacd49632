import pytest

import controllerkit as ck
from tests.support.operators import config_map, gadget

STORED = [
    ("shop", "web", "shop-web"),
    ("a" * 59, "web", "a" * 59 + "-web"),
    ("a" * 60, "web", "a" * 52 + "-3943707ab1"),
    ("shop.example.com", "web", "shop-example-com-web-7606dbb366"),
    ("1st", "Web_UI", "x1st-web-ui-1d2c4671f3"),
    ("ü", "-", "x-157b75c931"),
]


@pytest.mark.parametrize(("name", "suffix", "stored"), STORED)
def test_names_that_clusters_store_never_change(name, suffix, stored):
    owners = name, ck.Key("ns", name), gadget(name), config_map(name)
    assert {ck.child_name(owner, suffix) for owner in owners} == {stored}


def test_inputs_that_are_cut_to_one_stem_keep_different_names():
    names = {ck.child_name("a" * 70 + end, suffix) for end in "bc" for suffix in ("web", "db")}
    assert len(names) == 4


@pytest.mark.parametrize(("owner", "suffix"), [(config_map(None), "web"), ("shop", "")])
def test_a_missing_part_is_refused(owner, suffix):
    with pytest.raises(ValueError, match="has a name, and a suffix"):
        ck.child_name(owner, suffix)


async def test_the_server_takes_each_as_the_name_of_a_service(kube_client):
    for name, suffix, stored in STORED:
        metadata = {"name": ck.child_name(name, suffix)}
        service = {"apiVersion": "v1", "kind": "Service", "spec": {"clusterIP": "None"}}
        created = await kube_client.create(service | {"metadata": metadata})
        assert created["metadata"]["name"] == stored
