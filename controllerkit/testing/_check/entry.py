"""`check`, which starts the control plane, and runs the operator here or in a new process."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import msgspec

from controllerkit._loading import check_file
from controllerkit.manager import Manager
from controllerkit.testing._check.checker import JANITOR, Settings, run_check
from controllerkit.testing._check.options import Options
from controllerkit.testing._check.process import Order, in_new_process
from controllerkit.testing._check.report import CheckFailed, CheckReport
from controllerkit.testing._check.script import Step, read_step
from controllerkit.testing._control_plane import ControlPlane

Operator = str | os.PathLike[str] | Callable[[], Manager]


async def check(
    operator: Operator,
    *steps: Step,
    probe: Callable[[], Any] | None = None,
    only: Iterable[str] | str = (),
    skip: Iterable[str] | str = (),
    ignore: Iterable[str] | str = (),
    allow: Iterable[str] | str = (),
    seed: int = 0,
    timeout: float = 1800,
    control_plane: ControlPlane | None = None,
) -> CheckReport:
    """Run the steps under each disturbance, and raise `CheckFailed` if that shows a bug.

    `operator` is named as for the command, such as `"shop.main"`, and then runs in a process of its
    own, which imports it afresh for each start. A function that returns a new manager runs in this
    process instead, where the variables of its module outlive a restart.

    Each step is the path of a manifest, an object, or a list of objects. `probe` returns state from
    outside the cluster as plain data, and may be async. `only`, `skip`, `ignore`, `allow`, `seed`
    and `timeout` are the command's options. It also raises `CheckFailed` if the time runs out
    before the last trial, and `ConfigError` if the operator fails the steps undisturbed.

    A `control_plane` saves the start of one. It must have no controllers, and no other user. Run
    one check at a time in a process.
    """
    __tracebackhide__ = True
    options = Options(_listed(only), _listed(skip), _listed(ignore), _listed(allow), seed, timeout)
    repeat = 'only="{}"' + (f", seed={seed}" if seed else "")
    report = await report_on(operator, steps, options, repeat, probe=probe, plane=control_plane)
    if report.findings or report.skipped:
        raise CheckFailed(report)
    return report


async def report_on(
    operator: Operator,
    steps: Iterable[Step],
    options: Options,
    repeat: str,
    *,
    probe: Callable[[], Any] | None = None,
    plane: ControlPlane | None = None,
    version: str | None = None,
    show: Callable[[str], None] = lambda text: None,
) -> CheckReport:
    """`repeat` says how the user asks for one trial, with `{}` for its name."""
    if isinstance(operator, str | os.PathLike):
        check_file(operator := os.fspath(operator))
    elif not callable(operator):
        raise TypeError(
            'the operator is a name such as "main.py", or a function that returns a new Manager, '
            f"not a {type(operator).__name__}"
        )
    if not (objects := list(map(read_step, steps))):
        raise ValueError("a check needs at least one step, with an object to reconcile")
    if not (probe is None or callable(probe)):
        raise TypeError(f"the probe is a function, not a {type(probe).__name__}")
    if plane is not None and plane.controllers:
        raise ValueError("a check has its own stand-ins; give it a ControlPlane(controllers=False)")
    async with AsyncExitStack() as stack:
        if plane is None:
            show("starting a control plane")
            plane = await stack.enter_async_context(ControlPlane(version=version))
        settings = Settings(
            kubeconfig=str(plane.kubeconfig),
            janitor=str(plane.kubeconfig_for(JANITOR, groups=["system:masters"])),
            steps=objects,
            options=options,
            repeat=repeat,
        )
        if not isinstance(operator, str):
            return await run_check(settings, partial(_new_manager, operator), probe, None, show)
        order = Order(target=operator, path=sys.path, settings=settings, has_probe=bool(probe))
        return msgspec.convert(await in_new_process(order, options.seed, probe, show), CheckReport)


def _listed(given: Iterable[str] | str) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _new_manager(make: Callable[[], Manager]) -> Manager:
    if not isinstance(manager := make(), Manager):
        raise TypeError(f"the function must return a Manager, not {type(manager).__name__}")
    if manager.started_at is not None:
        raise ValueError("the function must return a new Manager at each call")
    return manager
