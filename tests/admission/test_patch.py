import json

import jsonpatch
from hypothesis import given, settings
from hypothesis import strategies as st

from controllerkit.objects import json_patch

KEYS = st.sampled_from(["a", "b", "a/b", "~1", "", "0"])
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200, deadline=None, database=None)
@given(VALUES, VALUES)
def test_the_patch_turns_the_object_into_the_edited_one(before, after):
    before, after = {"spec": before}, {"spec": after}
    patched = jsonpatch.apply_patch(before, list(json_patch(before, before, after)))
    assert json.dumps(patched, sort_keys=True) == json.dumps(after, sort_keys=True)


def test_a_default_that_only_the_class_has_is_added_when_edited_and_not_otherwise():
    sent = {"items": [{"name": "a"}, {"name": "b"}]}
    a, b = ({"name": name, "size": 1} for name in "ab")
    before = {"items": [a, b], "mode": "x"}
    assert list(json_patch(sent, before, {"items": [a, b | {"size": 2}]})) == [
        {"op": "add", "path": "/items/1/size", "value": 2}
    ]
    assert list(json_patch(sent, before, {"items": [b], "mode": "x"})) == [
        {"op": "replace", "path": "/items", "value": [{"name": "b"}]}
    ]
