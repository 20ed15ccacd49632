"""What the typed client gives back: pages, events, and objects in their caller's class."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from controllerkit._text import printable
from controllerkit.client.api_resource import ApiResource
from controllerkit.client.raw_json import Members, split_members
from controllerkit.errors import ApiError, DecodeError
from controllerkit.objects import Key, Kind, ListOptions, decoder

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


_PAGE_SIZE = 500


async def all_pages(
    read_page: Callable[[ListOptions], Awaitable[Page[T]]], options: ListOptions
) -> Page[T]:
    first = options = options.replace(limit=options.limit or _PAGE_SIZE)
    items: list[T] = []
    restarts = 0
    while True:
        try:
            page = await read_page(options)
        except ApiError as error:
            # Our own continue token has expired. Going on from there would mix two states.
            if error.status != 410 or options is first or first.continue_token or restarts == 2:
                raise
            options, items, restarts = first, [], restarts + 1
            continue
        items += page.items
        if not page.continue_token:
            return Page(items, page.resource_version, None)
        # The token carries the version, and the server refuses to be told it twice.
        raw = {name: value for name, value in first.raw.items() if name != "resourceVersionMatch"}
        options = first.replace(continue_token=page.continue_token, resource_version=None, raw=raw)
