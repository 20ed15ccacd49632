"""Faults of the operator's process and network, after which it must reach the same states."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial

from controllerkit._json import Json
from controllerkit.client import ApiResource
from controllerkit.testing._check.baseline import Baseline, Trial
from controllerkit.testing._check.differences import Difference, changed_fields, said
from controllerkit.testing._check.lens import TIME, Lens, paired
from controllerkit.testing._check.tap import Break, Written
from controllerkit.testing._check.world import Ref, Snapshot, uid_of

# Runs the operator under its nth hash seed, without awaiting these tasks, and gives its failures.
NewProcess = Callable[[int, list[str]], Awaitable[list[str]]]

# Two strings are in the same order in a set under half of all hash seeds.
_PROCESSES = 4
# A line that writes one object so often in a step polls, and has shown what it does.
_MOST_REPEATS = 6
_BREAKS: dict[Break, str] = {
    "crash": "After a crash that follows",
    "unsent": "After a crash just before",
    "lost": "After a lost reply to",
}


def broken_writes(base: Baseline, how: Break) -> Iterator[Trial]:
    async def run(number: int, write: int) -> None:
        async with base.trial():
            before = await base.play(number - 1)
            base.stage.tap.planned = how, write
            await base.begin(number)
            await base.finish(number, before)

    # Within the cluster, a crash before a write is the same as one after the previous write.
    for number in base.steps if how != "unsent" or base.stage.probe else ():
        for write, (what, place) in enumerate(base.writes[number], 1):
            if base.writes[number][:write].count(Written(what, place)) > _MOST_REPEATS:
                continue
            title = f"{_BREAKS[how]} `{what}`{place and f' ({place})'}, in {base.name_of(number)}"
            yield Trial(f"{how}:{number}:{write}", title, partial(run, number, write), place)


def downtimes(base: Baseline) -> Iterator[Trial]:
    async def run(number: int) -> None:
        async with base.trial():
            before = await base.play(number - 1)
            await base.stage.stop()
            await base.begin(number)
            while await base.stage.let_kubernetes_act():
                pass
            await base.stage.start()
            await base.finish(number, before)

    for number in base.steps:
        title = f"When the operator is down during {base.name_of(number)}"
        yield Trial(f"downtime:{number}", title, partial(run, number))


def stale_caches(base: Baseline) -> Iterator[Trial]:
    async def run(number: int, resource: ApiResource) -> None:
        async with base.trial():
            before = await base.play(number - 1)
            base.stage.tap.hold_back(resource)
            await base.begin(number)
            await base.finish(number, before)

    for number in base.steps:
        old, new = base.states[number - 1 : number + 1]
        changed = {ref[:2] for ref in old | new if old.get(ref) != new.get(ref)}
        for resource in sorted(base.cached, key=str):
            if resource.gvk[::2] in changed:
                kind = resource.gvk.kind
                title = f"With a stale cache of {resource}, in {base.name_of(number)}"
                yield Trial(f"stale:{number}:{kind}", title, partial(run, number, resource))


def restarts(base: Baseline, in_new_process: NewProcess | None) -> Iterator[Trial]:
    stage, last = base.stage, base.script.last

    async def run(number: int) -> None:
        async with base.trial():
            before = await base.play(number)
            await _until_the_time_differs(base.lens, before)
            await stage.restart()
            await base.expect(partial(_changes, base.lens, before))

    async def run_elsewhere(number: int) -> None:
        assert in_new_process is not None
        async with base.trial():
            before = await base.play(number)
            for seed in range(1, max(2, _PROCESSES // last) + 1):
                await stage.stop()
                failures = await in_new_process(
                    seed + number * _PROCESSES, sorted(stage.endless_tasks)
                )
                await stage.world.refresh(everything=True)
                found = [*map(said, failures), *_changes(base.lens, before, await stage.snapshot())]
                await stage.start()
                base.require_none(found)

    for number in range(1, last + 1):
        yield Trial(
            f"restart:{number}", f"After a restart that follows step {number}", partial(run, number)
        )
    for number in range(1, last + 1) if in_new_process else ():
        title = f"After a restart in a new process that follows step {number}"
        yield Trial(f"process:{number}", title, partial(run_elsewhere, number))


async def _until_the_time_differs(lens: Lens, state: Snapshot) -> None:
    """A restart within the second would write the same time into a `spec` again."""
    fields = (each for g in lens.view(state).values() for seen in g for each in seen.fields.items())
    if any(path[0] == "spec" and TIME in str(value) for path, value in fields):
        await asyncio.sleep(1)


def _changes(lens: Lens, before: Snapshot, after: Snapshot) -> Iterable[Difference]:
    """All that has changed, since within one run nothing is random."""
    old, new = lens.view(before, exact=True), lens.view(after, exact=True)
    for ref in sorted(old | new):
        ones, others = old.get(ref, []), new.get(ref, [])
        if len(ones) != len(others):
            yield Difference("count", ref, (), len(ones), len(others))
        elif {uid_of(each.obj) for each in ones} != {uid_of(each.obj) for each in others}:
            yield Difference("replaced", ref)
        else:
            for one, other in paired(ones, others):
                changes = list(changed_fields(ref, one.fields, other.fields))
                yield from changes or _undone(ref, one.obj, other.obj)


def _undone(ref: Ref, old: Json, new: Json) -> list[Difference]:
    """A Deployment's generation also counts changes to its annotations, which are bookkeeping."""
    before, after = old["metadata"], new["metadata"]
    if before.get("generation") == after.get("generation") or old.get("spec") != new.get("spec"):
        return []
    if before.get("annotations") != after.get("annotations"):
        return []
    return [said(f"{ref} was changed, and changed back", ref)]
