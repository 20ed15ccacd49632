"""Puts what a test gives into the store, with what it may leave out filled in."""

from collections.abc import Iterable
from typing import Any

from controllerkit._json import Json
from controllerkit.apply.offline import applied
from controllerkit.controller import Controller, Reconciler
from controllerkit.objects import Key, kind_of, to_dict
from controllerkit.testing._rehearsal.known_kinds import Kinds
from controllerkit.testing._rehearsal.memory_store import Store, place_of


class Inputs:
    """`home` is the namespace of objects that name none."""

    def __init__(self, kinds: Kinds, store: Store, home: str) -> None:
        self._kinds = kinds
        self._store = store
        self._home = home

    def add_given(self, given: Iterable[Any]) -> None:
        """Of two with one key, the later counts."""
        for obj in given:
            resource, (key, data) = self._kinds.resolve(kind_of(obj), guess=True), self._read(obj)
            self._store.give(resource, key, self._kinds.with_defaults(resource, data))

    def add_subject(self, controller: Reconciler[Any], subject: Any, field_manager: str) -> Any:
        """Store the reconciled object, unless only its key was given, and return the key."""
        if not isinstance(controller, Controller):
            return subject
        resource = self._kinds.resolve(controller.kind)
        if isinstance(subject, str | Key):
            namespace, name = Key.parse(subject) if isinstance(subject, str) else subject
            key = Key((namespace or self._home) if resource.namespaced else "", name)
        else:
            if (found := self._kinds.resolve(kind_of(subject), guess=True)) != resource:
                raise TypeError(f"{controller!r} reconciles {resource.gvk}, not {found.gvk}")
            key, obj = self._read(subject)
            before = self._store.objects.get(place_of(resource, key))
            if before is not None and "status" in before:
                obj.setdefault("status", before["status"])
            obj = self._kinds.with_defaults(resource, obj)
            if before is not None:
                obj = _as_edit(before, obj)
            if "deletionTimestamp" in obj["metadata"] and controller.finalizer is not None:
                obj["metadata"].setdefault("finalizers", [controller.finalizer.name])
            self._store.give(resource, key, obj)
        if (stored := self._store.objects.get(place_of(resource, key))) is not None:
            self._claim_children(stored["metadata"]["uid"], field_manager)
        return key

    def _read(self, obj: Any) -> tuple[Key, Json]:
        resource, data = self._kinds.resolve(kind_of(obj), guess=True), to_dict(obj)
        namespace, name = Key.of(data)
        if not name:
            raise ValueError(f"a {resource.gvk.kind} that is given needs metadata.name")
        data |= {"apiVersion": resource.gvk.api_version, "kind": resource.gvk.kind}
        data["metadata"] = {k: v for k, v in data["metadata"].items() if v is not None}
        return Key((namespace or self._home) if resource.namespaced else "", name), data

    def _claim_children(self, uid: str, field_manager: str) -> None:
        """A child that was written by hand counts as this controller's, so `prune` may take it."""
        for obj in self._store.objects.values():
            metadata = obj["metadata"]
            owners = [
                each for each in metadata.get("ownerReferences", ()) if each.get("uid") == uid
            ]
            if owners and "managedFields" not in metadata:
                claimed = applied(obj, {"metadata": {"ownerReferences": owners}}, field_manager)
                metadata["managedFields"] = claimed["metadata"]["managedFields"]


def _as_edit(before: Json, obj: Json) -> Json:
    """The reconciled object is also among the given ones, and keeps the metadata that it omits."""
    metadata = before["metadata"] | obj["metadata"]
    if (generation := before["metadata"].get("generation")) is not None:
        content = {*before, *obj} - {"metadata", "status"}
        metadata["generation"] = generation + any(before.get(n) != obj.get(n) for n in content)
    return obj | {"metadata": metadata}
