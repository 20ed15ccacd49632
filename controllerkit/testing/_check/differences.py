"""How two states differ, and which differences are an operator's fault."""

import re
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, Literal, NamedTuple

from controllerkit._json import Json
from controllerkit.apply import RECORD_LABEL, why_it_stays
from controllerkit.objects import GVK
from controllerkit.testing._check.fields import COUNT, Fields, Path, path_text
from controllerkit.testing._check.lens import TIME, Lens, Seen, View, is_bookkeeping, paired
from controllerkit.testing._check.world import Ref, uid_of

_JOB = ("batch", "Job")
# The words by which, by convention, a status tells of the past.
_LAST = re.compile(r"last(?![a-z])")
_MISHAPS = re.compile("fail|error|retr[yi]|attempt", re.I)
_PAST = re.compile("initial|first|original|previous|history|highest|peak", re.I)

How = Literal["count", "field", "apart", "replaced", "regenerated", "said"]


class Difference(NamedTuple):
    """For a `count`, the values are numbers of objects. `None` is a field that is absent.

    What is `said` has its whole text in `actual`, and a part of it that every run has in `path`.
    """

    how: How
    ref: Ref | None
    path: Path = ()
    expected: Any = None
    actual: Any = None

    @property
    def symptom(self) -> tuple[object, ...]:
        return self.how, self.ref, self.path


def said(text: str, ref: Ref | None = None) -> Difference:
    return Difference("said", ref, (text.partition(": ")[0],), actual=text)


def compare(lens: Lens, expected: View, actual: View) -> list[Difference]:
    found: list[Difference] = []
    for ref in sorted(expected | actual):
        ours, theirs = expected.get(ref, []), actual.get(ref, [])
        if lens.is_unsteady(ref, ()):
            continue
        if len(ours) != len(theirs):
            found.append(Difference("count", ref, (), len(ours), len(theirs)))
        for one, other in paired(ours, theirs):
            found += [
                each
                for each in changed_fields(ref, one.fields, other.fields)
                if not lens.is_unsteady(ref, each.path)
                and ((ref, each.path) not in lens.random or None in (each.expected, each.actual))
                and not _tells_what_happened(each, one.fields, other.fields)
            ]
    # A size tells nothing more than the entries that differ.
    detailed = {
        (d.ref, d.path[:n]) for d in found if COUNT not in d.path for n in range(len(d.path))
    }
    found = [d for d in found if d.path[-1:] != (COUNT,) or (d.ref, d.path[:-1]) not in detailed]
    return [*found, *_come_apart(lens, expected, actual)]


def _tells_what_happened(each: Difference, one: Fields, other: Fields) -> bool:
    """Whether it is a part of a status that a disturbance may rightly leave its mark on."""
    path = each.path
    if path[:1] != ("status",):
        return False
    if path[1:2] == ("conditions",):
        # A condition that has never applied may be absent, or false.
        states = {fields.get((*path[:3], "status")) for fields in (one, other)}
        return states == {None, "False"} and path[2] != "[Ready]"
    is_a_number = isinstance(each.expected or each.actual, int)
    return any(_LAST.match(step) or (is_a_number and _MISHAPS.search(step)) for step in path)


def changed_fields(ref: Ref, one: Fields, other: Fields) -> Iterator[Difference]:
    for path in one | other:
        if one.get(path) != other.get(path):
            yield Difference("field", ref, path, one.get(path), other.get(path))


def field_of(view: View, ref: Ref | None, path: Path) -> Any:
    seen = only(view, ref)
    return seen and seen.fields.get(path)


def only(view: View, ref: Ref | None) -> Seen | None:
    group = view.get(ref, []) if ref else []
    return group[0] if len(group) == 1 else None


def _come_apart(lens: Lens, expected: View, actual: View) -> Iterator[Difference]:
    """A random value that is repeated, such as a password in a URL, is repeated in each run."""
    values = [
        (at, ours, theirs)
        for at in sorted(lens.random)
        if (ours := field_of(expected, *at)) and (theirs := field_of(actual, *at))
    ]
    for (first, *ones), (second, *others) in combinations(values, 2):
        was_shared, is_shared = map(lens.have_in_common, ones, others)
        if was_shared and not is_shared:
            yield Difference("apart", *second, f"{first[0]}: {path_text(first[1])}")


def lost_on_the_way(
    lens: Lens, clean: tuple[View, View], trial: tuple[View, View]
) -> Iterator[Difference]:
    """The objects and the random values that last through a step, but did not in this trial."""
    for ref in sorted(trial[1]):
        was, stays, before, after = (only(view, ref) for view in (*clean, *trial))
        if not (was and stays and before and after):
            continue
        lasts = uid_of(was.obj) == uid_of(stays.obj)
        if lasts and uid_of(before.obj) != uid_of(after.obj) and ref[:2] != _JOB:
            yield Difference("replaced", ref)
            continue
        for change in changed_fields(ref, before.fields, after.fields):
            value = was.fields.get(change.path)
            is_random = (ref, change.path) in lens.random and value == stays.fields.get(change.path)
            if value and is_random and not _tells_what_happened(change, {}, {}):
                yield Difference("regenerated", ref, change.path)


def is_applied(obj: Json) -> bool:
    return any(each["operation"] == "Apply" for each in obj["metadata"].get("managedFields", ()))


def is_kept(ref: Ref, obj: Json) -> bool:
    """Whether it holds data, is protected from pruning, or is the record of finished work."""
    if why_it_stays(GVK(ref.group, "", ref.kind), obj, applied=True) and ref.kind != "StatefulSet":
        return True
    return ref[:2] == _JOB or (ref.kind == "Pod" and obj["status"].get("phase") == "Succeeded")


class Stale(NamedTuple):
    faults: list[Difference]
    kept: list[Difference]


def stale(
    lens: Lens,
    fresh: View,
    before: View,
    after: View,
    initial: Mapping[Ref, set[tuple[str, ...]]],
) -> Stale:
    """What a change of the inputs has left as it was `before`, though a `fresh` start differs.

    What the change did rewrite may differ too: that is history, such as the previous image.
    """
    faults: list[Difference] = []
    kept: list[Difference] = []
    found = compare(lens, fresh, after)
    # A name may count the changes, so one that is new stands for one of its kind that is missing.
    new = [d.ref[:3] for d in found if d.ref and d.ref not in before and d.ref not in fresh]
    for each in found:
        ref, path = each.ref, each.path
        assert ref is not None
        obj = (after.get(ref) or fresh[ref])[0].obj
        if each.how == "count":
            if each.actual != len(before.get(ref, ())):
                continue
            if not each.actual and ref[:3] in new:
                new.remove(ref[:3])
                continue
            # A Secret that was created once holds values that cannot be made again.
            is_once = ref.kind == "Secret" and not is_applied(obj) and each.actual > each.expected
            stays = is_once or (
                is_kept(ref, obj) and (ref[:2] == _JOB or each.actual > each.expected)
            )
        elif _is_history(each, before, after):
            continue
        else:
            names = tuple(step for step in path if not step.startswith("["))
            is_initial = any(names[: len(field)] == field for field in initial.get(ref, ()))
            stays = is_initial or (is_kept(ref, obj) and ref.kind != "Namespace")
        (kept if stays else faults).append(each)
    # A status may repeat what is kept, and the record of a set lists it.
    echoes = {(str(each.expected), str(each.actual)) for each in kept if each.how == "field"}
    return Stale([d for d in faults if not _follows_from(d, echoes, after)], kept)


def _is_history(each: Difference, before: View, after: View) -> bool:
    path, values = each.path, (each.expected, each.actual)
    if each.how == "apart":
        return False
    if TIME in values or path[-1] == COUNT:
        return True
    if path[:2] == ("status", "conditions"):
        if path[-1] != "status":
            return True
    elif is_bookkeeping(path) and (_PAST.search(path_text(path)) or _is_a_log(each, before, after)):
        return True
    if isinstance(each.expected, tuple) and isinstance(each.actual, tuple):
        if sorted(map(str, each.expected)) == sorted(map(str, each.actual)):
            return True
        if not is_bookkeeping(path):
            return False  # A list that each change adds to is as wrong as one that stays.
    assert each.ref is not None
    return each.actual not in [seen.fields.get(path) for seen in before.get(each.ref, ())]


def _is_a_log(each: Difference, before: View, after: View) -> bool:
    """Whether it is in a list that the change has added an item to."""
    old, new = only(before, each.ref), only(after, each.ref)
    depth = next((n for n, step in enumerate(each.path) if step.startswith("[")), None)
    if not (old and new) or depth is None:
        return False
    had, has = (
        {path[depth : depth + 1] for path in seen.fields if path[:depth] == each.path[:depth]}
        for seen in (old, new)
    )
    return has > had


def _follows_from(each: Difference, echoes: set[tuple[str, str]], after: View) -> bool:
    if each.path[:1] == ("status",):
        return (str(each.expected), str(each.actual)) in echoes
    return each.how == "field" and any(
        map(is_a_record, after.get(each.ref, ()) if each.ref else ())
    )


def is_a_record(seen: Seen) -> bool:
    return RECORD_LABEL in seen.obj["metadata"].get("labels", ())
