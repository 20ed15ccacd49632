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
        _fold_string_data(body)
        note_secret(body)  # The apply may be refused before it is sent.
    return body


def _fold_string_data(secret: dict[str, Any]) -> None:
    """The server stores `stringData` as `data` that nobody owns, so a dropped key would stay."""
    texts, data = secret.get("stringData") or {}, secret.get("data") or {}
    if not (isinstance(texts, dict) and isinstance(data, dict)):
        return
    if all(isinstance(text, str) for text in texts.values()):  # Otherwise the server says why not.
        secret.pop("stringData", None)
        for name, text in texts.items():
            data[name] = base64.b64encode(text.encode()).decode()
            secret["data"] = data
