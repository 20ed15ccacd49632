import dataclasses
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import controllerkit as ck
from controllerkit.manager.replicas.lease_settings import member_lease_name
from controllerkit.manager.replicas.membership import plan


@pytest.mark.parametrize("kind", [ck.Lease, ck.Shards])
def test_defaults_are_those_of_client_go(kind):
    made = kind("op")
    assert (made.duration, made.renew_deadline, made.retry_period) == (15, 10, 2)
    assert made.namespace is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.name = "other"


@pytest.mark.parametrize("kind", [ck.Lease, ck.Shards])
@pytest.mark.parametrize(
    ("wrong", "error", "words"),
    [
        ({"name": "My/Op"}, ValueError, "lower-case"),
        ({"name": "a..b"}, ValueError, "lower-case"),
        ({"name": "a" * 254}, ValueError, "up to"),
        ({"name": None}, TypeError, "string"),
        ({"namespace": "A"}, ValueError, "not a namespace"),
        ({"namespace": ""}, ValueError, "leave it out"),
        ({"duration": 10}, ValueError, r"renew_deadline \(10\) < duration \(10\)"),
        ({"retry_period": 10}, ValueError, r"retry_period \(10\) < renew_deadline"),
        ({"retry_period": 0}, ValueError, "positive"),
        ({"duration": float("nan")}, ValueError, "positive"),
        ({"duration": "15s"}, TypeError, "duration must be a positive number"),
        ({"duration": 2**31}, ValueError, "at most"),
    ],
)
def test_wrong_settings_are_named(kind, wrong, error, words):
    with pytest.raises(error, match=words):
        kind(**{"name": "op", **wrong})


@pytest.mark.parametrize("count", [0, 1025, 2.0, True])
def test_count_is_a_whole_number_in_range(count):
    with pytest.raises((TypeError, ValueError), match="count must be"):
        ck.Shards("op", count)


@pytest.mark.parametrize("keyword", ["lease", "shards"])
def test_a_bare_name_is_refused(keyword):
    with pytest.raises(TypeError, match=rf"{keyword} takes controllerkit.{keyword.title()}\("):
        ck.Manager(**{keyword: "op"})


def test_the_hash_never_changes():
    # As `printf shop/web | sha256sum` gives them.
    for key, digest in [
        (ck.Key("shop", "web"), 0x97375646B1DEB3D2),
        (ck.Key("", "node-1"), 0x35971BE6E9BB024A),
    ]:
        for count in (7, 32, 1000):
            assert ck.Shards("op", count).shard_of(key) == digest % count
    assert member_lease_name(ck.Shards("op"), "pod_1") == "op-member-f3f1b69520b2b1d7"


def test_similar_names_spread_evenly():
    shards = ck.Shards("op")
    sizes = Counter(shards.shard_of(ck.Key("shop", f"web-{n}")) for n in range(16_000))
    assert len(sizes) == 32
    assert 420 < min(sizes.values()) <= max(sizes.values()) < 580


holders = st.lists(st.sampled_from(["", *"abcdef"]), min_size=1, max_size=40)
members = st.sets(st.sampled_from("abcde"), min_size=1)


@settings(deadline=None, database=None)
@given(holders, members)
def test_a_plan_is_even_and_moves_only_what_must_move(holders, members):
    wanted = plan(holders, members)
    share, spare = divmod(len(holders), len(members))
    assert set(wanted) <= members
    assert {wanted.count(member) for member in members} <= {share, share + 1}
    counts = [holders.count(member) for member in members]
    can_stay = sum(min(n, share) for n in counts) + min(spare, sum(n > share for n in counts))
    assert sum(old == new for old, new in zip(holders, wanted, strict=True)) == can_stay


@settings(deadline=None, database=None)
@given(holders, members, st.randoms())
def test_a_plan_stays_the_same_while_it_is_carried_out(holders, members, random):
    wanted = plan(holders, members)
    while wrong := [shard for shard, member in enumerate(wanted) if holders[shard] != member]:
        shard = random.choice(wrong)
        holders[shard] = "" if holders[shard] else wanted[shard]
        assert plan(holders, members) == wanted


def test_without_members_nobody_is_to_hold_anything():
    assert plan(["a", ""], []) == ["", ""]
