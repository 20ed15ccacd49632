"""The rule for deleting and overwriting: only what is provably ours, and can be made again.

Children, sets, `recreate` and variants all ask here. Nothing here does I/O, so each caller guards
its write by the version of the object about which it asked.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from controllerkit._json import Json
from controllerkit._text import printable, suggestion
from controllerkit.apply.additions import ADDED, listed, owned_fields, was_taken
from controllerkit.apply.field_sets import (
    FieldSet,
    annotation_steps,
    is_own_apply,
    path_text,
    paths_of,
    records_of,
    subset_at,
    value_at,
)
from controllerkit.errors import AlreadyExists, FieldConflict
from controllerkit.objects import GVK
from controllerkit.watch import Entry

PRUNE = "controllerkit.dev/prune"
INITIAL = "controllerkit.dev/initial"
RECREATE = "controllerkit.dev/recreate"
# On each member of a set. It proves nothing unless we applied it, since anybody can copy a label.
SET_LABEL = "controllerkit.dev/set"
# On an object that we made without an owner. The server forgets a field manager that has lost its
# last field, so without this one edit could make our own object look like a stranger's.
MADE_BY = "controllerkit.dev/made-by"
# On an object that may be recreated: a digest of each part of the body that it last accepted.
DIGESTS = "controllerkit.dev/digests"
# The start of the annotation that says which installation a finalizer belongs to.
CLAIM = "controllerkit.dev/finalizer-"

# Deleting one of these destroys data that no manifest can bring back.
HOLDS_DATA = frozenset(
    {
        ("", "Namespace"),
        ("", "PersistentVolume"),
        ("", "PersistentVolumeClaim"),
        ("apiextensions.k8s.io", "CustomResourceDefinition"),
    }
)

_MARKS = re.compile("|".join(map(re.escape, (MADE_BY, DIGESTS, CLAIM, ADDED))).encode())
# Where a Secret or a ConfigMap has its values.
_DATA = ("data", "binaryData")

_PREFIX = "controllerkit.dev/"
_WRITTEN_BY_USERS = (PRUNE, INITIAL, RECREATE)
# Code that copies the annotations of one object to another takes these along.
_WRITTEN_BY_US = frozenset(
    _PREFIX + name
    for name in (
        "conversion",
        *("variant-attempt", "variant-labels", "variant-source", "variant-target"),
    )
)


class Claim(NamedTuple):
    """What the caller of an apply says of an object, beyond what the object shows.

    `adopt` allows taking it from other writers. `controller` is the UID of the caller's own object,
    which with its children is no other controller's. With `absent`, the object is not created, and
    that function's error is raised instead. `checked` says that the caller has a proof of its own
    that the object is ours, as it has for a child or a set's member.
    """

    adopt: bool = False
    controller: str | None = None
    absent: Callable[[], Exception] | None = None
    checked: bool = False

    def other_controller(self, live: Entry) -> str | None:
        if self.checked or live.uid == self.controller:
            return None
        return other_controller(live, self.controller)

    def may_overwrite(self, live: Entry) -> bool:
        """Whether the fields of other writers may be replaced."""
        return self.checked or (self.adopt and not self.other_controller(live))

    def may_remove(
        self, live: Entry, whole: Json, manager: str, take_over: tuple[str, ...]
    ) -> bool:
        """Whether the fields of other writers may be removed, by a repair or with the object."""
        if self.may_overwrite(live) or _is_wholly_ours(whole, manager):
            return True
        return not set(take_over).isdisjoint(live.managers) and not self.other_controller(live)

    def check_stays_put(self, what: object, live: Entry, body: Json, manager: str) -> None:
        """Raise if `body` would take an object from the owner or the set for which we applied it.

        All runs of a controller share a field manager, so the server sees no conflict in that, and
        would remove every field that `body` lacks.
        """
        if self.adopt or self.checked:
            return
        uid, owner = live.owner.uid if live.owner else "", self.other_controller(live)
        labels = body["metadata"].get("labels") or {}
        if owner and wrote_child(live, manager, uid, "Apply") and uid not in _owners_in(body):
            cause = f"belongs to {owner}; pass that as owner"
        elif SET_LABEL in live.labels and SET_LABEL not in labels and is_in_a_set(live, manager):
            cause = printable(f"is in our set {live.labels[SET_LABEL]}; change it there")
        else:
            return
        message = f"{what} already exists, and {cause}, or pass adopt=True to take it away"
        raise AlreadyExists(message, 409, "AlreadyExists")

    def refusal(self, what: object, live: Entry, cause: str) -> AlreadyExists:
        step = "pass adopt=True, or name the writer in take_over, to take it over"
        if controller := self.other_controller(live):
            step = f"it belongs to {controller}, so only an edit of the object as read can do that"
        return AlreadyExists(f"{what} already exists, and {cause}; {step}", 409, "AlreadyExists")


def is_mark(annotation: str) -> bool:
    """Whether it says something of ours about one object, and so must not be copied to another."""
    return annotation in (MADE_BY, DIGESTS) or annotation.startswith((CLAIM, ADDED))


def mentions_mark(data: bytes) -> bool:
    return _MARKS.search(data) is not None


def without_marks(value: Any) -> Any:
    """A copy of JSON without our marks, at any depth.

    Code that hands an owner's annotations down takes them along. In a Pod template, a new mark
    would restart the Pods, or run a Job again.
    """
    if isinstance(value, list):
        return list(map(without_marks, value))
    if not isinstance(value, dict):
        return value
    kept = {name: without_marks(v) for name, v in value.items() if not is_mark(str(name))}
    return {name: v for name, v in kept.items() if v or not _has_only_marks(value[name])}


def _has_only_marks(value: Any) -> bool:
    return bool(value) and isinstance(value, dict) and all(is_mark(str(name)) for name in value)


def check_annotations(annotations: Mapping[str, Any]) -> None:
    """Raise `ValueError` for a misspelt annotation of ours, which would protect nothing."""
    if cause := _misspelt(annotations):
        raise ValueError(cause)
    if annotations.get(PRUNE, "enabled") not in ("enabled", "disabled"):
        raise ValueError(f'the annotation {PRUNE} must be "enabled" or "disabled"')


def _misspelt(annotations: Mapping[str, Any]) -> str | None:
    for name in annotations:
        is_known = name in _WRITTEN_BY_USERS or name in _WRITTEN_BY_US or is_mark(str(name))
        if str(name).lower().startswith(_PREFIX) and not is_known:
            hint = suggestion(name, _WRITTEN_BY_USERS)
            return printable(f'the annotation "{name}" is not one of ours{hint}')
    return None


def why_it_stays(gvk: GVK, stored: Json, *, applied: bool) -> str | None:
    """Why an object of ours may not be deleted, or `None` if it can be made again.

    `applied` says that we keep sending its whole content. What was created once may hold values,
    such as a generated password, that the code could not produce a second time.
    """
    # A name or a value that someone mistyped on the live object was meant to protect it.
    annotations = stored["metadata"].get("annotations") or {}
    if (choice := annotations.get(PRUNE)) is not None:
        return None if choice == "enabled" else printable(f'it is annotated {PRUNE}: "{choice}"')
    if cause := _misspelt(annotations):
        return cause
    if (gvk.group, gvk.kind) in HOLDS_DATA:
        return "it holds data"
    if takes_its_claims(stored):
        return "its claims would be deleted with it"
    return None if applied else "it was created once, not applied"


def is_our_child(
    live: Entry, manager: str, owner_uid: str, owner_labels: Mapping[str, str] | None
) -> bool:
    """Whether we made it this owner's child. A set's member may name one too, and is the set's."""
    if live.owner is None or live.owner.uid != owner_uid:
        return False
    if is_in_a_set(live, manager, (owner_labels or {}).get(SET_LABEL)):
        return False
    return any(wrote_child(live, manager, owner_uid, how) for how in ("Apply", "Update"))


def why_child_stays(
    gvk: GVK, owner_uid: str, manager: str, views: Mapping[str, Entry]
) -> str | None:
    """`views` has the child with the fields of `manager`, and with those of our former name."""
    live = views[manager]
    created = any(wrote_child(view, name, owner_uid, "Update") for name, view in views.items())
    applied = not (created or written_once(live, manager))
    return why_it_stays(gvk, msgspec.json.decode(live.data), applied=applied)


def takes_its_claims(stored: Json) -> bool:
    """Whether it is a StatefulSet that owns its volume claims."""
    policy = ("f:spec", "f:persistentVolumeClaimRetentionPolicy", "f:whenDeleted")
    return bool(value_at(stored, policy) == "Delete")


def is_a_strangers(stored: Json, owned: FieldSet | None, manager: str) -> bool:
    """Whether `owned`, the fields of our applies, are at most additions to another's object."""
    if owned is None or listed(stored, owned, manager) is not None:
        return True
    is_made_here = subset_at(owned, annotation_steps(MADE_BY)) is not None
    return not (is_made_here or any(v for name, v in owned.items() if name != "f:metadata"))


def other_controller(live: Entry, owner_uid: str | None) -> str | None:
    """Name the controller of `live` unless it has this UID. No keyword takes such a child."""
    if (owner := live.owner) is None or owner.uid == owner_uid:
        return None
    return printable(f'{owner.kind} "{owner.name}" (UID {owner.uid})')


def wrote_child(live: Entry, manager: str, owner_uid: str, operation: str) -> bool:
    """Whether `manager` set the reference to this owner, by an `"Apply"` or by an `"Update"`."""
    return owner_uid.encode() in live.managed.get((manager, operation), b"")


def is_in_a_set(entry: Entry, field_manager: str, inherited: str | None = None) -> bool:
    """Whether the object is a member of any set of this field manager's.

    `inherited` is the set label of its owner, which a child gets with the owner's other labels.
    """
    if entry.labels.get(SET_LABEL) in (None, inherited):
        return False
    fields = entry.managed.get((field_manager, "Apply"))
    return fields is not None and _has_set_label(msgspec.json.decode(fields))


def marked_by(metadata: dict[str, Any]) -> str | None:
    """The field manager that applied the set label, or `None` if the label was only copied."""
    for record in metadata.get("managedFields") or ():
        if record.get("operation") == "Apply" and _has_set_label(record.get("fieldsV1") or {}):
            return str(record.get("manager"))
    return None


def _has_set_label(fields: dict[str, Any]) -> bool:
    return f"f:{SET_LABEL}" in fields.get("f:metadata", {}).get("f:labels", ())


def taken_by_controller(live: Entry, manager: str) -> bool:
    """Whether the object has a controller that our own applies did not name."""
    return live.owner is not None and not wrote_child(live, manager, live.owner.uid, "Apply")


def written_once(live: Entry, manager: str) -> set[str]:
    """The keys of a Secret or a ConfigMap that we created or patched, and do not keep applying."""
    updated, applied = (_data_keys(live, manager, each) for each in ("Update", "Apply"))
    return updated - applied


def lost_values(whole: Json, body: Json, manager: str) -> list[str]:
    """Name the values of a Secret or a ConfigMap that making it again from `body` would lose.

    Those of other writers do not count if we never applied it, since the caller then adopts it.
    """
    records = records_of(whole)
    applied = [each for each in records if is_own_apply(each, manager)]
    known = {at for each in applied for at in paths_of(each)}
    known.update((f"f:{part}", f"f:{key}") for part in _DATA for key in body.get(part) or ())
    return [
        printable(f'{path_text(at)} of "{each.get("manager")}"')
        for each in records
        if applied or each.get("manager") == manager
        for at in sorted(paths_of(each) - known)
        if len(at) == 2 and at[0][2:] in _DATA
    ]


def _data_keys(live: Entry, manager: str, operation: str) -> set[str]:
    fields = owned_fields(live, manager, operation)
    steps = (step for part in _DATA for step in fields.get(f"f:{part}", ()))
    return {step[2:] for step in steps if step != "."}


def _is_wholly_ours(whole: Json, manager: str) -> bool:
    """Whether an object without an owner is ours, and not a stranger's to which we added fields.

    It is if we made it, or if nobody else has written more than its metadata and status.
    """
    ours = [paths_of(each) for each in records_of(whole) if is_own_apply(each, manager)]
    if not ours or annotation_steps(MADE_BY) in ours[0]:
        return bool(ours)
    return all(
        steps[0] in ("f:metadata", "f:status")
        for each in records_of(whole)
        if each.get("manager") != manager and not each.get("subresource")
        for steps in paths_of(each)
    )


def conflicts_with_others(error: FieldConflict, live: Entry, manager: str) -> list[str]:
    """Name each field of a refused apply that is another writer's, and that writer."""
    found, stored, owned = [], msgspec.json.decode(live.data), owned_fields(live, manager, "Apply")
    for cause in error.details.get("causes") or ():
        path = str(cause.get("field"))
        writer = str(cause.get("message")).removeprefix("conflict with ").partition(" using ")[0]
        if writer != f'"{manager}"' and not was_taken(path, stored, owned, manager):
            found.append(printable(f"{path.removeprefix('.')} of {writer}"))
    return found


def unseen_conflicts(gvk: GVK, body: Json, live: Entry, manager: str) -> list[str]:
    """Name what `body` would take from a stranger's object, and the server would not object to."""
    stored, owned = msgspec.json.decode(live.data), owned_fields(live, manager, "Apply")
    taken = []
    # The server stores an applied `stringData` as `data` that nobody owns.
    if gvk[::2] == ("", "Secret") and isinstance(sent := body.get("data"), dict):
        values = stored.get("data") or {}
        ours = _data_keys(live, manager, "Update") | _data_keys(live, manager, "Apply")
        taken += [
            f"data.{name} of another writer"
            for name, value in sent.items()
            if values.get(name, value) != value and name not in ours
            if not was_taken(f".data.{name}", stored, owned, manager)
        ]
    # With its first owner, an object goes when that does. A controller may also prune it.
    had, is_ours = _owners_in(stored), set(live.managers) == {manager}
    for uid, each in () if is_ours else _owners_in(body).items():
        if uid not in had and (each.get("controller") or not had):
            owner = f'{each.get("kind")} "{each.get("name")}"'
            taken.append(f"another writer's ownerReferences, and have it deleted with {owner}")
    return list(map(printable, taken))


def _owners_in(obj: Json) -> dict[str, Json]:
    references = obj["metadata"].get("ownerReferences") or ()
    return {str(each.get("uid")): each for each in references if isinstance(each, dict)}
