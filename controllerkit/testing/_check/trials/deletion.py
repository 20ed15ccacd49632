"""Deleting the reconciled objects, which must end, and take along what was made for them."""

from collections.abc import Iterator

import msgspec

from controllerkit._json import Json
from controllerkit.apply import SET_LABEL
from controllerkit.testing._check.baseline import Baseline, Trial, symptom_of
from controllerkit.testing._check.differences import Difference, compare, is_kept, said
from controllerkit.testing._check.fields import COUNT, strings_in, word
from controllerkit.testing._check.lens import Seen
from controllerkit.testing._check.world import OUTSIDE, Ref, Snapshot, owners_of, wishes_of

# By convention, a spec with such a policy asks for things to outlast it.
_KEEPING = {"retain", "orphan", "keep"}


def deletions(base: Baseline) -> Iterator[Trial]:
    last = base.script.last
    inputs = sorted(r for r in base.script.inputs - base.subjects if r.kind != "Namespace")

    async def plainly() -> None:
        async with base.trial():
            await base.play(last)
            await base.begin(base.deletion)
            await base.expect(lambda state: leftovers(base, state))

    async def inputs_first() -> None:
        async with base.trial():
            await base.play(last)
            await base.stage.delete(inputs)
            await base.stage.rest()
            await base.begin(base.deletion)
            # Without its credentials, an operator may have to leave what is outside.
            await base.expect(lambda s: [d for d in new_leftovers(base, s) if d.ref != OUTSIDE])

    if base.is_deletable:
        yield Trial("delete:plain", "After the reconciled objects are deleted", plainly)
    if inputs and base.deletion in base.steps:
        names = ", ".join(map(str, inputs[:3])) + (" and the other inputs" if inputs[3:] else "")
        yield Trial("delete:inputs", f"When the deletion follows that of {names}", inputs_first)


def new_leftovers(base: Baseline, state: Snapshot) -> list[Difference]:
    """Those that the undisturbed deletion does not have."""
    usual = symptom_of(leftovers(base, base.states[base.deletion]))
    return [each for each in leftovers(base, state) if each.symptom not in usual]


def leftovers(base: Baseline, state: Snapshot) -> list[Difference]:
    if stuck := base.stuck(state, base.subjects):
        return stuck
    found, view, at_start = [], base.lens.view(state), base.view(0)
    subjects = [obj for ref, obj in base.states[base.script.last].items() if ref in base.subjects]
    specs = {text for obj in subjects for text in strings_in(wishes_of(obj))}
    retains = not _KEEPING.isdisjoint(map(str.lower, specs))
    given = {Ref.of(obj): obj for obj in base.script.up_to(base.script.last)}
    keeps_claims = any(ref.kind == "PersistentVolumeClaim" for ref in view.keys() - given.keys())
    for ref, group in view.items():
        obj = group[0].obj
        if ref == OUTSIDE:
            outside = ({ref: each[ref]} for each in (at_start, view))
            found += [] if retains else _outside(compare(base.lens, *outside))
        elif ref in given:
            found += _finalizers_on(ref, obj, given[ref])
        elif ref in at_start or ref in base.stage.world.fixtures or owners_of(obj):
            pass
        elif (
            retains
            or (is_kept(ref, obj) and ref.kind != "Job")
            or Ref("", "Namespace", "", ref.namespace)
            in view.keys() - given.keys() - base.stage.world.fixtures.keys()
            # The data is of no use without its password.
            or (ref.kind == "Secret" and keeps_claims)
            or _is_an_orphaned_set(obj, subjects)
            or not _is_specific(ref, group[0], subjects, specs)
        ):
            base.notes[f"{ref} stays after the deletion, which is taken to be meant"] = None
        else:
            found.append(said(f"{ref} is left behind", ref))
    return found


def _outside(differences: list[Difference]) -> list[Difference]:
    """What is there and was not at the start. A counter that has moved on is no leftover."""
    return [each for each in differences if each.expected is None or each.path[-1] == COUNT]


def _finalizers_on(ref: Ref, obj: Json, given: Json) -> list[Difference]:
    added = {*obj["metadata"].get("finalizers", ())} - {*given["metadata"].get("finalizers", ())}
    ours = sorted(name for name in added if not name.startswith("kubernetes.io/"))
    return [said(f"{ref} keeps the finalizer {name}", ref) for name in ours]


def _is_an_orphaned_set(obj: Json, subjects: list[Json]) -> bool:
    """A set needs a finalizer, unless the code says `orphan=True`."""
    is_of_a_set = any(label.startswith(SET_LABEL) for label in obj["metadata"].get("labels", ()))
    return is_of_a_set and not any(each["metadata"].get("finalizers") for each in subjects)


def _is_specific(ref: Ref, seen: Seen, subjects: list[Json], specs: set[str]) -> bool:
    """Whether it was made for these objects. One that does not mention them may serve all."""
    text = msgspec.json.encode([ref.name, *seen.fields, *seen.fields.values()]).decode()
    is_named = any(word(each["metadata"]["name"]).search(text) for each in subjects)
    return is_named or ref.name in specs or "<uid>" in ref.name
