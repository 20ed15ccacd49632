"""Guessing, without a schema, which field tells the items of a list apart."""

from typing import Any

# The fields by which the server usually merges a list, the likeliest first.
MERGE_KEYS = ("uid", "mountPath", "containerPort", "port", "name", "type", "key", "ip")
# Those of them that name an item, and so stay the same when a program edits it.
NAMING_KEYS = ("name", "uid", "key", "type")


def item_key(item: Any, *, across_edits: bool = False) -> str:
    """A list item's merge key and its value, or "". Without the schema this is a guess.

    By default it is the field that the server usually merges by. A program may edit that field and
    still mean the same item, as when it changes a `mountPath`. So `across_edits` uses only fields
    that name an item, and `type` only for a condition.
    """
    if isinstance(item, dict):
        for name in NAMING_KEYS if across_edits else MERGE_KEYS:
            if name in item and not (across_edits and name == "type" and "status" not in item):
                return f"{name}={item[name]!r}"
    return ""
