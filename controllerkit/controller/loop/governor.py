"""The governor, which slows a key that runs again and again while nothing outside changes.

A round is a run that writes, or that asks to run again at once. A key's rounds add up while each
run follows from the last: by such a request, or by a change that is an echo. An echo is the key's
own write, a write by another key that is itself going round, or somebody's prompt answer in the
fields that the key has just written. Anything else starts the count again.

To tell an echo, objects must be decoded. So the first few rounds are counted without looking.
"""

import asyncio
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

import msgspec

from controllerkit._backoff import Backoff
from controllerkit.client import Write
from controllerkit.controller.loop.activity import Activity, CacheChange, paths_of
from controllerkit.controller.loop.run import Run, Trigger
from controllerkit.objects import FieldPath, Key

if TYPE_CHECKING:
    from controllerkit.controller.loop.key_table import KeyState, KeyTable

# A delay shorter than this is no wait at all.
AT_ONCE_SECONDS = 0.01
# From so many rounds on, a key's writes are marked, its wakes are judged, and it is slowed. Marks
# come first, so that two keys which wake each other find each other's.
_MARKED, _JUDGED, _SLOWED = 4, 8, 40
# A run that writes and returns `Requeue()` is a step of a state machine, and counts for less.
_STEP = 1 / 8
_PAUSES = Backoff(1, 60)
_PROMPT_SECONDS = 0.5
# Whoever writes more often than this between two runs of a key is not just answering it.
_MOST_ANSWERS = 3
_MARK_SECONDS = 150.0  # Longer than any pause.
_WRITERS_OF_AN_OBJECT = 8
_EXISTENCE: FieldPath = ()
_WRITABLE_METADATA = ("labels", "annotations", "finalizers", "ownerReferences")


class Mark(msgspec.Struct):
    """The parts of one object that a key has written, and when.

    With `is_exact` it saw them change. Otherwise they are all that it sent, which may be far more.
    """

    parts: set[FieldPath]
    is_exact: bool
    at: float
    writer: "KeyState"


class Governor:
    def __init__(self, keys: "KeyTable") -> None:
        self._keys = keys
        self._marks = keys.runtime.marks

    def count(self, run: Run, *, at_once: bool, is_requeue: bool) -> None:
        """Count a run that has ended. With `at_once`, it has asked for the next without a wait."""
        keys, activity = self._keys, run.activity
        wrote = activity is not None and activity.writes.count > 0
        if not (wrote or at_once or keys.peek(run.key).rounds):
            return
        state = keys.state(run.key)
        if not state.follows_on or state.cause is Trigger.ENQUEUE:
            state.cool_down()
        state.follows_on, state.answers = False, 0
        if not (wrote or at_once):
            return
        was_slowed = state.rounds >= _SLOWED
        state.rounds += _STEP if wrote and at_once and is_requeue and not was_slowed else 1
        if activity is not None and state.rounds >= _MARKED:
            self._mark(run.key, state, activity)
        if state.rounds >= _SLOWED:
            state.not_before = _now() + _PAUSES.delay(int(state.rounds - _SLOWED))
            if not was_slowed:
                self._warn(run)

    def judge(self, key: Hashable, change: CacheChange, run: Run | None = None) -> None:
        """Start the count again, unless this change is an echo. `run` is the one that it met."""
        state = self._keys.peek(key)
        if state.rounds < _JUDGED or (run is not None and run.record().writes.caused(change)):
            return
        rounds, is_answer = self._rounds_behind(state, change)
        if rounds < _JUDGED:
            state.rounds, state.not_before, state.is_answered = rounds, 0, False
        elif is_answer:
            state.is_answered = True
            state.answers += 1
            if state.answers > _MOST_ANSWERS and state.rounds >= _SLOWED:
                # The other side may be a loop too, so go back only to the shortest pause.
                state.rounds = _SLOWED
                state.not_before = min(state.not_before, _now() + _PAUSES.delay(0))

    def pause(self, key: Hashable) -> float:
        """Note that the key's next run follows from its last, and return how long it must wait."""
        if not (state := self._keys.peek(key)).rounds:
            return 0
        state.follows_on = True
        return state.not_before and max(0, state.not_before - _now())

    def holds_back(self, key: Hashable) -> bool:
        state = self._keys.peek(key)
        return state.follows_on and state.not_before > _now()

    def _rounds_behind(self, state: "KeyState", change: CacheChange) -> tuple[float, bool]:
        """The rounds of whoever is taken to have made this change, and if it is another process."""
        marks = self._marks.get(self._object_of(change))
        if not marks:
            return _MARKED, False
        parts, now, rounds = _changed_parts(change), _now(), state.rounds
        unexplained, is_answer = set(parts), True
        # A key that was slowed for going round all alone has nobody who answers it.
        is_alone = state.rounds >= _SLOWED and not state.is_answered
        for mark in marks.values():
            if mark.writer is state and (is_alone or not mark.is_exact):
                continue
            must_be_prompt = mark.writer is state and state.rounds < _SLOWED
            is_recent = now - mark.at <= (_PROMPT_SECONDS if must_be_prompt else _MARK_SECONDS)
            if is_recent and mark.writer.rounds >= _MARKED and parts & mark.parts:
                unexplained -= mark.parts
                is_answer = is_answer and mark.writer is state
                # A write wakes its readers before its own run has been counted.
                rounds = min(rounds, mark.writer.rounds + 1)
        return _MARKED if unexplained else rounds, is_answer

    def _mark(self, key: Hashable, state: "KeyState", activity: Activity) -> None:
        """What a write has changed is known if the key watches the object. Else go by its body."""
        keys, written = self._keys, dict[Hashable, set[FieldPath]]()
        for change in filter(activity.writes.caused, activity.changes):
            written.setdefault(self._object_of(change), set()).update(_changed_parts(change))
        seen = set(written)
        for plural, name, write in activity.writes.all():
            if (obj := (keys.cluster, plural, name)) not in seen:
                written.setdefault(obj, set()).update(_sent_parts(write))
        for each, parts in written.items():
            marks = self._marks[each] = self._marks.get(each, {})
            mark, last = Mark(parts, each in seen, _now(), state), marks.pop((keys.name, key), None)
            if last and last.is_exact and not mark.is_exact and last.writer is state:
                mark = last  # The key watches this object, so this write has changed nothing.
            marks[keys.name, key] = mark
            if len(marks) > _WRITERS_OF_AN_OBJECT:
                del marks[next(iter(marks))]

    def _object_of(self, change: CacheChange) -> tuple[str | None, str, Key]:
        entry, resource = change.new or change.old, change.cache.resource
        assert entry is not None
        return self._keys.cluster, resource.plural if resource else "", entry.key

    def _warn(self, run: Run) -> None:
        changes = run.activity.changes if run.activity else ()
        self._keys.log.warning(
            "key keeps running while nothing outside changes; slowing it",
            key=str(run.key),
            woken_by=str(self._keys.cause(run.key)),
            fields=sorted({".".join(path) for change in changes for path in paths_of(change)}),
        )


def _now() -> float:
    return asyncio.get_running_loop().time()


def _part(path: FieldPath) -> FieldPath:
    """The status is one part of an object, and so is each field of its other sections."""
    return path[:1] if path[:1] == ("status",) else path[:2]


def _changed_parts(change: CacheChange) -> set[FieldPath]:
    if change.old is None or change.new is None:
        return {_EXISTENCE}
    # A cache that shows no difference has left out what changed.
    hidden = "status" if change.old.generation == change.new.generation else "spec"
    return set(map(_part, paths_of(change))) or {(hidden,)}


def _sent_parts(write: Write) -> Iterator[FieldPath]:
    if write.verb in ("create", "delete"):
        yield _EXISTENCE
    elif write.subresource == "status":
        yield ("status",)
    elif isinstance(write.body, list):
        yield from (_part(tuple(step["path"].split("/")[1:])) for step in write.body)
    elif isinstance(write.body, dict):
        if write.verb == "apply":
            yield _EXISTENCE
        for section, fields in write.body.items():
            for name in fields if isinstance(fields, dict) else ():
                if section != "metadata" or name in _WRITABLE_METADATA:
                    yield _part((section, name))
