"""What a source other than a cluster gives, and how its collector stores it."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import msgspec

from controllerkit._calls import must_await_methods
from controllerkit._json import canonical
from controllerkit._tasks import finish
from controllerkit.errors import DecodeError
from controllerkit.inventory._catalog import spelling
from controllerkit.inventory._writer import BATCH, Listing, Row, Store
from controllerkit.objects import Key, Kind, kind_of, metadata_of, to_dict

Records: TypeAlias = Iterable[Any] | AsyncIterable[Any]


@dataclass(frozen=True)
class Record:
    """One thing in a source: `Record("vm", "i-0a1b", {"state": "running"}, labels={...})`.

    `data` is a dict, a dataclass or a msgspec struct; queries give it back as a dict. `kind`,
    `namespace` and `name` identify the record, and may be any text. `ListOptions` can select only
    the namespaces and labels that Kubernetes would allow.
    """

    kind: str
    name: str
    data: Any = field(repr=False)
    _: KW_ONLY
    namespace: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)


@must_await_methods
class Writer:
    """How `Collector.collect` changes its file. Each call is all or nothing.

    A record is a `Record` or a Kubernetes object. `version` is any text that lets the collector
    resume; it commits with the rows, and a write without one forgets the last. Of calls that
    overlap, the one that ends last wins.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    async def version(self) -> str | None:
        """The version of the last write; `None` for a new file and after `reset`."""
        return (await self._store.meta()).get("version")

    async def replace(self, records: Records, *, version: str | None = None) -> None:
        """Make the file hold exactly these records. A key given twice is a `DecodeError`."""
        _check_version(version)
        listing = Listing(self._store, None)
        try:
            await listing.begin()
            async for rows in batches(records):
                await listing.add(rows)
            await listing.commit(version)
        finally:
            await finish(listing.discard())

    async def update(
        self,
        records: Iterable[Any] = (),
        *,
        deleted: Iterable[tuple[Kind, Key | str]] = (),
        version: str | None = None,
    ) -> None:
        """Remove each (kind, key) in `deleted`, then store `records`."""
        _check_version(version)
        rows = [
            _checked(Row(spelling(kind), *(Key("", key) if isinstance(key, str) else key)))
            for kind, key in deleted
        ]
        async for batch in batches(records):
            rows += batch
        await self._store.apply(None, rows, version)


async def batches(records: Records) -> AsyncIterator[list[Row]]:
    rows: list[Row] = []
    async for record in _each(records):
        rows.append(_row(record))
        if len(rows) == BATCH:
            yield rows
            rows = []
    if rows:
        yield rows


async def _each(records: Records) -> AsyncIterator[Any]:
    if isinstance(records, AsyncIterable):
        async for record in records:
            yield record
    # An empty dict or text is more likely a failed call than a source with nothing in it.
    elif isinstance(records, Iterable) and not isinstance(records, str | bytes | Mapping):
        for record in records:
            yield record
    else:
        raise DecodeError(f"the source gave {type(records).__name__}, not a list of records")


def _row(record: Any) -> Row:
    if isinstance(record, Record):
        row = Row(record.kind, record.namespace, record.name, "", record.labels)
        data = record.data
    else:
        try:
            kind, metadata = spelling(kind_of(record)), metadata_of(record)
            data = to_dict(record)
        except (TypeError, ValueError):
            raise DecodeError(
                f"the source gave a {type(record).__name__} that is neither a Record nor an object"
                " with apiVersion, kind and metadata"
            ) from None
        row = Row(
            kind, metadata.namespace, metadata.name, metadata.uid or "", metadata.labels or {}
        )
    row = _checked(row)
    try:
        body = canonical(data)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise DecodeError(f"{row.kind} {row.name} cannot be stored as JSON: {error}") from None
    if not body.startswith(b"{"):
        raise DecodeError(f"the data of {row.kind} {row.name} is not a JSON object")
    return row._replace(labels=dict(sorted(row.labels.items())), body=body)


def _checked(row: Row) -> Row:
    if not (row.kind and row.name and all(map(_is_text, row[:4]))):
        raise DecodeError(f"a record's kind and name must be text, not {row.kind!r}, {row.name!r}")
    labels = row.labels
    if not (isinstance(labels, Mapping) and all(map(_is_text, [*labels, *labels.values()]))):
        raise DecodeError(f"the labels of {row.kind} {row.name} must map text to text")
    return row


def _check_version(version: str | None) -> None:
    if version is not None and not _is_text(version):
        raise TypeError(f"a version is text, not {version!r:.80}")


def _is_text(value: object) -> bool:
    """SQLite would cut text short at a NUL, and UTF-8 has no lone surrogates."""
    return (
        isinstance(value, str)
        and "\0" not in value
        and (value.isascii() or not any("\ud800" <= each <= "\udfff" for each in value))
    )
