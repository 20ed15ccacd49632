"""One check, from an empty control plane to its report, in the process that runs the operator."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import structlog

from controllerkit._guard import Guard
from controllerkit._json import Json
from controllerkit._masking import mask, masking
from controllerkit._tasks import deadline, finish
from controllerkit._text import suggestion
from controllerkit.client import Client, confine_to, intercepting
from controllerkit.controller import current_run
from controllerkit.errors import ApiError, ConfigError
from controllerkit.manager import Manager, WebhookServer, scope_of
from controllerkit.testing._check.baseline import Baseline, Found, Moot, Trial, symptom_of
from controllerkit.testing._check.differences import Difference, said
from controllerkit.testing._check.lens import is_bookkeeping
from controllerkit.testing._check.options import DISTURBANCES, Options
from controllerkit.testing._check.report import CheckReport, Finding
from controllerkit.testing._check.script import Script, install_kinds
from controllerkit.testing._check.stage import Stage, Unsettled
from controllerkit.testing._check.trials import deletion, drift, faults, paths, twins
from controllerkit.testing._check.trials.faults import NewProcess
from controllerkit.testing._check.trials.variations import variations
from controllerkit.testing._check.wording import detail_of
from controllerkit.testing._check.world import World
from controllerkit.testing._registration import register_webhooks

JANITOR = "controllerkit-janitor"
# A value that is one of a few may be the same in two runs by chance.
_MORE_CLEAN_RUNS = 3


@dataclass(kw_only=True)
class Settings:
    """`kubeconfig` is the administrator's, and `janitor` that of the user `JANITOR`."""

    kubeconfig: str
    janitor: str
    steps: list[list[Json]]
    options: Options
    # How the user asks for one trial, with {} for its name.
    repeat: str


class _OutOfTime(Exception):
    """The check's `timeout` has passed."""


@asynccontextmanager
async def staged(
    settings: Settings, load: Callable[[], Manager], probe: Callable[[], Any] | None
) -> AsyncIterator[tuple[Stage, Guard]]:
    """Confine this process to the control plane, and pass its requests through a stage's tap."""
    async with AsyncExitStack() as stack:
        # This also holds for other libraries, and for programs that the operator runs.
        stack.enter_context(patch.dict(os.environ, KUBECONFIG=settings.kubeconfig))
        stack.enter_context(_without_logs())
        clients = [
            await stack.enter_async_context(Client(each, field_manager="controllerkit-check"))
            for each in (settings.kubeconfig, settings.janitor)
        ]
        confine_to(clients[0].server)
        stack.callback(confine_to, None)
        stage = Stage(World(*clients), load, lambda: Client(settings.kubeconfig), probe)
        stage.tap.ours |= {each.raw.session for each in clients}
        stack.enter_context(intercepting(stage.tap))
        guard = Guard(local=True, allow=settings.options.allow, waits_at=_waits_at)
        yield stage, stack.enter_context(guard)


async def run_check(
    settings: Settings,
    load: Callable[[], Manager],
    probe: Callable[[], Any] | None,
    new_process: NewProcess | None,
    show: Callable[[str], None],
) -> CheckReport:
    """Raises `ConfigError` if the operator does not get through the steps undisturbed."""
    options = settings.options
    end = asyncio.get_running_loop().time() + options.timeout
    async with staged(settings, load, probe) as (stage, guard), AsyncExitStack() as stack:
        stack.enter_context(masking())
        try:
            show("running the steps undisturbed")
            async with _until(end):
                base = Baseline(
                    stage, await _prepare(stack, stage, settings, load()), options.ignore
                )
                await base.record()
        except (Moot, Unsettled, _OutOfTime) as error:
            why = str(error) or f"the undisturbed runs take more than {options.timeout:g} s"
            if isinstance(error, _OutOfTime) and stage.last_busy_with:
                why += f": {stage.last_busy_with}"
            stopped = "".join(
                f"\nStopped a call that {call}; allow that host, or use a local stand-in"
                for call in guard.calls
            )
            raise ConfigError(mask(f"cannot check the operator: {why}{stopped}")) from None
        if not (base.subjects or any(base.writes.values())):
            raise ConfigError("cannot check the operator: it reconciles no object of the steps")
        trials = _chosen(await _all_trials(base, options.seed, new_process), options.only)
        trials = [t for t in trials if not any(_is_among(t, name) for name in options.skip)]
        report = await _Trials(base, settings, show).run(trials, end)
        report.stopped = [mask(str(call)) for call in guard.calls]
        return report


async def _prepare(
    stack: AsyncExitStack, stage: Stage, settings: Settings, manager: Manager
) -> Script:
    world = stage.world
    await install_kinds(world, manager, settings.steps)
    servers: list[Any] = [each for each in manager.runnables if isinstance(each, WebhookServer)]
    if servers:
        # In a cluster, another replica would answer while this one is down.
        await stack.enter_async_context(register_webhooks(world.client, manager, exempt=JANITOR))
        client = Client(settings.kubeconfig)
        stage.tap.spared.add(client.raw.session)
        scope = scope_of(manager)
        hooks = Manager(
            *servers, client=client, name=manager.name, namespaces=scope, caches=manager.caches
        )
        stage.webhooks = await stack.enter_async_context(hooks)
    stack.push_async_callback(lambda: finish(world.reset()))
    return await Script.prepare(world, manager, settings.steps)


async def _all_trials(base: Baseline, seed: int, new_process: NewProcess | None) -> list[Trial]:
    trials = [
        *faults.restarts(base, new_process),
        *deletion.deletions(base),
        *paths.direct(base),
        *faults.downtimes(base),
        *paths.unseen(base),
        *(each for how in ("remove", "edit") for each in drift.drift(base, how)),
        *(each for how in ("namespace", "name") for each in twins.twins(base, how)),
        *faults.broken_writes(base, "crash"),
        *faults.broken_writes(base, "unsent"),
        *faults.broken_writes(base, "lost"),
        *faults.stale_caches(base),
        *paths.recreations(base),
        *await variations(base, seed),
    ]
    return sorted(trials, key=lambda each: DISTURBANCES.index(each.name.partition(":")[0]))


def _is_among(trial: Trial, name: str) -> bool:
    return f"{trial.name}:".startswith(f"{name}:")


def _chosen(trials: list[Trial], only: Sequence[str]) -> list[Trial]:
    chosen = {name: [t for t in trials if _is_among(t, name)] for name in only}
    for name, found in chosen.items():
        # A disturbance that has no trial for this operator is no mistake, if others have.
        if not found and (":" in name or not any(chosen.values())):
            hint = suggestion(name, [each.name for each in trials])
            raise ConfigError(f'these steps give no trial "{name}"{hint}')
    return [each for each in trials if not only or any(each in found for found in chosen.values())]


class _Trials:
    """Runs trials, and reports what shows again when one is repeated."""

    def __init__(self, base: Baseline, settings: Settings, show: Callable[[str], None]) -> None:
        self._base, self._settings, self._show = base, settings, show
        self._findings: dict[frozenset[object], Finding] = {}
        self._has_run_again = self._has_run_slowly = False

    async def run(self, trials: list[Trial], end: float) -> CheckReport:
        base, done = self._base, 0
        try:
            async with _until(end):
                for trial in trials:
                    found = f", {len(self._findings)} found" if self._findings else ""
                    self._show(f"trial {done + 1} of {len(trials)}{found}: {trial.name}")
                    await self._try(trial)
                    done += 1
        except _OutOfTime:
            pass
        return CheckReport(
            findings=list(self._findings.values()),
            trials=[each.name for each in trials[:done]],
            skipped=[each.name for each in trials[done:]],
            not_compared=list(map(mask, base.lens.not_compared())),
            notes=list(map(mask, base.notes)),
        )

    async def _try(self, trial: Trial) -> None:
        base = self._base
        if not (first := await self._differences(trial)):
            return
        if (symptom := symptom_of(first)) not in self._findings:
            for _ in range(0 if self._has_run_again else _MORE_CLEAN_RUNS):
                await self._differences(trial._replace(run=base.run_again))
            self._has_run_again = True
            # A status may tell how long something took, in seconds that only a slow trial shows.
            if not self._has_run_slowly and any(is_bookkeeping(each.path) for each in first):
                self._has_run_slowly = True
                await self._differences(trial._replace(run=partial(base.run_again, pause=1)))
            if not (first := [d for d in await self._differences(trial) if d.symptom in symptom]):
                return
            symptom = symptom_of(first)
        if symptom in self._findings:
            self._findings[symptom].also.append(trial.name)
            return
        places = {
            (base.lens.alias_of(r), part): at for (r, part), at in base.stage.tap.places.items()
        }
        details = [detail_of(each, places) for each in first]
        place = trial.place or next((each.place for each in details if each.place), "")
        repeat = self._settings.repeat.replace("{}", trial.name)
        self._findings[symptom] = Finding(trial.name, mask(trial.title), place, details, repeat)
        base.known_symptoms.add(symptom)

    async def _differences(self, trial: Trial) -> list[Difference]:
        try:
            await trial.run()
        except Found as found:
            return found.differences
        except Unsettled as error:
            return [said(str(error))]
        except Moot as why:
            if str(why):
                self._base.notes[f"{trial.name.partition(':')[0]} was not tried: {why}"] = None
        except ApiError as error:
            return [said(f"the server refuses a step: {error}")]
        return []


def _until(end: float) -> AbstractAsyncContextManager[object]:
    return deadline(end - asyncio.get_running_loop().time(), _OutOfTime)


def _waits_at() -> list[str]:
    return run.waits_at() if (run := current_run.get()) else []


@contextmanager
def _without_logs() -> Iterator[None]:
    """Hundreds of disturbed runs log errors by design, and the report has those that matter."""
    before, was_configured = structlog.get_config(), structlog.is_configured()
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL),
    )
    try:
        yield
    finally:
        structlog.reset_defaults()
        if was_configured:
            structlog.configure(**before)
