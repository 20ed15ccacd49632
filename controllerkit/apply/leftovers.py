"""Finds the left-over fields that make an apply invalid.

The server validates our fields merged with those that others set, and with its own defaults. A
hand-edited port stays beside ours under the same name, or `rollingUpdate` beside `type: Recreate`.
This module predicts the merged object and asks the server, by dry runs, for the least that must go.
It changes nothing.
"""

import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from controllerkit._json import Json
from controllerkit.apply.field_sets import (
    ABSENT,
    FieldSet,
    Steps,
    copied,
    field_set,
    identity,
    is_own_apply,
    item_step,
    paths_of,
    records_of,
    remove_value,
    step_of,
    subset_at,
    value_at,
)
from controllerkit.apply.initial import Path, covers

# Gives the paths of the fields for which the server refuses an object, or `None` if it is valid.
Validate = Callable[[Json], Awaitable[list[str] | None]]

_PART = re.compile(r"\[([^\]]*)\]|([^.\[]+)")
# What others rightly keep on our objects: labels, sidecars, an autoscaler's replicas.
_SPARED = frozenset(
    {"f:metadata", "f:replicas", "f:containers", "f:initContainers", "f:ephemeralContainers"}
)
_ROUNDS = 6
_MOST_SUSPECTS = 48


class Merge:
    """What the server would make of applying `body` to `live`, which has its `managedFields`."""

    def __init__(self, body: Json, live: Json, manager: str, initial: list[Path]) -> None:
        self._body = body
        self._initial = initial
        ours: set[Steps] = set()
        theirs: set[Steps] = set()
        for record in records_of(live):
            (ours if is_own_apply(record, manager) else theirs).update(paths_of(record))
        # No schema is at hand, but the sets show how each list that anybody owns is keyed.
        self._known = field_set(ours | theirs)
        kept, shared = copied(live), field_set(theirs)
        for steps in sorted(ours):
            dropped = value_at(body, steps) is ABSENT and subset_at(shared, steps) is None
            if dropped and not _is_key_field(steps):
                remove_value(kept, steps)
        self._merged: Json = _merged(kept, body, self._known)

    def without(self, removed: list[Steps]) -> Json:
        merged: Json = copied(self._merged)
        for steps in removed:
            remove_value(merged, steps)
        return merged

    async def leftovers(self, validate: Validate) -> list[Steps]:
        """The paths whose removal makes the apply valid. There are none if nothing does."""
        removed: list[Steps] = []
        for _ in range(_ROUNDS):
            if (causes := await validate(merged := self.without(removed))) is None:
                return await self._fewest(removed, validate)
            places = [self._locate(cause, merged) for cause in causes]
            for search in (self._named_by, self._around):
                found = {steps for place in places for steps in search(place, merged)}
                if suspects := sorted(filter(self._may_go, found)):
                    break
            removed += suspects
            if not suspects or len(removed) > _MOST_SUSPECTS:
                break
        return []

    async def _fewest(self, removed: list[Steps], validate: Validate) -> list[Steps]:
        for steps in list(removed):
            rest = [each for each in removed if each != steps]
            if rest and await validate(self.without(rest)) is None:
                removed = rest
        for steps in list(removed):
            # One member of a map may be all that is wrong, as one of several limits.
            parts = [step for step in subset_at(self._known, steps) or () if step[0] == "f"]
            for step in parts[:_MOST_SUSPECTS] if steps[-1][0] == "f" and len(parts) > 1 else ():
                fewer = [(*each, step) if each == steps else each for each in removed]
                if await validate(self.without(fewer)) is None:
                    removed = fewer
                    break
        return removed

    def _locate(self, cause: str, merged: Json) -> Steps:
        """The steps of a path like `spec.ports[1].name`, as far as fields are owned one by one."""
        steps: Steps = ()
        value: Any = merged
        for bracketed, name in _PART.findall(cause):
            if isinstance(value, list):
                if not bracketed.isdecimal() or int(bracketed) >= len(value):
                    break
                value = value[int(bracketed)]
                if (step := _step(value, subset_at(self._known, steps) or {})) is None:
                    break
            elif isinstance(value, dict):
                step, value = f"f:{name or bracketed}", value.get(name or bracketed)
            else:
                break
            steps = (*steps, step)
        return steps

    def _named_by(self, place: Steps, merged: Json) -> Iterator[Steps]:
        """What we do not send on the way to the refused field, or items that duplicate it."""
        for end in range(1, len(place) + 1):
            steps = place[:end]
            if value_at(self._body, steps) is ABSENT and value_at(merged, steps) is not ABSENT:
                items = [at for at in range(end - 1, len(place)) if place[at][0] != "f"]
                if not items:
                    yield place if value_at(merged, place) is not ABSENT else steps
                elif not _is_named_item(place[items[0]]) or items[0] == len(place) - 1:
                    yield place[: items[0] + 1]
                return
        if len(place) > 2 and place[-2][0] == "k" and place[-1][0] == "f":
            items_at, value = place[:-2], value_at(merged, place)
            for item in value_at(merged, items_at):
                step = _step(item, subset_at(self._known, items_at) or {})
                twin = step is not None and item.get(place[-1][2:], ABSENT) == value
                if step and twin and value_at(self._body, (*items_at, step)) is ABSENT:
                    yield (*items_at, step)

    def _around(self, place: Steps, merged: Json) -> Iterator[Steps]:
        """The fields that we do not send, in and beside the refused one."""
        beside = len(place) > 1 and place[-1][0] == "f"
        parent = place[:-1] if beside else place
        if value_at(merged, parent) is ABSENT:
            parent = ("f:spec",)  # A rule on the whole object names no field.
        return self._unsent(parent, value_at(self._body, parent), value_at(merged, parent))

    def _unsent(self, at: Steps, sent: Any, value: Any) -> Iterator[Steps]:
        if not (isinstance(sent, dict) and isinstance(value, dict)):
            return
        for name, inner in value.items():
            steps = (*at, f"f:{name}")
            if name in sent:
                yield from self._unsent(steps, sent[name], inner)
            elif not any(step[0] == "k" for step in subset_at(self._known, steps) or ()):
                yield steps

    def _may_go(self, steps: Steps) -> bool:
        if len(steps) < 2 or steps[0] == "f:status" or "f:metadata" in steps:
            return False
        if steps[-1] in _SPARED or steps[-2] in _SPARED or _is_key_field(steps):
            return False
        value = value_at(self._merged, steps)
        return not _holds_spared(value) and not any(covers(path, steps) for path in self._initial)


def _holds_spared(value: Any) -> bool:
    return isinstance(value, dict) and any(
        f"f:{name}" in _SPARED or _holds_spared(inner) for name, inner in value.items()
    )


def _is_key_field(steps: Steps) -> bool:
    return len(steps) > 1 and steps[-2][0] == "k" and steps[-1][2:] in identity(steps[-2])


def _is_named_item(step: str) -> bool:
    """Whether the item is keyed by its name, so that someone added it, as with a container.

    An item with another key, such as a port, may be one of ours whose key was edited.
    """
    return step[0] == "k" and identity(step).keys() == {"name"}


def _step(item: Any, known: FieldSet) -> str | None:
    """The step for an item of a list, also one that nobody owns yet. `None` in an atomic list."""
    if (step := step_of(item, known)) is not None:
        return step
    keyed = next((step for step in known if step[0] == "k"), None)
    return item_step(item, identity(keyed)) if keyed and isinstance(item, dict) else None


def _merged(live: Any, sent: Any, known: FieldSet) -> Any:
    if isinstance(live, dict) and isinstance(sent, dict):
        inner = {
            name: _merged(live.get(name), value, known.get(f"f:{name}", {}))
            for name, value in sent.items()
        }
        return live | inner
    if not (isinstance(live, list) and isinstance(sent, list) and known.keys() - {"."}):
        return sent
    # The order does not matter: the paths in a refusal refer to the list that we send for trial.
    rest = {_step(item, known) or repr(item): item for item in live}
    steps = [_step(item, known) or repr(item) for item in sent]
    ours = [
        _merged(rest.pop(step, None), item, known.get(step, {}))
        for step, item in zip(steps, sent, strict=True)
    ]
    return [*ours, *rest.values()]
