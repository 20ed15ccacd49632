"""Moves fields from other managers' entries in `managedFields` to ours. Nothing here does I/O.

The next apply then removes those that we do not send. Entries of subresources are never touched.
"""

from collections.abc import Callable

from controllerkit._json import Json
from controllerkit.apply.desired import Desired
from controllerkit.apply.field_sets import (
    ABSENT,
    Steps,
    field_set,
    is_own_apply,
    is_within,
    item_step,
    paths_of,
    records_of,
    value_at,
)

_FINALIZERS = ("f:metadata", "f:finalizers")
_OWNERS = ("f:metadata", "f:ownerReferences")


def taken_over(live: Json, desired: Desired, manager: str) -> Json:
    """`live` with the fields that `desired` takes over made ours. `live` itself if there are none.

    Finalizers and owners that we do not send are left alone.
    """
    body, inherited = desired.body, _inherited(live, desired, manager)

    def may_take(steps: Steps) -> bool:
        if is_within(steps, (_FINALIZERS, _OWNERS)):
            # The list itself stays unowned: if it were ours, it would go with all its items.
            return len(steps) > 2 and value_at(body, steps[:3]) is not ABSENT
        return True

    def takes(record: Json, steps: Steps) -> bool:
        return (record.get("manager") in desired.take_over or record is inherited) and may_take(
            steps
        )

    return _moved(live, manager, takes, set())


def _inherited(live: Json, desired: Desired, manager: str) -> Json | None:
    """What we applied to this child under our former name, if we have yet to under the present."""
    if desired.former is None or desired.owner is None or own_fields(live, manager):
        return None
    reference = (*_OWNERS, item_step(desired.owner, ["uid"]))
    applies = (each for each in records_of(live) if is_own_apply(each, desired.former))
    return next((each for each in applies if reference in paths_of(each)), None)


def claimed(live: Json, manager: str, paths: list[Steps]) -> Json:
    """`live` with these paths ours alone, also those that nobody owned."""
    return _moved(live, manager, lambda _, steps: is_within(steps, paths), set(paths))


def _moved(
    live: Json, manager: str, takes: Callable[[Json, Steps], bool], gained: set[Steps]
) -> Json:
    ours: Json = {"manager": manager, "operation": "Apply", "apiVersion": live["apiVersion"]}
    records = []
    for record in records_of(live):
        if is_own_apply(record, manager):
            ours = record
            continue
        paths = paths_of(record)
        lost = {steps for steps in paths if takes(record, steps)}
        if not lost or record.get("subresource"):
            records.append(record)
            continue
        gained |= lost
        if rest := paths - lost - {_FINALIZERS, _OWNERS}:
            records.append(record | {"fieldsV1": field_set(rest)})
    if not gained:
        return live
    records.append(
        ours | {"fieldsType": "FieldsV1", "fieldsV1": field_set(paths_of(ours) | gained)}
    )
    return live | {"metadata": live["metadata"] | {"managedFields": records}}


def own_fields(live: Json, manager: str) -> Json | None:
    """The set of fields that our applies own, or `None` if there are none."""
    found = (each.get("fieldsV1") for each in records_of(live) if is_own_apply(each, manager))
    return next(found, None) or None
