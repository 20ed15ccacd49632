"""Reading all pages of one consistent list."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from controllerkit.client._results import Page
from controllerkit.errors import ApiError
from controllerkit.objects import ListOptions

T = TypeVar("T")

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
