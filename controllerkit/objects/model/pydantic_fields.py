"""pydantic models as fields of a kind. Nothing here runs unless the user's class has one."""

import base64
from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec

from controllerkit.objects.model.shape import is_pydantic, is_root_model, layout_of

# The validation context of a read, under which a struct inside a model reads as it does outside.
STORED = {"controllerkit": "stored"}


def read_pydantic(cls: Any, value: Any) -> Any:
    """Build a model from decoded JSON. The `ValueError` has a path, and not the value."""
    from pydantic import ValidationError

    try:
        # From JSON, since even a strict model then takes text for a time or an enum.
        return cls.model_validate_json(msgspec.json.encode(value), context=STORED)
    except ValidationError as failure:
        error = failure.errors(include_input=False)[0]
    reason = "Invalid tag" if error["type"] == "union_tag_invalid" else error["msg"]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    raise ValueError(f"{reason} - at `${path}`")


def write_pydantic(model: Any, to_json: Callable[[Any], Any]) -> Any:
    """A model's JSON, by its aliases and without the fields that are `None`."""

    def mended(value: Any, dumped: Any) -> Any:
        """pydantic writes stars for a secret, null for NaN, and a set in any order."""
        if is_pydantic(type(value)):
            if is_root_model(type(value)):
                return mended(value.root, dumped)
            for wire, member in layout_of(type(value)).members.items():
                if isinstance(dumped, dict) and wire in dumped:
                    dumped[wire] = mended(getattr(value, member.name), dumped[wire])
        elif hasattr(value, "get_secret_value"):
            secret = value.get_secret_value()
            return secret.decode() if isinstance(secret, bytes) else to_json(secret)
        elif isinstance(value, msgspec.Struct) or (
            isinstance(value, float) and isinstance(dumped, float | None)
        ):
            return to_json(value)
        elif isinstance(value, bytes | str) and isinstance(dumped, str) and dumped.endswith("\n"):
            # Before 2.10, pydantic writes base64 in lines, which the server refuses.
            data = value.encode() if isinstance(value, str) else value
            if dumped.encode() == base64.encodebytes(data):
                return dumped.replace("\n", "")
        elif isinstance(value, datetime):
            to_json(value)  # It refuses a time without a zone.
        elif isinstance(value, dict) and isinstance(dumped, dict) and len(value) == len(dumped):
            return dict(zip(dumped, map(mended, value.values(), dumped.values()), strict=True))
        elif isinstance(value, _LISTS) and isinstance(dumped, list) and len(value) == len(dumped):
            items = list(map(mended, value, dumped))
            is_set = isinstance(value, set | frozenset)
            return sorted(items, key=msgspec.json.encode) if is_set else items
        return dumped

    options = {"by_alias": True, "exclude_none": True, "round_trip": True}
    return mended(model, model.model_dump(mode="json", **options))


_LISTS = (list, tuple, set, frozenset)
