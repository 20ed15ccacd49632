"""Other values that the schema allows, one field at a time. Each must be survived, and undone."""

import copy
import random
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from controllerkit._json import Json
from controllerkit._sample import Sample
from controllerkit.errors import ApiError
from controllerkit.objects import kind_of
from controllerkit.testing._check.baseline import Baseline, Found, Moot, Trial, symptom_of
from controllerkit.testing._check.differences import Difference, compare, said, stale
from controllerkit.testing._check.fields import path_text, value_text
from controllerkit.testing._check.lens import is_bookkeeping
from controllerkit.testing._check.world import Ref, Snapshot, wishes_of

Steps = tuple[str | int, ...]

_CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"
# A count may stand for so many objects.
_LARGEST = 12
_MOST_CHOICES = 6
# Of a part that the steps leave out, such as a whole Pod template, only so much is tried.
_DEEPEST_UNSET, _MOST_UNSET_FIELDS = 2, 12


async def variations(base: Baseline, seed: int) -> list[Trial]:
    """The seed orders them, and so decides which are tried if the time does not suffice."""
    client, trials = base.stage.world.client, []
    inputs = reversed(base.script.up_to(base.script.last))
    for obj in {o["kind"]: o for o in inputs if Ref.of(o) in base.subjects}.values():
        resource = await client.resolve(kind_of(obj))
        if "." not in resource.gvk.group or not (crd := await client.get(_CRD, str(resource))):
            continue
        [version] = [v for v in crd["spec"]["versions"] if v["name"] == resource.gvk.version]
        root = version["schema"]["openAPIV3Schema"]
        schema = root | {"properties": wishes_of(root.get("properties", {}))}
        numbers: dict[str, int] = {}
        given: Json = ({"spec": {}} if "spec" in schema["properties"] else {}) | obj
        for steps, value, varied in _within(schema, given, (), 0):
            field = path_text(tuple(s if isinstance(s, str) else f"[{s}]" for s in steps))
            name = ".".join(map(str, steps))
            numbers[name] = numbers.get(name, 0) + 1
            change = "left out" if value is None else f"set to {value_text([value])[1:-1]}"
            trials.append(
                Trial(
                    f"vary:{obj['kind']}:{name}:{numbers[name]}",
                    f"With {field} of {Ref.of(obj)} {change}, or once that is undone",
                    partial(_run, base, obj, varied),
                )
            )
    random.Random(seed).shuffle(trials)
    return trials


async def _run(base: Baseline, obj: Json, varied: Json) -> None:
    stage = base.stage
    async with base.trial():
        before = await base.reach(base.script.last)
        stage.life.crashes.clear()
        await _give(base, varied)
        between = await stage.rest()
        # A crash that a retry gets over may have had another cause.
        if crashes := stage.life.crashes if any(stage.life.failures()) else ():
            base.require_none([said(crashes[-1])])
        await _give(base, obj)

        def judge(state: Snapshot) -> Iterator[Difference]:
            first, second, third = map(base.lens.view, (before, between, state))
            faults, kept = stale(base.lens, first, second, third, stage.tap.initial)
            if any(each.how == "field" for each in kept):
                raise Moot  # A claim cannot shrink, whatever the operator does.
            yield from faults

        try:
            await base.expect(judge)
        except Found as found:
            # A counter may move in one direction only. It moves again if the change is repeated.
            await _give(base, varied)
            again = compare(base.lens, base.lens.view(between), base.lens.view(await stage.rest()))
            counters = symptom_of(each for each in again if is_bookkeeping(each.path))
            base.require_none(each for each in found.differences if each.symptom not in counters)


async def _give(base: Baseline, obj: Json) -> None:
    try:
        await base.stage.apply([obj])
    except ApiError:
        raise Moot from None  # A rule or a webhook forbids it, which is what they are for.


def _within(schema: Json, value: Any, at: Steps, unset: int) -> Iterator[tuple[Steps, Any, Any]]:
    """For each variation inside `value`: the field, its new value, and all of the new `value`."""
    if isinstance(value, list) and value and "items" in schema:
        parts: dict[Any, Json] = {0: schema["items"]}
    elif isinstance(value, dict):
        parts = dict(schema.get("properties", {}))
    else:
        return
    if unset and (unset > _DEEPEST_UNSET or len(parts) > _MOST_UNSET_FIELDS):
        return
    for step, inner in parts.items():
        given = value[step] if isinstance(value, list) else value.get(step)
        is_optional = isinstance(step, str) and step not in schema.get("required", ())
        usual = inner.get("default") if given is None else given
        start = _sample(inner) if usual is None else usual
        others = [each for each in (start, *_others(inner, start)) if each != usual]
        if is_optional and given is not None and given != inner.get("default"):
            others.append(None)
        for other in others:
            yield (*at, step), other, _with(value, step, other)
        for steps, other, whole in _within(inner, start, (*at, step), unset + (usual is None)):
            yield steps, other, _with(value, step, whole)


def _sample(schema: Json) -> Any:
    return Sample({"properties": {"spec": schema}}).value["spec"]


def _with(container: Any, step: Any, value: Any) -> Any:
    changed = copy.copy(container)
    if value is None:
        del changed[step]
    else:
        changed[step] = value
    return changed


def _others(schema: Json, value: Any) -> list[Any]:
    """The edges of what the schema allows, and a neighbour of the value."""
    if "enum" in schema:
        return [each for each in schema["enum"] if each not in (value, None)][:_MOST_CHOICES]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        low, high = schema.get("minimum", 0), schema.get("maximum", value + 1)
        edges = (
            max(low, 0),
            low if low > -_LARGEST else 0,
            value + 1,
            high if high <= _LARGEST else value,
        )
        return [each for each in dict.fromkeys(edges) if each != value and low <= each <= high]
    if isinstance(value, str):
        # A new last digit keeps the form of a version, a size or a name.
        neighbour = re.sub(r"\d(?=\D*$)", lambda digit: str(int(digit[0]) % 9 + 1), value)
        return [*filter(value.__ne__, ["", f"{value}2" if neighbour == value else neighbour])]
    if isinstance(value, list):
        return [
            value[:length] for length in (0, 1) if schema.get("minItems", 0) <= length < len(value)
        ]
    if isinstance(value, dict) and isinstance(inner := schema.get("additionalProperties"), dict):
        return [each for each in ({}, value | {"sample": _sample(inner)}) if each != value]
    return []
