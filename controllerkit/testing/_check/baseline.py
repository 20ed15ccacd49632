"""The runs that nothing disturbs, and holding a trial to what they have shown."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from fnmatch import fnmatchcase
from time import monotonic
from typing import NamedTuple

from controllerkit._json import Json
from controllerkit.client import ApiResource
from controllerkit.errors import ApiError, ConfigError
from controllerkit.testing._check.differences import Difference, compare, lost_on_the_way, said
from controllerkit.testing._check.fields import path_text
from controllerkit.testing._check.lens import TIME, View
from controllerkit.testing._check.script import Script
from controllerkit.testing._check.stage import Stage, Unsettled
from controllerkit.testing._check.tap import Written
from controllerkit.testing._check.world import OUTSIDE, Ref, Snapshot

Judge = Callable[[Snapshot], Iterable[Difference]]

# Real seconds in which an operator that has timers must do nothing new, to count as finished.
_PATIENCE, _PATIENCE_WHILE_WAITING = 1.0, 3.0
_LONGEST_LINGER = 10


class Trial(NamedTuple):
    """`title` tells the disturbance, and `place` is the line of the write that it breaks."""

    name: str
    title: str
    run: Callable[[], Awaitable[None]]
    place: str = ""


class Found(Exception):
    """Ends a trial that has shown these differences."""

    def __init__(self, differences: list[Difference]) -> None:
        self.differences = differences


class Moot(Exception):
    """Ends a trial that can show nothing. Its text, if any, says why."""


def _is_scheduled(ref: Ref) -> bool:
    return TIME in ref.name or (ref.kind == "Job" and "*" in ref.name)


def symptom_of(differences: Iterable[Difference]) -> frozenset[object]:
    return frozenset(each.symptom for each in differences)


class Baseline:
    """`states[n]` is the state after step n, and `writes[n]` are the operator's in that step.

    The step `deletion` follows the script's last, and deletes the `subjects`.
    """

    def __init__(self, stage: Stage, script: Script, ignore: Iterable[str]) -> None:
        self.stage, self.script, self.lens = stage, script, stage.lens
        self.deletion = script.last + 1
        self.states: list[Snapshot] = []
        self.writes: dict[int, list[Written]] = {}
        self.subjects: set[Ref] = set()
        self.cached: set[ApiResource] = set()
        # What went wrong in the deletion, in which case no other trial goes so far.
        self.deletion_trouble: list[Difference] = []
        self.is_deletable = True
        self.notes: dict[str, None] = {}
        self.known_symptoms: set[frozenset[object]] = set()
        self._ignore = list(ignore)
        self._slowness: dict[int, float] = {}
        self._fresh: dict[int, Snapshot] = {}

    @property
    def steps(self) -> range:
        """Every step that trials may play."""
        return range(1, self.deletion + (self.is_deletable and not self.deletion_trouble))

    def name_of(self, number: int) -> str:
        return "the deletion" if number == self.deletion else f"step {number}"

    def view(self, number: int) -> View:
        return self.lens.view(self.states[number])

    def trial(self) -> AbstractAsyncContextManager[None]:
        return self.stage.trial(self.subjects)

    async def record(self) -> None:
        """Run the steps twice. Raises `ConfigError` if the operator does not get through them."""
        async with self.trial():
            self.states.append(await self.stage.rest())
            for number in range(1, self.deletion):
                self.states.append(await self._record_step(number))
            self._refuse_idle_steps()
            self.states.append(await self._record_deletion())
        await self.run_again()
        self.stage.is_learning = False

    async def run_again(self, pause: float = 0) -> None:
        """One more undisturbed run, to learn what is random, or with `pause` depends on speed."""
        async with self.trial():
            await self.stage.rest()
            for number in self.steps:
                await self.begin(number)
                await asyncio.sleep(pause)
                await self._learn_from(number, await self._rest_as_long(number))
                self.writes.setdefault(number, list(self.stage.tap.writes))
                if number == self.script.last:
                    await self._learn_restless(self.stage.life.wake_all, pause)

    async def begin(self, number: int) -> None:
        self.stage.tap.writes = []
        if number == self.deletion:
            await self.stage.delete(sorted(self.subjects))
        else:
            await self.stage.apply(self.script.step(number))

    async def play(self, last: int) -> Snapshot:
        """Play the steps up to this one undisturbed, so that what differs in them is random."""
        state = await self.stage.rest()
        for number in range(1, last + 1):
            await self.begin(number)
            state = await self._rest_as_long(number)
            if self._excusing(compare(self.lens, self.view(number), self.lens.view(state))):
                state = await self._learn_from(number, state)
        return state

    async def reach(self, number: int) -> Snapshot:
        """Go to this step's inputs at once."""
        await self.stage.rest()
        await self.give(self.script.up_to(number))
        return await self._rest_as_long(number, at_once=True)

    async def fresh(self, number: int, *, anew: bool = False) -> View:
        """The state of an operator that was given this step's inputs at once."""
        if number > 1 and (anew or number not in self._fresh):
            async with self.trial():
                await self.reach(number)
                state = await self.expect(lambda _: ())
            if number in self._fresh:
                self.lens.learn(self._fresh[number], state)
            self._fresh[number] = state
        return self.lens.view(self._fresh.get(number) or self.states[number])

    async def give(self, objects: Iterable[Json]) -> None:
        """Apply inputs that the user did not write in this order, and that may not be allowed."""
        try:
            await self.stage.apply(objects)
        except ApiError as error:
            raise Moot(f"the server refuses its objects: {error}") from None

    async def finish(self, first: int, before: Snapshot) -> None:
        """Hold the step that has begun, and each later one, to the undisturbed run."""
        for number in self.steps[first - 1 :]:
            if number > first:
                await self.begin(number)
            before = await self.expect(self._judge_of(number, before))

    async def expect(self, judge: Judge, *, may_fail: bool = False) -> Snapshot:
        """Return the state once it is right, or raise what outlasts the operator's timers."""

        def faults(state: Snapshot) -> list[Difference]:
            failures = [] if may_fail else self._failures()
            return self._excusing([*failures, *judge(state)])

        state = await self.stage.rest()
        if not (found := faults(state)):
            return state
        if symptom_of(found) not in self.known_symptoms:
            async for state in self.stage.wait_out(_PATIENCE + sum(self._slowness.values())):
                if not (now := faults(state)):
                    return state
                found = [each for each in found if each.symptom in symptom_of(now)]
        raise Found(found) if found else Moot

    def require_none(self, differences: Iterable[Difference]) -> None:
        if found := self._excusing(list(differences)):
            raise Found(found)

    def stuck(self, state: Snapshot, subjects: Iterable[Ref]) -> list[Difference]:
        waits = "".join(f"; {each}" for each in self.stage.life.waits())
        return [
            said(f"{ref} is never deleted: it keeps {', '.join(finalizers)}{waits}", ref)
            for ref in sorted(subjects)
            if ref in state and ref not in self.stage.world.fixtures
            if (finalizers := state[ref]["metadata"].get("finalizers"))
        ]

    def _judge_of(self, number: int, before: Snapshot) -> Judge:
        def judge(state: Snapshot) -> Iterable[Difference]:
            if number == self.deletion and (stuck := self.stuck(state, self.subjects)):
                return stuck
            clean = self.view(number - 1), self.view(number)
            trial = self.lens.view(before), self.lens.view(state)
            return [
                *compare(self.lens, clean[1], trial[1]),
                *lost_on_the_way(self.lens, clean, trial),
            ]

        return judge

    def _failures(self) -> list[Difference]:
        return [said(each) for each in self.stage.life.failures()]

    def _excusing(self, found: list[Difference]) -> list[Difference]:
        """Leave out what the user ignores, and what an earlier trial has left outside."""
        first, inherited = self.states[0].get(OUTSIDE), self.stage.outside_at_start
        if first != inherited and first and inherited:
            views = (self.lens.view({OUTSIDE: each}) for each in (first, inherited))
            dirty = {each.path[:-1] for each in compare(self.lens, *views)}
            found = [
                each
                for each in found
                if each.ref != OUTSIDE or not any(each.path[: len(at)] == at for at in dirty)
            ]
        return [each for each in found if not self._is_ignored(each)]

    def _is_ignored(self, each: Difference) -> bool:
        for pattern in self._ignore if each.ref else ():
            assert each.ref is not None
            what, _, field = pattern.partition(":")
            kind, _, name = what.partition("/")
            path = "" if each.how == "said" else path_text(each.path)
            is_within = path == field or path.startswith((f"{field}.", f"{field}[", f"{field} "))
            is_named = fnmatchcase(each.ref.name, name or "*")
            if (
                kind.lower() in (each.ref.kind.lower(), "*")
                and is_named
                and (is_within or not field)
            ):
                return True
        return False

    async def _record_step(self, number: int) -> Snapshot:
        stage = self.stage
        try:
            await self.begin(number)
        except ApiError as error:
            raise ConfigError(f"the server refuses step {number}: {error}") from None
        try:
            await stage.rest()
            if stage.life.timers():
                await self._learn_restless(stage.life.fire_timers)
            state = await self._linger(number, await stage.snapshot())
        except Unsettled as error:
            raise Unsettled(f"in step {number}, {error}") from None
        if (failure := next(stage.life.failures(), None)) is not None:
            raise Unsettled(f"in step {number}, {failure}")
        self.notes |= dict.fromkeys(f"after step {number}, {each}" for each in stage.life.waits())
        objects = stage.world.objects
        inputs = self.script.inputs & objects.keys()
        self.subjects |= {ref for ref in inputs if stage.life.reconciles(objects[ref])}
        self.cached |= stage.cached_kinds()
        return state

    def _refuse_idle_steps(self) -> None:
        """A check of an operator that has made nothing, and only waits, would pass for nothing."""
        made = {ref for state in self.states for ref in state} - self.script.inputs - {OUTSIDE}
        is_outside_alike = all(s.get(OUTSIDE) == self.states[0].get(OUTSIDE) for s in self.states)
        waits = self.subjects and all(map(self.stage.life.waits_for, self.subjects))
        if waits and is_outside_alike and made <= self.states[0].keys():
            wait = next(self.stage.life.waits())
            raise Moot(f"it makes nothing, and {wait}; add what it waits for to a step")

    async def _record_deletion(self) -> Snapshot:
        try:
            await self.begin(self.deletion)
            await self._linger(self.deletion, await self.stage.rest())
            return await self.expect(lambda state: self.stuck(state, self.subjects))
        except ApiError as error:
            self.is_deletable = False
            self.notes[f"the deletion was not tried, since the server refuses it: {error}"] = None
        except Found as found:
            self.deletion_trouble = found.differences
        except (Unsettled, Moot) as error:
            self.deletion_trouble = [said(str(error) or "the deletion does not end")]
        return await self.stage.snapshot()

    async def _linger(self, number: int, state: Snapshot) -> Snapshot:
        """Wait for an operator that takes real time, and note how long it took."""
        began, end, states = monotonic(), self.stage.tap.waited + _LONGEST_LINGER, [state]
        while self.stage.tap.waited < end:
            is_held_up = any(self.stage.life.waits()) or any(self.stage.life.failures())
            patience = _PATIENCE_WHILE_WAITING if is_held_up else _PATIENCE
            async for later in self.stage.linger(patience):
                if not self.lens.is_alike(states[-1], later):
                    states.append(later)
                    self._slowness[number] = monotonic() - began
                    break
            else:
                return states[-1]
        # What changes for ever, such as an age, is not worth waiting for.
        self.lens.learn_restless(*states[-3:])
        if self.lens.is_alike(*states[-2:]):
            del self._slowness[number]
        return states[-1]

    async def _rest_as_long(self, number: int, *, at_once: bool = False) -> Snapshot:
        """Rest, and where the first run took real time, give this one as much."""
        state = await self.stage.rest()
        if number == self.deletion and self.stuck(state, self.subjects):
            async for state in self.stage.wait_out(_PATIENCE_WHILE_WAITING):
                if not self.stuck(state, self.subjects):
                    break
        if seconds := self._slowness.get(number, 0) or (at_once and sum(self._slowness.values())):
            async for state in self.stage.linger(seconds + _PATIENCE / 2):
                if not compare(self.lens, self.view(number), self.lens.view(state)):
                    break
        return state

    async def _learn_from(self, number: int, state: Snapshot) -> Snapshot:
        """Mask what is random. An object that comes only in some runs would leave us blind."""

        def lacking(state: Snapshot) -> Ref | None:
            self.lens.learn_names(self.states[number], state)
            for each in self._excusing(
                compare(self.lens, self.view(number), self.lens.view(state))
            ):
                # What a schedule makes depends on the time at which a run happens.
                if each.how == "count" and each.ref and not _is_scheduled(each.ref):
                    return each.ref
            return None

        if lacking(state):
            async for state in self.stage.linger(_PATIENCE_WHILE_WAITING):
                if not lacking(state):
                    break
        if ref := lacking(state):
            raise Moot(
                f"undisturbed runs differ in {ref} after {self.name_of(number)}; does the operator "
                "keep state from one run to the next, outside the cluster or in a module?"
            )
        self.lens.learn(self.states[number], state)
        return state

    async def _learn_restless(self, wake: Callable[[], None], pause: float = 0) -> None:
        """The first extra run may finish something. What each of the next two changes is noise."""
        states: list[Snapshot] = []
        for _ in range(3):
            await asyncio.sleep(pause if states else 0)
            wake()
            await self.stage.until_idle()
            states.append(await self.stage.snapshot())
        self.lens.learn_restless(*states)
