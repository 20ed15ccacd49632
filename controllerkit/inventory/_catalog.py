"""Which stored kind a caller means, worked out from the file alone."""

import json
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from controllerkit._text import suggestion
from controllerkit.errors import DecodeError, KindNotServed, PermanentError
from controllerkit.inventory._sqlite_file import (
    KUBERNETES,
    PARITY_AT,
    PARITY_LOST,
    UNLISTED,
    Connection,
    NotMirrored,
)
from controllerkit.objects import GVK, Key, Kind, ListOptions, decoder, gvk_of
from controllerkit.watch import CacheOptions, Query, answerable


class Stored(NamedTuple):
    """A kind as the file has it. A bare name is looked up in `namespace`.

    `unlisted` is true if a cluster's kind has never been listed. `no_records` is true if another
    source has never stored a record, which may also be because it has none. `never_had_parity`
    tells the two apart, in a file that records parity. `selection` has a cluster's namespace and
    selectors, as JSON.
    """

    kind: str
    namespaced: bool = True
    namespace: str = ""
    unlisted: bool = False
    no_records: bool = False
    never_had_parity: bool = False
    selection: str | None = None

    def check_covers(self, options: ListOptions) -> None:
        """As with an `Informer`, the collector's options hold wherever these are silent."""
        given = json.loads(self.selection or "{}")
        selectors = {k: given[k] for k in ("labelSelector", "fieldSelector") if k in given}
        if not (selectors or "namespace" in given):
            return
        held = ListOptions.from_query(selectors).replace(namespace=given.get("namespace"))
        query = Query(options.namespace, options.label_selector, options.field_selector, None)
        scope = None if options.all_namespaces else ()
        try:
            answerable(self.kind, CacheOptions(self.kind, options=held), query, scope, True)
        except PermanentError:
            raise NotMirrored(
                f'the inventory holds only the "{self.kind}" of {held!r}, so its answer for '
                f"{options!r} could be incomplete; widen the collector's options"
            ) from None


def spelling(kind: Kind) -> str:
    """A kind as text. A source other than a cluster names its kinds as it likes."""
    return kind if isinstance(kind, str) else str(gvk_of(kind))


def decoder_for(kind: Kind) -> Callable[[bytes], Any]:
    return decoder(kind if isinstance(kind, type) else GVK("", "v1", "Object"))


def unreadable(kind: str, key: Key, error: DecodeError) -> DecodeError:
    return DecodeError(f'{kind} "{key}": {error}')


def as_gvk(kind: str) -> GVK:
    try:
        return GVK.parse(kind)
    except ValueError:
        return GVK("", "", kind)


async def find(db: Connection, kind: Kind, expected: Collection[str]) -> Stored:
    """Look up `kind`. `expected` are a running collector's kinds, which the file may still lack."""
    wanted = spelling(kind)
    kinds, source, namespace, never = json.loads(
        await db.value(
            """
            SELECT json_array(
                json((SELECT json_group_array(json_array(kind, json(names), namespaced, selection,
                        version IS NOT NULL OR :unlisted || kind NOT IN (SELECT name FROM meta)))
                    FROM kinds)),
                (SELECT value FROM meta WHERE name = 'source'),
                (SELECT value FROM meta WHERE name = 'namespace'),
                :lost IN (SELECT name FROM meta) AND :at NOT IN (SELECT name FROM meta))
            """,
            unlisted=UNLISTED,
            lost=PARITY_LOST,
            at=PARITY_AT,
        )
    )
    found = (
        [each for each in kinds if each[0] == wanted]
        or [each for each in kinds if wanted in each[1]]
        or [each for each in kinds if wanted.lower() in each[1]]
    )
    if len(found) > 1:
        raise ValueError(f'"{wanted}" could be {" or ".join(each[0] for each in found)}; say which')
    if found:
        [(name, _, namespaced, selection, listed)] = found
        default = (namespace or "") if namespaced else ""
        return Stored(name, bool(namespaced), default, not listed, selection=selection)
    held = [each[0] for each in kinds]
    known = {*held, *(name for each in kinds for name in each[1])}
    # The kind may still appear: other sources declare no kinds, and a collector's short name such
    # as "cm" is not resolved until it reaches discovery.
    if source != KUBERNETES or not known.issuperset(expected):
        return Stored(
            wanted,
            unlisted=source == KUBERNETES,
            no_records=not kinds,
            never_had_parity=bool(never),
        )
    hint = suggestion(wanted, sorted(known))
    raise KindNotServed(
        f'this inventory does not hold "{wanted}", only {", ".join(held) or "nothing"}{hint}'
    )
