"""The rule for deleting and overwriting: only what is provably ours, and can be made again.

Children, sets, `recreate` and variants all ask here. Nothing here does I/O, so each caller guards
its write by the version of the object about which it asked.
"""

from collections.abc import Mapping
from typing import Any

from controllerkit._text import printable, suggestion
from controllerkit.objects import GVK
from controllerkit.watch import Entry

PRUNE = "controllerkit.dev/prune"
INITIAL = "controllerkit.dev/initial"
RECREATE = "controllerkit.dev/recreate"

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


def check_annotations(annotations: Mapping[str, Any]) -> None:
    """Raise `ValueError` for a misspelt annotation of ours, which would protect nothing."""
    for name in annotations:
        is_known = name in _WRITTEN_BY_USERS or name in _WRITTEN_BY_US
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
