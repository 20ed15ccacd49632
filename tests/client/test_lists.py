"""A list that is read piece by piece gives exactly the items of the whole."""

import json
import random

import pytest

import controllerkit as ck
from controllerkit.client.list_reply import ListSplitter

DECOYS = [
    '},{"metadata":',
    '"items":[',
    "\\",
    '"',
    '\\"',
    "]}",
    "é",
    '},{"apiVersion":"v1","kind":',
]


def item(rng, number, typed):
    """Nested objects and strings begin as the items themselves do."""
    start = {"apiVersion": "v1", "kind": "Thing"} if typed else {}
    nested = [{**start, "metadata": {}, "items": [{}]} for _ in range(rng.choice([0, 0, 1, 6]))]
    text = "".join(rng.choices(DECOYS, k=rng.choice([0, 3, 200])))
    return {**start, "metadata": {"name": f"n{number}"}, "text": text, "nested": nested}


def split(data, sizes):
    splitter, pieces, at = ListSplitter(), [], 0
    while at < len(data):
        size = sizes()
        pieces.append(splitter.feed(data[at : at + size]))
        at += size
    return splitter, [*filter(None, pieces), splitter.finish()]


def decoded(pieces):
    return [{k: json.loads(bytes(v)) for k, v in each.items()} for p in pieces for each in p]


@pytest.fixture(autouse=True)
def small_pieces(timings):
    timings(piece_bytes=300)


@pytest.mark.parametrize("seed", range(40))
def test_items_are_the_same_wherever_the_reads_end(seed):
    rng = random.Random(seed)
    items = [item(rng, number, typed=seed % 2) for number in range(60)]
    members = [
        ("kind", "ThingList"),
        ("metadata", {"resourceVersion": "7", "continue": "on", "remainingItemCount": 3}),
        ("items", items),
        ("other", {"items": items[:3]}),
        ("more", items[:3]),
    ]
    rng.shuffle(members)
    style = rng.choice([{"separators": (",", ":")}, {"separators": ("\n,", ":")}, {"indent": 2}])
    data = json.dumps(dict(members), ensure_ascii=False, **style).encode()
    splitter, pieces = split(data, lambda: rng.choice([1, 2, 17, 400, 2000]))
    assert decoded(pieces) == items
    assert (splitter.version, splitter.token, splitter.remaining) == ("7", "on", 3)
    assert len(pieces) > 5


def test_an_object_that_is_too_deep_for_msgspec_holds_back_no_other():
    deep = b'{"metadata":{},"spec":' + b"[" * 20_000 + b"]" * 20_000 + b"}"
    plain = b'{"metadata":{}}'
    data = b'{"items":[%s]}' % b",".join([plain, deep, *[plain] * 100, deep])
    _, pieces = split(data, lambda: 30_000)
    assert ["spec" in each for p in pieces for each in p] == [False, True, *[False] * 100, True]


@pytest.mark.parametrize(
    "data",
    [
        b'{"items":[' + b'{"metadata":{}},' * 100,
        b'{"items":[' + b'{"metadata":{}},' * 100 + b'{"metadata":{}}]',
        b'{"items":[' + b'{"metadata":{}},' * 50 + b"7," + b'{"metadata":{}},' * 50 + b"{}]}",
        b'{"items":[' + b'{"metadata":{}}' * 100 + b"]}",
        b'{"message":"' + b"x" * 1000 + b'"}',
        b"<html>" * 200,
        b"",
    ],
    ids=["cut", "unclosed", "a number", "no commas", "no items", "HTML", "empty"],
)
def test_what_is_not_a_whole_list_is_refused(data):
    with pytest.raises(ck.DecodeError, match="malformed list"):
        split(data, lambda: 100)


def test_the_limit_is_on_one_object_and_not_on_the_list(timings):
    timings(max_page_bytes=5000)
    items = [{"metadata": {}, "data": "x" * 4000}] * 50
    assert decoded(split(json.dumps({"items": items}).encode(), lambda: 500)[1]) == items
    items[25] = {"metadata": {}, "data": "x" * 6000}
    with pytest.raises(ck.DecodeError, match="object is larger than the limit of 5,000 bytes"):
        split(json.dumps({"items": items}).encode(), lambda: 500)
