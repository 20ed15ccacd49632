"""The rule for deleting and overwriting: only what is provably ours, and can be made again.

Children, sets, `recreate` and variants all ask here. Nothing here does I/O, so each caller guards
its write by the version of the object about which it asked.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from controllerkit._text import printable, suggestion
from controllerkit.apply._fields import (
    Json,
    annotation_steps,
    is_own_apply,
    paths_of,
    records_of,
)
from controllerkit.errors import FieldConflict
from controllerkit.objects import GVK
from controllerkit.watch import Entry

PRUNE = "controllerkit.dev/prune"
INITIAL = "controllerkit.dev/initial"
RECREATE = "controllerkit.dev/recreate"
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


def is_mark(annotation: str) -> bool:
    """Whether it says something of ours about one object, and so must not be copied to another."""
    return annotation in (MADE_BY, DIGESTS) or annotation.startswith(CLAIM)


def check_annotations(annotations: Mapping[str, Any]) -> None:
    """Raise `ValueError` for a misspelt annotation of ours, which would protect nothing."""
    for name in annotations:
        is_known = name in _WRITTEN_BY_USERS or name in _WRITTEN_BY_US or is_mark(str(name))
        if str(name).lower().startswith(_PREFIX) and not is_known:
            hint = suggestion(name, _WRITTEN_BY_USERS)
            raise ValueError(printable(f'the annotation "{name}" is not one of ours{hint}'))
    if annotations.get(PRUNE, "enabled") not in ("enabled", "disabled"):
        raise ValueError(f'the annotation {PRUNE} must be "enabled" or "disabled"')


def why_it_stays(gvk: GVK, annotations: Mapping[str, str] | None, *, applied: bool) -> str | None:
    """Why an object of ours may not be deleted, or `None` if it can be made again.

    `applied` says that we keep sending its whole content. What was created once may hold values,
    such as a generated password, that the code could not produce a second time.
    """
    if (choice := (annotations or {}).get(PRUNE)) is not None:
        # A value that someone mistyped on the live object was meant to protect it.
        return None if choice == "enabled" else printable(f'it is annotated {PRUNE}: "{choice}"')
    if (gvk.group, gvk.kind) in HOLDS_DATA:
        return "it holds data"
    return None if applied else "it was created once, not applied"


def other_controller(live: Entry, owner_uid: str | None) -> str | None:
    """Name the controller of `live` unless it has this UID. No keyword takes such a child."""
    if (owner := live.owner) is None or owner.uid == owner_uid:
        return None
    return printable(f'{owner.kind} "{owner.name}" (UID {owner.uid})')


def wrote_child(live: Entry, manager: str, owner_uid: str, operation: str) -> bool:
    """Whether `manager` set the reference to this owner, by an `"Apply"` or by an `"Update"`."""
    return owner_uid.encode() in live.managed.get((manager, operation), b"")


def is_wholly_ours(whole: Json, manager: str) -> bool:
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


def conflicts_with_others(error: FieldConflict, manager: str) -> list[str]:
    """Name each field of a refused apply that is another writer's, and that writer."""
    found = []
    for cause in error.details.get("causes") or ():
        writer = str(cause.get("message")).removeprefix("conflict with ").partition(" using ")[0]
        if writer != f'"{manager}"':
            found.append(printable(f"{str(cause.get('field')).removeprefix('.')} of {writer}"))
    return found


def unowned_secret_keys(gvk: GVK, body: Json, live: Entry, manager: str) -> list[str]:
    """Name the values of a Secret that `body` would replace, and that we did not write.

    The server would miss these conflicts: it stores an applied `stringData` as `data` that nobody
    owns.
    """
    if gvk[::2] != ("", "Secret") or not isinstance(sent := body.get("data"), dict):
        return []
    stored = msgspec.json.decode(live.data).get("data") or {}
    ours = msgspec.json.decode(live.managed.get((manager, "Update"), b"{}")).get("f:data", ())
    return [
        printable(f"data.{name} of another writer")
        for name, value in sent.items()
        if stored.get(name, value) != value and f"f:{name}" not in ours
    ]
