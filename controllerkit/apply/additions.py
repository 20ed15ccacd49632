"""The annotation that lists the fields that we have added to a stranger's object.

A writer who changes a field becomes its owner. So `managedFields` cannot tell a field that was
taken from us, which we may take back, from one that was never ours. This stored format can.
"""

import hashlib

import msgspec

from controllerkit._json import Json
from controllerkit.apply.field_sets import (
    FieldSet,
    Steps,
    annotation_steps,
    identity,
    members,
    subset_at,
    value_at,
)
from controllerkit.watch import Entry

ADDED = "controllerkit.dev/added-"


def owned_fields(live: Entry, manager: str, operation: str) -> FieldSet:
    return msgspec.json.decode(live.managed.get((manager, operation), b"{}"), type=FieldSet)


def annotation_for(manager: str) -> str:
    return ADDED + _digest(manager)


def listed(stored: Json, owned: FieldSet | None, manager: str) -> str | None:
    """The annotation's value, if we applied it. One that was copied here proves nothing."""
    name = annotation_for(manager)
    if subset_at(owned or {}, annotation_steps(name)) is None:
        return None
    return str((stored["metadata"].get("annotations") or {}).get(name, ""))


def with_list(body: Json, live: Entry, trial: Entry, manager: str) -> Json:
    """`body` with the annotation. `trial` is what a dry run of that apply made of `live`.

    A field that we only repeat, with the value that the stranger gave it, stays the stranger's.
    """
    name = annotation_for(manager)
    before, after = msgspec.json.decode(live.data), msgspec.json.decode(trial.data)
    owned = owned_fields(live, manager, "Apply")
    earlier = listed(before, owned, manager)
    # Without a list, all that we have applied so far is metadata.
    ours = set(map(_path_digest, members(owned)) if earlier is None else earlier.split())
    ours.update(map(_path_digest, members(owned_fields(live, manager, "Update"))))
    added = [
        digest
        for at in members(owned_fields(trial, manager, "Apply"))
        if at != annotation_steps(name)
        if (digest := _path_digest(at)) in ours or value_at(before, at) != value_at(after, at)
    ]
    annotations = (body["metadata"].get("annotations") or {}) | {name: " ".join(sorted(added))}
    return body | {"metadata": body["metadata"] | {"annotations": annotations}}


def was_taken(path: str, stored: Json, owned: FieldSet | None, manager: str) -> bool:
    """Whether we added the field at `path`, as a conflict names it, and have lost it since.

    One that we still own was not changed by the other writer, who has only applied it as well.
    """
    if _digest(path) not in (listed(stored, owned, manager) or "").split():
        return False
    return path not in map(_server_text, members(owned or {}))


def _server_text(steps: Steps) -> str:
    """A path as the server writes it: `.spec.ports[port=81,protocol="TCP"].name`."""
    text = ""
    for step in steps:
        if step[0] == "f":
            text += f".{step[2:]}"
        else:
            keys = identity(step).items() if step[0] == "k" else [("", identity(step))]
            text += f"[{','.join(f'{k}={msgspec.json.encode(v).decode()}' for k, v in keys)}]"
    return text


def _path_digest(steps: Steps) -> str:
    return _digest(_server_text(steps))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
