"""Where a Secret keeps its values: in `data`, in `stringData`, and in copies in annotations."""

import binascii
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from controllerkit._masking.finder import HIDDEN

_COPYING_TOOLS = (
    "kubectl.kubernetes.io/last-applied-configuration",
    "kapp.k14s.io/original",
    "objectset.rio.cattle.io/applied",
    "openshift.io/token-secret.value",
)
_FIELDS = ("data", "stringData", "string_data")


def may_hold_a_copy(name: str, value: object) -> bool:
    """Whether an annotation may repeat fields of its object, as those of kubectl do."""
    return str(value).lstrip().startswith("{") or name.startswith(_COPYING_TOOLS)


def values_in(secret: Any) -> Iterator[bytes]:
    """The values of a Secret, a list of Secrets or a patch to one, as JSON or already parsed."""
    if isinstance(secret, bytes | str):
        try:
            secret = json.loads(secret)
        except (ValueError, RecursionError):
            return
    if isinstance(secret, list):
        for step in secret:
            if isinstance(step, dict):
                _, *path = str(step.get("path")).split("/")
                patch = step.get("value")
                for name in reversed(path):
                    patch = {name: patch}
                yield from values_in(_mapping(patch))
    elif isinstance(secret, dict):
        for item in items if isinstance(items := secret.get("items"), list) else ():
            yield from values_in(_mapping(item))
        for value in _mapping(secret.get("stringData")).values():
            yield _as_bytes(value)
        for value in _mapping(secret.get("data")).values():
            yield _from_data(_as_bytes(value))
        for value in _mapping(_mapping(secret.get("metadata")).get("annotations")).values():
            if isinstance(value, str) and value.lstrip().startswith("{"):
                yield from values_in(value)  # It may have values that have since been replaced.


def without_values(value: Any) -> Any:
    """If this is a Secret as a dict or a model, a dict without its values. Otherwise `value`."""
    name = type(value).__name__
    if name == "V1SecretList":
        return {**value.to_dict(), "items": [without_values(item) for item in value.items]}
    if name == "V1Secret":
        value = value.to_dict()
    elif not (isinstance(value, dict) and value.get("kind") == "Secret"):
        return value
    shown = dict(value)
    for field in _FIELDS:
        if shown.get(field):
            shown[field] = dict.fromkeys(_mapping(shown[field]), HIDDEN)
    if annotations := _mapping(_mapping(shown.get("metadata")).get("annotations")):
        kept = {k: HIDDEN if may_hold_a_copy(str(k), v) else v for k, v in annotations.items()}
        shown["metadata"] = {**shown["metadata"], "annotations": kept}
    return shown


def _mapping(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else {}


def _as_bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")


def _from_data(value: bytes) -> bytes:
    """A writer may have forgotten to encode the value, and the server's refusal then quotes it."""
    with suppress(binascii.Error):
        return binascii.a2b_base64(value.translate(None, b"\r\n"), strict_mode=True)
    return value
