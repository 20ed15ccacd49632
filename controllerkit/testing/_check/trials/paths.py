"""Other ways to the same inputs, which must not leave anything of the way behind."""

from collections.abc import Iterable, Iterator
from functools import partial

from controllerkit.client import ApiResource
from controllerkit.testing._check.baseline import Baseline, Moot, Trial, symptom_of
from controllerkit.testing._check.differences import Difference, compare, stale
from controllerkit.testing._check.lens import View
from controllerkit.testing._check.trials.deletion import new_leftovers
from controllerkit.testing._check.world import Snapshot


def left_stale(base: Baseline, fresh: View, before: Snapshot, after: Snapshot) -> list[Difference]:
    """The faults of a change from `before` to `after`. What is kept by design becomes a note."""
    views = base.lens.view(before), base.lens.view(after)
    faults, kept = stale(base.lens, fresh, *views, base.stage.tap.initial)
    for each in kept:
        base.notes[f"{each.ref} depends on earlier steps, which is taken to be meant"] = None
    return faults


def direct(base: Baseline) -> Iterator[Trial]:
    async def run(number: int) -> None:
        earlier, fresh = await base.fresh(number - 1), await base.fresh(number, anew=True)

        def judge(state: Snapshot) -> Iterable[Difference]:
            # What differed a step ago was judged then, and may be history that this step leaves.
            old = symptom_of(compare(base.lens, earlier, base.lens.view(before)))
            return [d for d in left_stale(base, fresh, before, state) if d.symptom not in old]

        async with base.trial():
            before = await base.play(number - 1)
            await base.begin(number)
            await base.expect(judge)

    for number in range(2, base.deletion):
        title = f"After step {number}, against an operator that was given its objects directly"
        yield Trial(f"direct:{number}", title, partial(run, number))


def unseen(base: Baseline) -> Iterator[Trial]:
    """The operator is down during two steps, and so never sees the first of them."""

    async def run(number: int) -> None:
        is_last = number == base.script.last
        fresh = {} if is_last else await base.fresh(number + 1)
        async with base.trial():
            before = await base.play(number - 1)
            await base.stage.stop()
            await base.begin(number)
            await base.begin(number + 1)
            await base.stage.start()
            await base.expect(
                partial(new_leftovers, base) if is_last else partial(judge, number, fresh, before)
            )

    def judge(number: int, fresh: View, before: Snapshot, state: Snapshot) -> Iterable[Difference]:
        anyway = symptom_of(compare(base.lens, fresh, base.view(number + 1)))
        return [
            each for each in left_stale(base, fresh, before, state) if each.symptom not in anyway
        ]

    for number in base.steps[1:-1]:
        title = f"When the operator never sees step {number}, in {base.name_of(number + 1)}"
        yield Trial(f"unseen:{number}", title, partial(run, number))


def recreations(base: Baseline) -> Iterator[Trial]:
    """The objects are deleted, and new ones of the same names follow before the operator knows."""
    stage, world = base.stage, base.stage.world

    async def run(number: int, resource: ApiResource | None) -> None:
        fresh = await base.fresh(number)
        async with base.trial():
            await base.play(max(1, number - 1))
            if resource is None:
                await stage.stop()
            else:
                stage.tap.hold_back(resource)
            await base.begin(base.deletion)
            if resource is not None:
                await stage.until_idle(ends_lag=False)
            await world.refresh()
            if (base.subjects - world.fixtures.keys()) & world.objects.keys():
                if resource is None:
                    raise Moot  # A finalizer makes the operator see the deletion.
                await base.expect(lambda state: base.stuck(state, base.subjects))
            await base.give(base.script.up_to(number))
            if resource is None:
                await stage.start()
            await base.expect(partial(judge, fresh))

    def judge(fresh: View, state: Snapshot) -> Iterable[Difference]:
        found = compare(base.lens, fresh, base.lens.view(state))
        remains = compare(base.lens, base.view(0), base.view(base.deletion))
        kept = {each.ref for each in remains if each.ref not in base.script.inputs}
        if not kept:
            return found
        # The new objects may make use of what is kept, and say so.
        found = [each for each in found if each.ref not in kept and each.path[:1] != ("status",)]
        return [each for each in found if each.how == "field" or each.actual == 0]

    for number in range(1, base.deletion) if base.deletion in base.steps else ():
        title = f"When the objects are deleted, and made again as in step {number},"
        yield Trial(
            f"recreate:{number}:down", f"{title} with the operator down", partial(run, number, None)
        )
        used = {
            ref[:2] for ref in base.states[number] if ref not in base.script.inputs - base.subjects
        }
        for resource in sorted(base.cached, key=str):
            if resource.gvk[::2] in used:
                name, lag = (
                    f"recreate:{number}:{resource.gvk.kind}",
                    f"with a stale cache of {resource}",
                )
                yield Trial(name, f"{title} {lag}", partial(run, number, resource))
