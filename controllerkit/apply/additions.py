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
)

ADDED = "controllerkit.dev/added-"


def annotation_for(manager: str) -> str:
    return ADDED + _digest(manager)


def listed(stored: Json, owned: FieldSet | None, manager: str) -> str | None:
    """The annotation's value, if we applied it. One that was copied here proves nothing."""
    name = annotation_for(manager)
    if subset_at(owned or {}, annotation_steps(name)) is None:
        return None
    return str((stored["metadata"].get("annotations") or {}).get(name, ""))


def with_list(body: Json, applied: FieldSet, manager: str) -> Json:
    """`body` with the annotation for `applied`, the fields that the server says it has."""
    name = annotation_for(manager)
    paths = (at for at in members(applied) if at != annotation_steps(name))
    value = " ".join(sorted(_digest(_server_text(at)) for at in paths))
    annotations = (body["metadata"].get("annotations") or {}) | {name: value}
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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
