"""The same objects once more, in a second namespace or under a second name.

The second must get what the first has, and neither its coming nor its going may harm the first.
"""

import linecache
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from controllerkit._json import Json, field_at
from controllerkit.apply import SET_LABEL
from controllerkit.objects import kind_of
from controllerkit.testing._check.baseline import Baseline, Moot, Trial
from controllerkit.testing._check.differences import Difference, changed_fields, only, said
from controllerkit.testing._check.fields import COUNT, path_text, strings_in, value_text, word
from controllerkit.testing._check.lens import View
from controllerkit.testing._check.script import namespace
from controllerkit.testing._check.world import OUTSIDE, Ref, Snapshot, owners_of, uid_of, wishes_of

# Such a field names something else, even where it is spelt like the object.
_NO_NAME = re.compile("(namespace|image|repository|engine|type|kind|class(name)?|plan|tier)$", re.I)
_SELECTING = ("Deployment", "StatefulSet", "DaemonSet", "Service")


def twins(base: Baseline, how: str) -> Iterator[Trial]:
    """`how` is "namespace" or "name"."""
    if how == "name" or any(ref.namespace for ref in base.subjects):
        where = "in a second namespace" if how == "namespace" else "under a second name"
        for number in range(1, base.deletion):
            title = f"With the objects of step {number} also {where}"
            yield Trial(f"{how}:{number}", title, partial(_run, base, how, number))


async def _run(base: Baseline, how: str, number: int) -> None:
    stage, inputs = base.stage, base.script.up_to(number)
    firsts = [obj for obj in inputs if Ref.of(obj) in base.subjects]
    homes = {Ref.of(obj).namespace for obj in firsts} - {""}
    if how == "namespace":
        renamed = {name: f"{name[:62]}2" for name in homes}
        copy = partial(_moved, renamed)
    else:
        renamed = {Ref.of(obj).name: f"{Ref.of(obj).name}2" for obj in firsts}
        copy = partial(_renamed, renamed)
    copies = [new for obj in inputs if Ref.of(new := copy(obj)) != Ref.of(obj)]
    seconds = {Ref.of(copy(obj)) for obj in firsts} - base.subjects
    copied = set(map(Ref.of, copies))
    if not seconds or base.script.inputs & copied:
        raise Moot
    async with stage.trial(base.subjects | seconds):
        for name in renamed.values() if how == "namespace" else ():
            await stage.apply([namespace(name)])
        await base.reach(number)
        stage.life.wake_all()  # What one more run changes is not the doing of the second.
        before = await stage.rest()
        _refuse_chosen_names(base, how, firsts, base.lens.view(before))
        await base.give(copies)
        state = await stage.rest()
        if not any(stage.life.reconciles(state[ref]) for ref in seconds & state.keys()):
            raise Moot("the operator does not watch the second objects")
        relates = await _relates(base, copies, seconds)

        def together(state: Snapshot) -> Iterable[Difference]:
            if relates:
                return
            yield from _harm(base, before, state, renamed)
            is_refused = any(map(stage.life.waits_for, seconds))
            if not is_refused and _conditions(state, seconds) == _conditions(state, base.subjects):
                yield from _lacks(base, before, state, firsts, copied)
            yield from _overlaps(before, {r: o for r, o in state.items() if r not in copied})
            yield from _shared_secrets(base, before, state)

        def alone_again(state: Snapshot) -> Iterable[Difference]:
            yield from base.stuck(state, seconds)
            for each in _harm(base, before, state, renamed, strictly=True):
                if not relates or each.how == "count":
                    yield each

        await base.expect(together)
        # Now the first meets the children of the second, and their runs overlap.
        stage.life.in_turns = False
        stage.life.wake_all()
        await base.expect(together)
        if base.deletion in base.steps:
            await stage.delete(sorted(seconds))
            await base.expect(alone_again)


async def _relates(base: Baseline, copies: list[Json], seconds: set[Ref]) -> bool:
    """An operator that lists what was copied means the first and the second to bear on each other.

    Within one namespace, a list of a kind that it does not reconcile may be for its children.
    """
    listed = base.stage.life.listed()
    for obj in copies:
        resource = await base.stage.world.client.resolve(kind_of(obj))
        places = {at for *kind, at in listed if kind == [resource.gvk.group, resource.plural]}
        if "" in places or (places and Ref.of(obj) in seconds):
            return True
    return False


def _conditions(state: Snapshot, refs: set[Ref]) -> set[tuple[str, str, str]]:
    return {
        (ref.kind, each["type"], each["status"])
        for ref in refs & state.keys()
        for each in field_at(state[ref], ("status", "conditions")) or ()
    }


def _moved(namespaces: dict[str, str], obj: Json) -> Json:
    part = "name" if obj["kind"] == "Namespace" else "namespace"
    if (new := namespaces.get(obj["metadata"].get(part))) is None:
        return obj
    return obj | {"metadata": obj["metadata"] | {part: new}}


def _renamed(names: dict[str, str], obj: Json) -> Json:
    """An input that is named after an object is copied too, and what refers to either follows."""

    def rename(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if _NO_NAME.search(k) else rename(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(rename, value))
        for old, new in names.items() if isinstance(value, str) else ():
            value = word(old).sub(new, value)
        return value

    if obj["kind"] == "Namespace" and obj["metadata"]["name"] not in names:
        return obj
    return obj | {part: rename(obj[part]) for part in ("metadata", *wishes_of(obj))}


def _refuse_chosen_names(base: Baseline, how: str, firsts: list[Json], view: View) -> None:
    """If a spec names what is made for it, then a copy of the spec asks for the same thing."""
    homes, names = ({Ref.of(obj)[part] for obj in firsts} for part in (2, 3))
    texts = {t for obj in firsts for t in strings_in(wishes_of(obj)) if t and t not in homes}
    if how == "name":
        texts = {t for t in texts if not any(word(name).search(t) for name in names)}
    for ref, group in view.items():
        if ref in base.script.inputs or (how == "namespace" and ref.namespace in homes):
            continue
        if _is_from_a_manifest(base, group[0].obj, names):
            raise Moot(f"{ref} is named by a manifest, which a copy would ask for too")
        is_outside = ref == OUTSIDE
        for made in (
            map(path_text, group[0].fields) if is_outside else [f"{ref.namespace}/{ref.name}"]
        ):
            if how == "name" and any(word(name).search(made) for name in names):
                continue
            if chosen := next((text for text in sorted(texts) if word(text).search(made)), None):
                raise Moot(f'the spec chooses the name "{chosen}", which a copy would ask for too')


def _is_from_a_manifest(base: Baseline, obj: Json, names: set[str]) -> bool:
    """Whether it is a member of a set, and named neither after its owner nor by the code."""
    if SET_LABEL not in obj["metadata"].get("labels", ()):
        return False
    ref = Ref.of(obj)
    if any(word(name).search(f"{ref.namespace}/{ref.name}") for name in names):
        return False
    source = "".join(
        linecache.getlines(base.stage.tap.places.get((ref, ""), "").rpartition(":")[0])
    )
    return not any(f"{quote}{ref.name}{quote}" in source for quote in "\"'")


def _harm(
    base: Baseline,
    before: Snapshot,
    after: Snapshot,
    renamed: dict[str, str],
    strictly: bool = False,
) -> Iterator[Difference]:
    """What the first has lost. An object that both use may grow, and its counters may move on."""
    kept = {ref: obj for ref, obj in after.items() if ref in before}
    old, new = base.lens.view(before), base.lens.view(kept)
    for ref, group in old.items():
        one, other = only(old, ref), only(new, ref)
        if len(new.get(ref, ())) < len(group):
            if ref.kind != "Job":
                yield Difference("count", ref, (), len(group), len(new.get(ref, ())))
        elif one and other and uid_of(one.obj) != uid_of(other.obj):
            yield Difference("replaced", ref)
        elif one and other:
            is_its_own = ref in base.subjects or len(owners_of(other.obj)) == 1
            for each in changed_fields(ref, one.fields, other.fields):
                was, now = value_text(each.expected), value_text(each.actual)
                is_taken = any(
                    word(first).search(was) and not word(first).search(now) for first in renamed
                )
                is_gone = each.actual is None and (strictly or each.path[-1] != COUNT)
                if each.expected is not None and (is_its_own or is_taken or is_gone):
                    yield each


def _lacks(
    base: Baseline, before: Snapshot, after: Snapshot, firsts: list[Json], copies: set[Ref]
) -> Iterator[Difference]:
    """What was made for the first, and not for the second."""
    uids = {uid_of(before[ref]) for ref in map(Ref.of, firsts) if ref in before}
    names = [word(Ref.of(obj).name) for obj in firsts]
    new = Counter(ref.kind for ref in after.keys() - before.keys() - copies)
    for ref in sorted(before.keys() - base.script.inputs - base.states[0].keys()):
        owners = {each["uid"] for each in owners_of(after.get(ref, before[ref]))}
        if (owners and owners <= uids) or (not owners and any(n.search(ref.name) for n in names)):
            new[ref.kind] -= 1
            if new[ref.kind] < 0:
                [alias] = base.lens.view({ref: before[ref]})
                yield said(f"the second gets nothing like {alias}", alias)


def _shared_secrets(base: Baseline, before: Snapshot, after: Snapshot) -> Iterator[Difference]:
    """Values that were generated for the first, and that the second has got too."""
    secrets = {ref: obj for ref, obj in after.items() if ref.kind == "Secret"}
    theirs = {
        v for ref in secrets.keys() - before.keys() for v in secrets[ref].get("data", {}).values()
    }
    # One that nobody owns, such as a certificate authority, is there for all.
    theirs -= {
        v for obj in secrets.values() if not owners_of(obj) for v in obj.get("data", {}).values()
    }
    for ref in sorted(secrets.keys() & before.keys()):
        for name, value in secrets[ref].get("data", {}).items():
            if value in theirs and (ref, ("data", name)) in base.lens.random:
                yield said(f"the second gets the value that was generated for {name} of {ref}", ref)


def _overlaps(before: Snapshot, after: Snapshot) -> Iterator[Difference]:
    """Workloads and Services of the two that select the same Pods."""
    added = sorted(ref for ref in after.keys() - before.keys() if ref.kind in _SELECTING)
    # Without a workload of their own, two Services may be meant to lead to a third party's Pods.
    for new in added if any(ref.kind != "Service" for ref in added) else ():
        selector = after[new]["spec"].get("selector")
        for old in sorted(before) if selector else ():
            if old[:3] == new[:3] and before[old]["spec"].get("selector") == selector:
                yield said(f"{old} and {new} select the same Pods", old)
