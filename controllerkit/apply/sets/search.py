"""Finds the objects of sets by their label, in every kind that the caller may have applied.

The caller's roles say where to look: a kind that it may not patch holds nothing of its sets. So an
operator with narrow roles sends few requests, and needs no permission beyond those of its sets.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from controllerkit._tasks import deadline, for_each
from controllerkit.apply.ownership import SET_LABEL, marked_by
from controllerkit.apply.sets.marks import RECORD_NAMESPACE, SetName
from controllerkit.apply.sets.set_result import Reference
from controllerkit.client import ApiResource, Client, Granted, granted_in
from controllerkit.errors import DecodeError, Error, Forbidden, KindNotServed, NotFound, Unreachable
from controllerkit.objects import GVK, Key, ListOptions

# Many keys may ask at once, as after a restart. They share one look at the cluster for this long.
_SHARED_SECONDS = 30.0
_LIST_SECONDS = 60.0
_PAGE = 500
# These APIs store nothing, and are often down.
_STORES_NOTHING = "metrics.k8s.io"
# These are seldom in a set. Events are many, and a list of Endpoints earns a deprecation warning.
_UNLIKELY = (("", "Endpoints"), ("", "Event"), ("events.k8s.io", "Event"))


class Found(NamedTuple):
    """An object to which a set applied its label. `record_namespace` is from its annotation."""

    reference: Reference
    uid: str
    set_id: str
    field_manager: str
    record_namespace: str | None


@dataclass
class _Look:
    """What one namespace, or the whole cluster, held of all sets at one time."""

    at: float
    exact: bool
    found: dict[str, list[Found]] = field(default_factory=lambda: defaultdict(list))
    # The kinds that were not listed, with the cause for those that may hold members.
    left: list[GVK] = field(default_factory=list)
    unknown: list[Error] = field(default_factory=list)
    # The IDs of the sets that this process has changed since.
    outdated: set[str] = field(default_factory=set)


class Search:
    """The searches of one field manager in one cluster."""

    def __init__(self) -> None:
        self._looks: dict[str | None, _Look] = {}
        self._lock = asyncio.Lock()

    def note_change(self, name: SetName) -> None:
        if self._looks:
            self._drop_old()
            for look in self._looks.values():
                look.outdated.update(name.by_id)

    async def find(
        self, client: Client, names: Collection[SetName], namespaces: Iterable[str], *, exact: bool
    ) -> tuple[list[Found], list[Error]]:
        """The objects of these sets, and what kept the search from being complete.

        A kind that cannot be listed in the whole cluster is looked for in `namespaces`. Unless it
        is `exact`, the answer may lack unlikely kinds and what this process has just applied.
        """
        ids = {name.id for name in names}

        async def look_at(place: str | None, kinds: list[GVK] | None) -> _Look:
            look = self._looks.get(place)
            if look is None or (exact and (not look.exact or look.unknown or ids & look.outdated)):
                # It is stored first, so that it hears of the changes that are made meanwhile.
                look = self._looks[place] = _Look(_now(), exact)
                try:
                    await _fill(look, client, place, kinds)
                except BaseException:
                    self._looks.pop(place, None)
                    raise
            return look

        async with self._lock:
            self._drop_old()
            try:
                looks = [everywhere := await look_at(None, None)]
                for namespace in sorted(set(namespaces)) if everywhere.left else ():
                    looks.append(await look_at(namespace, everywhere.left))
            except NotImplementedError:
                return [], []  # A rehearsal has no server to search.
            except Error as error:
                return [], [error]
        # Two API groups can serve one object, such as an Event.
        found = {
            each.uid: each
            for look in looks
            for name in names
            for each in look.found.get(name.id, ())
            if each.field_manager == name.field_manager
            and not (name.lacks_member and each.record_namespace)
        }
        return list(found.values()), [error for look in looks for error in look.unknown]

    def _drop_old(self) -> None:
        since = _now() - _SHARED_SECONDS
        self._looks = {place: look for place, look in self._looks.items() if look.at > since}


async def labelled(
    client: Client, resource: ApiResource, namespace: str | None, labels: str
) -> list[Found]:
    """The objects of one kind that match `labels`, and to which a set applied its label."""
    options, found = ListOptions(namespace, labels=labels, limit=_PAGE), []
    while True:
        page = await client.raw.list(resource, options, metadata_only=True)
        for metadata in (msgspec.json.decode(item["metadata"]) for item in page.items):
            if (manager := marked_by(metadata)) is not None:
                key = Key(metadata.get("namespace", ""), metadata["name"])
                uid, set_id = metadata["uid"], metadata["labels"][SET_LABEL]
                home = (metadata.get("annotations") or {}).get(RECORD_NAMESPACE)
                found.append(Found(Reference(resource.gvk, key), uid, set_id, manager, home))
        if not page.continue_token:
            return found
        options = options.replace(continue_token=page.continue_token)


async def _fill(look: _Look, client: Client, place: str | None, kinds: list[GVK] | None) -> None:
    if kinds is None:
        kinds = await client.raw.discover(lambda discovery: discovery.kinds("*", ()))
    rules = await _rules_in(client, place)

    async def search(gvk: GVK) -> None:
        if not (rules.incomplete or rules.allows("patch", gvk.group)):
            look.left.append(gvk)
            return
        try:
            resource = await client.resolve(gvk)
        except Error as error:
            look.unknown.append(error)
            return
        if not look.exact and gvk[::2] in _UNLIKELY:
            return
        if not {"list", "patch"} <= resource.verbs or (place and not resource.namespaced):
            return
        terms = gvk.group, resource.plural
        may_hold = _can_keep_sets(rules, *terms)
        may_list = rules.allows("patch", *terms) and rules.allows("list", *terms)
        if not (may_hold or may_list or rules.incomplete):
            look.left.append(gvk)
            return
        try:
            async with deadline(_LIST_SECONDS, lambda: Unreachable(f"cannot list {resource}")):
                found = await labelled(client, resource, place, SET_LABEL)
        except Forbidden as error:
            look.left.append(gvk)
            look.unknown += [error] if may_hold else []
        except KindNotServed:
            pass  # Its CRD went during the search.
        except Error as error:
            look.unknown.append(error)
        else:
            for each in found:
                look.found[each.set_id].append(each)

    await for_each(kinds, search)
    if place is None:
        look.unknown += await _unavailable(client, rules, {gvk.group for gvk in kinds})


async def _rules_in(client: Client, namespace: str | None) -> Granted:
    try:
        return await granted_in(client, namespace, retry=True)
    except (Forbidden, NotFound, DecodeError):
        return Granted(incomplete=True)


def _can_keep_sets(rules: Granted, group: str, plural: str | None = None) -> bool:
    return rules.allows("patch", group, plural) and rules.allows("delete", group, plural)


async def _unavailable(client: Client, rules: Granted, listed: set[str]) -> list[Error]:
    """Discovery leaves out the kinds of an API that is down, and their objects still exist."""
    errors: list[Error] = []
    for group in msgspec.json.decode(await client.raw.request("GET", "/apis"))["groups"]:
        name = group["name"]
        if (
            name not in listed
            and not name.endswith(_STORES_NOTHING)
            and _can_keep_sets(rules, name)
        ):
            try:
                await client.raw.request("GET", f"/apis/{group['versions'][0]['groupVersion']}")
            except NotFound:
                pass
            except Error as error:
                errors.append(error)
    return errors


def _now() -> float:
    return asyncio.get_running_loop().time()
