"""`check` finds each planted bug, and nothing in the mended twins or in other correct operators."""

from functools import partial

import pytest

from controllerkit.testing import CheckFailed, check
from controllerkit.testing._check.options import DISTURBANCES
from tests.check import bugs, correct


def operator_of(case, *, bug):
    if case.disturbance == "process":
        return f"tests.check.bugs:set_order_{'with_its_bug' if bug else 'mended'}"
    return partial(case.make, bug)


def test_each_disturbance_has_a_bug_to_find():
    assert {case.disturbance.partition(":")[0] for case in bugs.CASES.values()} == {*DISTURBANCES}


@pytest.mark.parametrize("name", bugs.CASES)
async def test_it_finds_the_bug(plane, name):
    case = bugs.CASES[name]
    with pytest.raises(CheckFailed) as raised:
        await check(
            operator_of(case, bug=True),
            *case.steps,
            probe=case.probe,
            only=case.disturbance,
            control_plane=plane,
        )
    assert case.shows in str(raised.value)


@pytest.mark.parametrize("name", bugs.CASES)
async def test_it_passes_the_mended_twin(plane, name):
    case = bugs.CASES[name]
    operator = operator_of(case, bug=False)
    report = await check(operator, *case.steps, probe=case.probe, control_plane=plane)
    assert any(trial.startswith(case.disturbance) for trial in report.trials)


@pytest.mark.parametrize("name", correct.CASES)
async def test_it_raises_no_false_alarm(plane, name):
    make, steps = correct.CASES[name]
    report = await check(make, *steps, control_plane=plane)
    assert len(report.trials) > 15
