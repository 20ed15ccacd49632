"""Turns the objects that a caller gives into a set's members. All is checked before any write."""

import asyncio
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from controllerkit._text import printable
from controllerkit.apply.desired import Desired
from controllerkit.apply.ownership import INITIAL, RECREATE, SET_LABEL, check_annotations
from controllerkit.apply.sets.borrowing import CRD
from controllerkit.apply.sets.marks import RECORD_NAMESPACE, SetName, borrower_labels
from controllerkit.apply.sets.set_result import Identity, Reference, group_kind
from controllerkit.client import ApiResource, Client
from controllerkit.errors import ApiError, DecodeError, Error, KindNotServed
from controllerkit.objects import GVK, Key, Kind, as_key, kind_of, origins_of, to_dict

MAX_OBJECTS = 10_000

_YIELD_EVERY = 100


class BadObjects(DecodeError, ValueError):
    """The objects given for a set are invalid.

    This is a `DecodeError`, which a controller retries, because the objects often come from files
    that someone may correct.
    """


@dataclass(eq=False, slots=True)
class Member:
    """One object of a set.

    If `served` is false, the server does not know the kind yet, and `resource` comes from a CRD in
    the same set.
    """

    reference: Reference
    kind: Kind
    body: dict[str, Any] = field(repr=False)
    resource: ApiResource
    served: bool
    take_over: tuple[str, ...]

    def __str__(self) -> str:
        return str(self.reference)

    @property
    def gvk(self) -> GVK:
        return self.reference.gvk

    @property
    def controller_uid(self) -> str | None:
        """The UID of the controller that the manifest names, if it does."""
        owners = self.body["metadata"].get("ownerReferences") or ()
        return next(
            (o.get("uid") for o in owners if isinstance(o, dict) and o.get("controller")), None
        )

    def desired(
        self, resource: ApiResource, record_namespace: str = "", former: tuple[str, ...] = ()
    ) -> Desired:
        """`former` are field managers to take over, besides those that the caller named."""
        body, metadata = self.body, self.body["metadata"]
        annotations = metadata.get("annotations") or {}
        if record_namespace:
            marked = annotations | {RECORD_NAMESPACE: record_namespace}
            body = body | {"metadata": metadata | {"annotations": marked}}
        paths = [path.strip() for path in annotations.get(INITIAL, "").split(",")]
        return Desired(
            body,
            resource,
            self.reference.key,
            initial=tuple(filter(None, paths)),
            recreate=annotations.get(RECREATE),
            take_over=self.take_over + former,
            in_set=True,
        )


@dataclass
class Members:
    """A set's objects. `unserved` has those whose kind neither the server nor the set defines."""

    known: list[Member] = field(default_factory=list)
    unserved: list[tuple[Reference, Error]] = field(default_factory=list)
    # Whether any object is in the default namespace because it names none.
    take_default: bool = False
    # The CRDs among the members, by the group and kind that they define.
    definitions: dict[tuple[str, str], Member] = field(default_factory=dict)


async def members_of(
    client: Client, name: SetName, objects: Iterable[Any], namespace: str, take_over: Any
) -> Members:
    given = await _marked(name, objects)
    declared = dict(each for *_, body in given for each in _declared_by(body))
    resources: dict[GVK, ApiResource | Error] = {}
    members = Members()
    seen: dict[Identity, str] = {}
    for origin, kind, body in given:
        gvk = GVK.parse(f"{body['apiVersion']}/{body['kind']}")
        if gvk not in resources:
            try:
                resources[gvk] = await client.resolve(gvk)
            except (KindNotServed, ApiError) as error:
                resources[gvk] = error
        served = isinstance(found := resources[gvk], ApiResource)
        resource = found if served else declared.get(gvk, found)
        metadata = body["metadata"]
        with _errors_at(origin):
            namespaced = isinstance(resource, Error) or resource.namespaced
            its_namespace = (metadata.get("namespace") or namespace) if namespaced else ""
            members.take_default |= namespaced and not metadata.get("namespace")
            reference = Reference(gvk, as_key(Key(its_namespace, metadata["name"]), ""))
            if reference.identity in seen:
                first = seen[reference.identity]
                raise ValueError(f"{reference} is given twice; the first is at {first}")
            seen[reference.identity] = origin
            if isinstance(resource, Error):
                members.unserved.append((reference, resource))
                continue
            member = Member(reference, kind, body, resource, served, take_over)
            _ = member.desired(resource).initial  # This raises for a wrong annotation.
        members.known.append(member)
        members.definitions |= {group_kind(defined): member for defined, _ in _declared_by(body)}
        if len(seen) % _YIELD_EVERY == 0:
            await asyncio.sleep(0)
    return members


@contextmanager
def _errors_at(origin: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise BadObjects(printable(f"{origin}: {error}")) from None


async def _marked(name: SetName, objects: Iterable[Any]) -> list[tuple[str, Kind, dict[str, Any]]]:
    """Each object's file and line or position, its kind, and a copy with the set's label."""
    if not isinstance(objects, Iterable) or isinstance(
        objects, Mapping | str | bytes | os.PathLike
    ):
        what = type(objects).__name__
        raise TypeError(f"expected a list of objects, such as load_yaml returns, not {what}")
    origins, listed = origins_of(objects), list(itertools.islice(objects, MAX_OBJECTS + 1))
    if not listed:
        raise BadObjects(f"{name} has no objects; to remove a set, call delete_set")
    if len(listed) > MAX_OBJECTS:
        raise BadObjects(f"{name} has more than {MAX_OBJECTS:,} objects; split it into several")
    marked = []
    for number, obj in enumerate(listed, 1):
        origin = origins.get(id(obj)) or f"object {number}"
        with _errors_at(origin):
            marked.append((origin, kind_of(obj), _with_mark(to_dict(obj), name)))
        if number % _YIELD_EVERY == 0:
            await asyncio.sleep(0)
    return marked


def _with_mark(body: dict[str, Any], name: SetName) -> dict[str, Any]:
    metadata = body.get("metadata")
    if not isinstance(metadata, dict) or not metadata.get("name"):
        raise ValueError(f'this {body["kind"]} has no "metadata.name"')
    for part in ("labels", "annotations"):
        if not isinstance(metadata.get(part) or {}, dict):
            raise ValueError(f"metadata.{part} must be a mapping")
    annotations = metadata.get("annotations") or {}
    check_annotations(annotations)
    if not isinstance(annotations.get(INITIAL, ""), str):
        raise ValueError(f"the annotation {INITIAL} must be text: paths with commas between them")
    labels = metadata["labels"] = {**(metadata.get("labels") or {}), SET_LABEL: name.id}
    # A manifest that was exported from a cluster has the marks of its set there.
    for label in borrower_labels(map(str, labels)):
        del labels[label]
    if RECORD_NAMESPACE in annotations:
        metadata["annotations"] = {k: v for k, v in annotations.items() if k != RECORD_NAMESPACE}
    if body["kind"] == "ClusterRole" and body.get("aggregationRule") and not body.get("rules"):
        # Many manifests say `rules: []` here, which would undo the aggregation at each apply.
        body.pop("rules", None)
    return body


def _declared_by(body: dict[str, Any]) -> list[tuple[GVK, ApiResource]]:
    """The resources that `body` defines, if it is a CRD. The server will refuse a malformed one."""
    if (body["apiVersion"].rpartition("/")[0], body["kind"]) != CRD:
        return []
    try:
        spec = body["spec"]
        group, names, namespaced = spec["group"], spec["names"], spec["scope"] == "Namespaced"
        served = [each["name"] for each in spec["versions"] if each["served"]]
        gvks = [GVK.parse(f"{group}/{version}/{names['kind']}") for version in served]
        return [(gvk, ApiResource(gvk, names["plural"], namespaced)) for gvk in gvks]
    except (KeyError, TypeError, ValueError):
        return []
