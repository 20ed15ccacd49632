"""Somebody edits or deletes a child, which the operator must put right."""

import base64
import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from controllerkit._json import Json
from controllerkit.errors import ApiError
from controllerkit.testing._check.baseline import Baseline, Moot, Trial
from controllerkit.testing._check.differences import (
    Difference,
    compare,
    is_a_record,
    is_applied,
    is_kept,
)
from controllerkit.testing._check.lens import Seen
from controllerkit.testing._check.world import OUTSIDE, Ref, Snapshot, owners_of

Steps = tuple[str | int, ...]

# The likeliest to be the operator's alone come first. Autoscalers set `replicas`.
_PREFERRED = ("data", "image", "targetPort", "value")
_MOST_ATTEMPTS = 8


def drift(base: Baseline, how: str) -> Iterator[Trial]:
    """`how` is "edit" or "remove". A child is tried in the first step that has it."""

    async def run(number: int, ref: Ref) -> None:
        async with base.trial():
            before = await base.play(number)
            if not (group := base.lens.view(before).get(ref)):
                raise Moot
            if how == "edit":
                await _edit(base, ref, group[0].obj)
            else:
                await _remove(base, group[0].obj)
            await base.expect(partial(judge, before))

    def judge(before: Snapshot, state: Snapshot) -> Iterable[Difference]:
        for each in compare(base.lens, base.lens.view(before), base.lens.view(state)):
            # A status may count repairs, and a new child may need a Job, or have other `initial`s.
            is_readiness = each.path[:2] == ("status", "conditions") and each.path[-1] == "status"
            is_status = each.how == "field" and each.path[:1] == ("status",)
            is_new_job = each.ref and each.ref.kind == "Job"
            if not is_new_job and (not is_status or (is_readiness and each.expected)):
                yield each

    tried: set[Ref] = set()
    for number in range(1, base.deletion):
        view = base.view(number)
        children = [r for r in sorted(view.keys() - tried) if _is_a_child(base, r, view[r][0])]
        tried.update(children)
        for index, ref in enumerate(children, 1):
            if how == "remove" or (is_applied(view[ref][0].obj) and ref.kind != "Pod"):
                title = (
                    f"When {ref} is {'edited' if how == 'edit' else 'deleted'} after step {number}"
                )
                yield Trial(f"{how}:{number}:{index}", title, partial(run, number, ref))


def _is_a_child(base: Baseline, ref: Ref, seen: Seen) -> bool:
    """Whether the operator made it, and could make it again."""
    obj, at_start = seen.obj, base.view(0)
    if ref == OUTSIDE or ref in base.script.inputs or ref in base.stage.world.fixtures:
        return False
    if ref in at_start or is_kept(ref, obj) or is_a_record(seen):
        return False
    is_generated = any(at == ref and path[0] == "data" for at, path in base.lens.random)
    if is_generated and (ref.kind == "Secret" or not is_applied(obj)):
        return False
    return is_applied(obj) or bool(owners_of(obj))


async def _remove(base: Baseline, obj: Json) -> None:
    try:
        await base.stage.world.delete(obj)
    except ApiError:
        raise Moot from None  # A webhook protects it.


async def _edit(base: Baseline, ref: Ref, obj: Json) -> None:
    """Change one field that the operator applies, and that the server lets us change."""
    left_to_others = {*base.stage.tap.initial.get(Ref.of(obj), ())}
    left_to_others |= {
        tuple(s for s in p if s[0] != "[") for at, p in base.lens.random if at == ref
    }
    candidates = []
    for record in obj["metadata"]["managedFields"]:
        if record["operation"] == "Apply" and not record.get("subresource"):
            for steps in _applied(record["fieldsV1"], obj, ()):
                names = tuple(step for step in steps if isinstance(step, str))
                if names[0] != "metadata" and not any(names[: len(p)] == p for p in left_to_others):
                    candidates.append(steps)
    candidates.sort(key=lambda at: [name not in at for name in _PREFERRED] + ["replicas" in at])
    for steps in candidates[:_MOST_ATTEMPTS]:
        parent: Any = (edited := copy.deepcopy(obj))
        for step in steps[:-1]:
            parent = parent[step]
        parent[steps[-1]] = _another(parent[steps[-1]], is_base64=ref.kind == "Secret")
        try:
            await base.stage.world.update(edited)
        except ApiError:
            continue
        return
    raise Moot


def _applied(fields: Json, value: Any, at: Steps) -> Iterator[Steps]:
    """The plain values in a set of `managedFields`, apart from those that name a list's item."""
    if not fields:
        yield from _plain_values(value, at)
    for step, inner in fields.items():
        if step.startswith("f:") and step[2:] in value:
            yield from _applied(inner, value[step[2:]], (*at, step[2:]))
        elif step.startswith("k:"):
            key = msgspec.json.decode(step[2:])
            rest = {name: v for name, v in inner.items() if name[2:] not in key and name != "."}
            for index, item in enumerate(value):
                if rest and key.items() <= item.items():
                    yield from _applied(rest, item, (*at, index))


def _plain_values(value: Any, at: Steps) -> Iterator[Steps]:
    """An empty set owns all of a list. Of a map it may own no more than its presence."""
    if isinstance(value, str | int):
        yield at
    elif isinstance(value, list):
        for index, item in enumerate(value):
            for name, each in item.items() if isinstance(item, dict) else [(None, item)]:
                yield from _plain_values(each, (*at, index) if name is None else (*at, index, name))


def _another(value: str | int, *, is_base64: bool) -> str | int:
    if isinstance(value, int):
        return not value if isinstance(value, bool) else value + 1
    return base64.b64encode(b"edited").decode() if is_base64 else f"{value}-edited"
