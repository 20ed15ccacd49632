"""What an object means as the body of a server-side apply, wherever that is sent from."""

import base64
from typing import Any

from controllerkit._masking import note_secret
from controllerkit.objects.model.encode import to_dict
from controllerkit.objects.model.keys import GVK

_SECRET = GVK("", "v1", "Secret")
# An object that was read has these. They are not a writer's to set.
_SERVER_SET = (
    "managedFields",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "selfLink",
)


def apply_body(obj: Any, gvk: GVK | None) -> dict[str, Any]:
    """A fresh dict of the fields to own. A `uid` or `resourceVersion` stays, as a precondition."""
    body = to_dict(obj)
    metadata = body["metadata"] = body.get("metadata") or {}
    if not isinstance(metadata, dict):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for name in _SERVER_SET:
        metadata.pop(name, None)
    if gvk == _SECRET:
        # The server stores `stringData` as `data` that nobody owns, so a dropped key would stay.
        body = without_string_data(body, gvk)
        note_secret(body)  # The apply may be refused before it is sent.
    return body


def without_string_data(obj: dict[str, Any], gvk: GVK) -> dict[str, Any]:
    """A Secret with its `stringData` in `data`, as the server stores it. Others stay the same."""
    if gvk != _SECRET:
        return obj
    texts, data = obj.get("stringData") or {}, obj.get("data") or {}
    is_valid = isinstance(texts, dict) and all(isinstance(text, str) for text in texts.values())
    if not (is_valid and isinstance(data, dict)):
        return obj  # The server says why.
    encoded = {name: base64.b64encode(text.encode()).decode() for name, text in texts.items()}
    rest = {name: value for name, value in obj.items() if name != "stringData"}
    return rest | {"data": data | encoded} if encoded else rest
