"""What the typed client gives back: pages, events, and objects in their caller's class."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from controllerkit._text import printable
from controllerkit.client._json import Members, split_members
from controllerkit.client._resource import ApiResource
from controllerkit.errors import DecodeError
from controllerkit.objects import Key, Kind, decoder

T = TypeVar("T")


class Page(NamedTuple, Generic[T]):
    """One page of a list. `continue_token` is `None` on the last."""

    items: list[T]
    resource_version: str
    continue_token: str | None


class WatchEvent(NamedTuple, Generic[T]):
    """One change: `type` is `"ADDED"`, `"MODIFIED"` or `"DELETED"`."""

    type: str
    object: T


def item_decoder(kind: Kind, resource: ApiResource) -> Callable[[Members], Any]:
    """Decode list items, which for built-in kinds do not say what they are."""
    gvk = resource.gvk
    header = {"apiVersion": gvk.api_version, "kind": gvk.kind}
    return lambda members: decode_object(kind, resource, msgspec.json.encode({**header, **members}))


def decode_object(kind: Kind, resource: ApiResource, data: bytes) -> Any:
    try:
        return decoder(kind)(data)
    except DecodeError as error:
        try:
            metadata = split_members(split_members(data)["metadata"])
            parts = (metadata.get(part, b'""') for part in ("namespace", "name"))
            key = Key(*(msgspec.json.decode(part, type=str) for part in parts))
        except (DecodeError, KeyError, ValueError, msgspec.DecodeError):
            raise error from None
        raise DecodeError(printable(f'cannot read {resource} "{key}": {error}')) from None
