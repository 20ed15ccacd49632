"""One query over many collectors. It reads only their files, so a slow source cannot delay it."""

import asyncio
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from controllerkit.errors import DecodeError, KindNotServed
from controllerkit.inventory._collector import Collector
from controllerkit.inventory._sqlite_file import InventoryError, NotCollected
from controllerkit.inventory._where import Predicate
from controllerkit.objects import Kind, ListOptions

T = TypeVar("T")

_FILES_AT_ONCE = 8


class Found(NamedTuple, Generic[T]):
    """One row of `Container.query`. Without parity, `object` is the last state that was stored."""

    owner: Any
    object: T
    has_parity: bool


async def query_all(
    collectors: Sequence[Collector],
    kind: Kind,
    options: ListOptions | None,
    where: Predicate | None,
) -> tuple[list[Found[Any]], list[Collector]]:
    """The rows, and the collectors that may have some but cannot say."""
    if not isinstance(options, ListOptions | None):
        raise TypeError(f"options is a ListOptions, not {type(options).__name__}")
    if options and options.continue_token:
        raise ValueError("a query of a container has no pages; use one collector's db.list_page")
    permits = asyncio.Semaphore(_FILES_AT_ONCE)

    async def ask(collector: Collector) -> list[Found[Any]]:
        async with permits:
            had_parity = collector.has_parity
            try:
                objects = await collector.db.list(kind, options, where=where)
            except DecodeError as error:
                raise DecodeError(f"{collector.name}: {error}") from None
            except InventoryError:
                if collector.db._open:
                    raise
                raise NotCollected(collector.reason) from None  # It has been shut down.
        has_parity = had_parity and collector.has_parity
        return [Found(collector.owner, each, has_parity) for each in objects]

    answers = await asyncio.gather(*map(ask, collectors), return_exceptions=True)
    errors = [each for each in answers if isinstance(each, BaseException)]
    for error in errors:
        if not isinstance(error, KindNotServed | NotCollected):
            raise error
    unread = [
        c for c, got in zip(collectors, answers, strict=True) if isinstance(got, NotCollected)
    ]
    if errors and len(errors) == len(answers) and not unread:
        raise errors[0]
    rows = [row for each in answers if isinstance(each, list) for row in each]
    return rows[: (options and options.limit) or None], unread
