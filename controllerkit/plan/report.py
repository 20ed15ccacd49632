"""A plan as text for people, as data, and as an exit code."""

import difflib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from controllerkit._json import Json
from controllerkit._masking import HIDDEN
from controllerkit._text import abridged, printable
from controllerkit.objects import Key
from controllerkit.plan.changes import Change
from controllerkit.plan.fields import ABSENT, FieldChange
from controllerkit.plan.findings import Plan
from controllerkit.plan.overlay import Actor

# Pieces of text, each with its style.
Line = list[tuple[str, str]]

_SIGNS = {
    "delete": ("-", "red"),
    "recreate": ("-/+", "red"),
    "change": ("~", "yellow"),
    "create": ("+", "green"),
    "temporary": ("+/-", "green"),
    "unknown": ("?", "magenta"),
    "status": ("~", "dim"),
}
_TITLES = {
    "failed": "Failed",
    "stopped": "Stopped a call that",
    "forbidden": "Forbidden",
    "not-run": "Not run",
    "dropped": "Dropped",
    "unknown": "Unknown",
    "unsettled": "Unfinished",
    "waiting": "Would wait",
}
_DIGESTS = "controllerkit.dev/digests"
_DELETIONS_SHOWN = 50
_NAMES_SHOWN, _FIELDS_SHOWN, _LONGEST_VALUE, _LINES_OF_A_TEXT = 3, 20, 160, 20


def exit_code(plan: Plan, *, status: bool) -> int:
    return 2 if plan.gaps else int(bool(_listed(plan, status)))


def as_data(plan: Plan, *, status: bool) -> Json:
    def fields(changes: Iterable[FieldChange]) -> list[Json]:
        return [{k: v for k, v in each._asdict().items() if v is not ABSENT} for each in changes]

    def actor(who: Actor | None) -> Json | None:
        return who and who._asdict() | {"key": str(who.key)}

    def entry(change: Change) -> Json:
        return {
            "action": change.action,
            "cluster": change.cluster,
            "apiVersion": change.api_version,
            "kind": change.kind,
            **change.key._asdict(),
            "fields": fields([*change.fields, *(change.status if status else ())]),
            "onTheWay": fields(change.on_the_way),
            "restartsPods": change.restarts,
            "stopsPods": change.stops,
            "afterRollout": change.after_rollout,
            "notes": change.notes,
            "by": [actor(each) for each in sorted(change.actors, key=str)],
        }

    return {
        "server": plan.server,
        "operatorNamespace": plan.operator_namespace,
        "complete": not plan.gaps,
        "summary": _summary(plan, status),
        "changes": [entry(each) for each in _listed(plan, status)],
        "given": [entry(each) for each in plan.given],
        "waiting": [{"by": actor(who), "message": why} for who, why in plan.waits],
        "gaps": [{"cause": g.cause, "message": g.message, "by": actor(g.actor)} for g in plan.gaps],
        "notes": plan.notes,
    }


def as_lines(plan: Plan, *, status: bool, verbose: bool) -> Iterator[Line]:
    most = None if verbose else _NAMES_SHOWN
    for line in _lines(plan, status, most):
        yield [(printable(text), style) for text, style in line]


def _lines(plan: Plan, status: bool, most: int | None) -> Iterator[Line]:
    yield [(f'Plan for {plan.server}, as the operator in "{plan.operator_namespace}"', "dim")]
    if plan.given:
        yield from ([], [("Given with -f:", "bold")])
        yield from _changes(plan.given, False, most)
    if listed := _listed(plan, status):
        yield from ([], [("The operator would then do this:", "bold")]) if plan.given else [[]]
        yield from _changes(listed, status, most)
    if plan.waits:
        yield from ([], [("These would go on waiting:", "bold")])
        yield from _by_message(((who, "", why) for who, why in plan.waits), most, "")
    if plan.gaps:
        yield from ([], [("The plan is incomplete:", "bold red")])
        titles = {c: t if c == "stopped" else f"{t}:" for c, t in _TITLES.items()}
        yield from _by_message(
            ((g.actor, f"{titles[g.cause]} ", g.message) for g in plan.gaps), most, "red"
        )
    yield []
    yield from ([(note, "dim")] for note in plan.notes)
    if hidden := sum(bool(each.status) for each in plan.changes if not status):
        yield [
            (f"The status of {_count(hidden, 'object')} would change; --status shows how.", "dim")
        ]
    if unready := [str(each.key) for each in plan.changes if any(map(_turns_unready, each.status))]:
        yield [(f"Ready would no longer be true for {_names(sorted(unready), most)}.", "yellow")]
    yield [(_summary(plan, status), "bold")]


def _turns_unready(change: FieldChange) -> bool:
    return change[:2] == ("status.conditions[Ready].status", "True")


def _listed(plan: Plan, status: bool) -> list[Change]:
    """The changes to show, the most harmful first."""

    def place(change: Change) -> tuple[Any, ...]:
        rank = list(_SIGNS).index(change.action)
        return (
            rank,
            not (change.restarts or change.stops),
            change.cluster or "",
            bool(change.key.namespace),
            change.kind,
            change.key,
        )

    return sorted((c for c in plan.changes if status or c.action != "status"), key=place)


def _changes(changes: list[Change], status: bool, most: int | None) -> Iterator[Line]:
    """Changes that differ only in their object's name are folded into one."""
    groups: dict[str, list[tuple[Change, list[Line]]]] = {}
    for change in changes:
        fields = change.fields if change.action != "create" or most is None else []
        # These digests only repeat what the other fields say.
        fields = [each for each in fields if most is None or _DIGESTS not in each.path] or fields
        detours = [each._replace(path=f"{each.path} (for a while)") for each in change.on_the_way]
        shown = [*fields, *detours, *(change.status if status else ())]
        kept = shown if most is None else shown[:_FIELDS_SHOWN]
        body = [line for each in kept for line in _field(each, most)]
        if left := len(shown) - len(kept):
            body.append([(f"    and {_count(left, 'more field')}; -v shows all", "bold")])
        marks = (
            change.action,
            change.kind,
            bool(change.restarts),
            change.after_rollout,
            change.notes,
        )
        # Whole values are compared, since those that are shown may be cut short.
        values = [(path, _value(old), _value(new)) for path, old, new in shown]
        groups.setdefault(_nameless(repr(values), change.key) + repr(marks), []).append(
            (change, body)
        )
    for group in groups.values():
        (first, body), members = group[0], [change for change, _ in group]
        sign, colour = _SIGNS[first.action]
        names = [f"{c.key} in {c.cluster}" if c.cluster else str(c.key) for c in members]
        count = f" ({len(names):,})" if names[1:] else ""
        room = most and (_DELETIONS_SHOWN if first.action in ("delete", "recreate") else most)
        line = [(f"{sign} {first.kind}{count} {_names(names, room)}", f"bold {colour}")]
        if pods := sum(change.restarts for change in members):
            line.append((f"      restarts {_count(pods, 'Pod')}", "bold red"))
        if pods := sum(change.stops for change in members):
            line.append((f"      stops {_count(pods, 'Pod')}", "bold red"))
        notes = [*first.notes, *["after a rollout that is taken to succeed"] * first.after_rollout]
        yield [*line, *([(f"      ({'; '.join(notes)})", "dim")] if notes else ())]
        if any(other != body for _, other in group):
            body = [[(_nameless(text, first.key), style) for text, style in each] for each in body]
        yield from body


def _field(change: FieldChange, most: int | None) -> Iterator[Line]:
    path, old, new = change
    if isinstance(old, str) and isinstance(new, str) and "\n" in old.strip() + new.strip():
        lines = list(difflib.unified_diff(old.split("\n"), new.split("\n"), lineterm="", n=1))[2:]
        lines = ["..." if line.startswith("@@") else line for line in lines[1:]]
        yield [(f"    {path}:", "")]
        for line in lines if most is None else abridged(lines, _LINES_OF_A_TEXT):
            yield [(f"      {line}", {"-": "red", "+": "green"}.get(line[:1], "dim"))]
        return
    was, now = (_value(each) for each in (old, new))
    if most is not None and max(len(was), len(now)) > _LONGEST_VALUE:
        # Show the place at which they begin to differ.
        same = next(
            (i for i, (a, b) in enumerate(zip(was, now, strict=False)) if a != b),
            min(len(was), len(now)),
        )
        start = same - 20 if same > _LONGEST_VALUE // 2 else 0
        was, now = (_cut(text, start) for text in (was, now))
    yield [
        (f"    {path}: ", ""),
        (was, "dim" if old is ABSENT else "red"),
        (" -> ", ""),
        (now, "dim" if new is ABSENT else "green"),
    ]


def _value(value: Any) -> str:
    if value is ABSENT:
        return "(none)"
    return HIDDEN if value == HIDDEN else json.dumps(value, ensure_ascii=False)


def _cut(text: str, start: int) -> str:
    end = start + _LONGEST_VALUE
    return f"{'...' * bool(start)}{text[start:end]}{'...' * (len(text) > end)}"


def _by_message(
    items: Iterable[tuple[Actor | None, str, str]], most: int | None, style: str
) -> Iterator[Line]:
    groups: dict[tuple[str, str], list[tuple[Actor | None, str]]] = {}
    for actor, title, message in items:
        key = actor and actor.key
        folded = _nameless(message, key) if isinstance(key, Key) else message
        groups.setdefault((title, folded), []).append((actor, message))
    for (title, folded), group in groups.items():
        messages = {message for _, message in group}
        yield [(f"  {title}", style), (messages.pop() if len(messages) == 1 else folded, "")]
        if actors := sorted(str(actor) for actor, _ in group if actor):
            yield [(f"      {_names(actors, most)}", "dim")]


def _summary(plan: Plan, status: bool) -> str:
    listed = _listed(plan, status)
    busy = {(a.cluster, a.key, a.controller) for change in listed for a in change.actors}
    totals, affected = {}, {}
    for what, actors in plan.reconciled.items():
        totals[what] = len({(a.cluster, a.key) for a in actors})
        affected[what] = len(
            {(a.cluster, a.key) for a in actors if (a.cluster, a.key, a.controller) in busy}
        )
    ending = f" {_count(len(plan.waits), 'key')} would go on waiting." if plan.waits else ""
    ending += " The plan is incomplete." if plan.gaps else ""
    if not listed:
        subjects = " and ".join(f"{count:,} {what[count != 1]}" for what, count in totals.items())
        verdict = "No changes found" if plan.gaps else "No changes"
        return f"{verdict} for {subjects or 'anything'}.{ending}"
    subjects = " and ".join(
        f"{affected[w]:,} of {totals[w]:,} {w[totals[w] != 1]}" for w in totals if affected[w]
    )
    counts = Counter[str](change.action for change in listed)
    words = {"unknown": "unknown", "temporary": "temporary", "status": "with a new status"}
    order = ("create", "change", "recreate", "delete", "temporary", "status", "unknown")
    parts = [f"{counts[a]:,} {words.get(a, f'to {a}')}" for a in order if counts[a]]
    pods = sum(change.restarts for change in listed)
    restarts = f" {_count(pods, 'Pod')} would restart." if pods else ""
    return f"{subjects or 'Objects'} would change: {', '.join(parts)}.{restarts}{ending}"


def _nameless(text: str, key: Key) -> str:
    for mark, name in (("<name>", key.name), ("<namespace>", key.namespace)):
        if name and name in text:
            parts = text.split(name)
            text = parts[0]
            for part in parts[1:]:
                is_word = not (text[-1:].isalnum() or part[:1].isalnum())
                text += (mark if is_word else name) + part
    return text


def _names(names: list[str], most: int | None) -> str:
    if most is None or len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most:,} more"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
