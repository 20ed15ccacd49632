"""The chaos run. Each round has a storm, a calm and three drills.

A storm is a time of random writes and faults of the proxy. It includes one upheaval, such as a
restart of the API servers, and mishaps of the replicas, such as a kill. In the calm that follows,
everything must converge and is checked. A drill stages one race that chance would rarely produce.

The seed fixes each round's writes, faults and upheaval. It cannot fix how they interleave, so a
failure may need a few tries to come back.
"""

import asyncio
import itertools
import math
import random
import shutil
import tempfile
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import controllerkit as ck
from controllerkit.testing import ControlPlane, FaultProxy, install
from tests.chaos.balancer import ApiServers
from tests.chaos.checks import Checks
from tests.chaos.faults import FAULTS, inflict
from tests.chaos.fleet import ChangingFleet
from tests.chaos.gauges import Gauges, listening
from tests.chaos.replicas import MISHAPS, Replicas
from tests.chaos.subjects import Subjects
from tests.chaos.world import CONFIG_MAP, CRD, NAMESPACE, SECRET, Report, World, deck, state_of
from tests.chaos.writer import Writer
from tests.support import eventually

UPHEAVALS = ("none", "restart", "restart", "compact", "restore", "reinstall", "reinstall")

_STEP_SECONDS = 120  # Whatever takes longer has hung.
_CONFIG_MAP_WATCHES = 4  # In the home namespace: two caches, a stream and the inventory.
_BALLAST = 120
_WRITES_AFTER_RESTORE = 10


@dataclass(frozen=True)
class Plan:
    """No round begins after `seconds` or `rounds`. `patience` is how long a calm may take.

    With `mishaps`, replicas run beside the rest, and suffer two of those in each storm.
    """

    seed: int
    seconds: float = math.inf
    rounds: float = math.inf
    storm_seconds: float = 15
    writes_per_second: float = 8
    faults: tuple[str, ...] = FAULTS
    fault_pause: float = 2
    upheavals: tuple[str, ...] = UPHEAVALS
    patience: float = 60
    http2: bool = True
    api_servers: int = 2
    mishaps: tuple[str, ...] = MISHAPS
    fleet: bool = True


async def run(plane: ControlPlane, plan: Plan, say: Callable[[str], None] = print) -> Report:
    """Play `plan` on a control plane without controllers, going on after a failed check."""
    report, world, began = Report(plan.seed, say), World(), time.monotonic()
    say(f"seed {plan.seed}")
    async with AsyncExitStack() as stack:
        log = stack.enter_context(listening(report))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        admin = await stack.enter_async_context(plane.client(field_manager="chaos"))
        for name in world.namespaces:
            namespace = {"apiVersion": "v1", "kind": NAMESPACE.kind, "metadata": {"name": name}}
            await admin.create(namespace)
        await install(admin, *world.classes.values())
        servers = await stack.enter_async_context(ApiServers(plane).running(plan.api_servers))
        proxy = FaultProxy(plane, namespace=world.home, http2=plan.http2)
        await stack.enter_async_context(proxy)
        proxy._state.port = servers.steady.port
        replicas = fleet = None
        if plan.fleet:
            fleet = ChangingFleet(proxy, admin, world, report)
            await stack.enter_async_context(fleet.running())
        if plan.mishaps:
            replicas = Replicas(plane, servers.unsteady, admin, world, report)
            await stack.enter_async_context(replicas.running())
        client = await stack.enter_async_context(proxy.client(timeout=4, watch_silence=5))
        subjects = Subjects(world, client, folder, report)
        await stack.enter_async_context(subjects.running())
        await subjects.restart(world.changing_kinds)
        rounds = _Rounds(
            plan, plane, servers, proxy, admin, world, subjects, replicas, fleet, report
        )
        while report.rounds < plan.rounds and time.monotonic() - began < plan.seconds:
            report.rounds += 1
            found = len(report.findings)
            upheaval = await rounds.play()
            if len(report.findings) > found:
                say("\n    ".join(["the last log lines:", *log]))
            log.clear()
            report.seconds = time.monotonic() - began
            levels = report.levels[-1] if report.levels else "no levels"
            say(f"round {report.rounds} ({upheaval}) ended at {report.seconds:.0f} s: {levels}")
    return report


class _Rounds:
    def __init__(
        self,
        plan: Plan,
        plane: ControlPlane,
        servers: ApiServers,
        proxy: FaultProxy,
        admin: ck.Client,
        world: World,
        subjects: Subjects,
        replicas: Replicas | None,
        fleet: ChangingFleet | None,
        report: Report,
    ) -> None:
        self._plan, self._plane, self._proxy, self._admin = plan, plane, proxy, admin
        self._world, self._subjects, self._report = world, subjects, report
        self._servers, self._replicas, self._fleet = servers, replicas, fleet
        self._mishaps = deck(self._rng("mishaps"), plan.mishaps)
        self._writer = Writer(world, admin, report)
        others = [each for each in (replicas, fleet) if each]
        self._checks = Checks(world, admin, subjects, others, report, plan.patience)
        self._gauges = Gauges(proxy, report, plan.patience)
        self._upheavals = deck(self._rng("upheavals"), plan.upheavals)

    async def play(self) -> str:
        upheaval, converge = next(self._upheavals), self._checks.converge
        if upheaval != "none":
            self._report.upheavals[upheaval] += 1
        snapshot = await self._plane.snapshot() if upheaval == "restore" else None
        await self._step("storm", self._storm(upheaval))
        if self._fleet:
            await self._step("fleet", self._fleet.calm_down())
        await converge()
        if snapshot is not None:
            await self._step("restore", self._restore(snapshot))
            await converge()
        await self._step("relist drill", self._delete_in_a_gap())
        await self._step("second run drill", self._change_while_held())
        await converge()
        # Levels are comparable only with the same kinds running.
        await self._step("garbage", self._writer.collect_garbage())
        await self._step("restart", self._subjects.restart(self._world.changing_kinds))
        await self._step("successor drill", self._restart_while_held())
        await converge()
        await self._gauges.check()
        return upheaval

    def _rng(self, purpose: str) -> random.Random:
        return random.Random(f"{self._plan.seed} {self._report.rounds} {purpose}")

    async def _step(self, name: str, work: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(_STEP_SECONDS + self._plan.storm_seconds):
                await work
        except Exception:
            self._report.found("step", name, traceback.format_exc())

    async def _storm(self, upheaval: str) -> None:
        plan, over = self._plan, asyncio.Event()
        faults = enumerate(deck(self._rng("faults"), plan.faults))

        async def repeat(
            name: str, pause: float, act: Callable[[random.Random], Awaitable[None]]
        ) -> None:
            rng = self._rng(name)
            while not over.is_set():
                await act(rng)
                with suppress(TimeoutError):
                    await asyncio.wait_for(over.wait(), rng.uniform(0, 2 * pause))

        def fault(_: random.Random) -> Awaitable[None]:
            number, name = next(faults)
            return inflict(name, self._proxy, self._rng(f"fault {number}"), self._report)

        self._subjects.stormy = True
        try:
            async with asyncio.TaskGroup() as tasks:
                write = self._writer.write_something
                tasks.create_task(repeat("writes", 1 / plan.writes_per_second, write))
                tasks.create_task(repeat("kinds", plan.storm_seconds / 4, self._restart_kinds))
                tasks.create_task(repeat("own writes", 1, self._read_own_write))
                for name in ("faults", "overlapping faults") if plan.faults else ():
                    tasks.create_task(repeat(name, plan.fault_pause, fault))
                if self._fleet:
                    write, change = self._fleet.write_something, self._fleet.change
                    tasks.create_task(repeat("sources", 2 / plan.writes_per_second, write))
                    tasks.create_task(repeat("fleet", plan.storm_seconds / 12, change))
                if self._replicas:
                    write = self._replicas.write_something
                    tasks.create_task(repeat("flocks", 2 / plan.writes_per_second, write))
                    tasks.create_task(self._trouble_replicas())
                before = self._rng("moment").uniform(0.2, 0.9) * plan.storm_seconds
                await asyncio.sleep(before)
                await self._upheave(upheaval)
                await asyncio.sleep(plan.storm_seconds - before)
                # The first storm goes on until every sort of fault has had a turn.
                await eventually(
                    lambda: self._report.faults.keys() >= set(plan.faults), _STEP_SECONDS
                )
                over.set()
        finally:
            self._subjects.stormy = False

    async def _trouble_replicas(self) -> None:
        rng = self._rng("mishap")
        for _ in range(2):
            await asyncio.sleep(rng.uniform(0.2, 0.5) * self._plan.storm_seconds)
            await self._replicas.suffer(next(self._mishaps), rng)

    async def _restart_kinds(self, rng: random.Random) -> None:
        kinds = [kind for kind in self._world.changing_kinds if rng.random() < 0.7]
        await self._subjects.restart(kinds, force=rng.random() < 0.4)
        self._report.upheavals["restart of kinds"] += 1

    async def _read_own_write(self, rng: random.Random) -> None:
        manager, key = self._subjects.manager, ck.Key(self._world.home, "ledger")
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": key._asdict()}
        with suppress(ck.Error):
            written = await manager.client.apply(body | {"data": {"value": str(rng.random())}})
            self._report.writes["through the manager"] += 1
            read = await manager.get(CONFIG_MAP, key)
            versions = [int(o["metadata"]["resourceVersion"]) if o else 0 for o in (written, read)]
            if versions[1] < versions[0]:
                self._report.found("own write", key, "wrote {}, then read {}".format(*versions))

    async def _upheave(self, upheaval: str) -> None:
        if upheaval == "restart":
            await self._servers.restart_in_turn(self._rng("restart"))
        elif upheaval == "compact":
            # Writes go on unseen, and the versions from which the watches would resume expire.
            with self._proxy.refuse_connections():
                await asyncio.sleep(1)
                await self._plane.compact()
                await self._servers.restart_in_turn(self._rng("restart"))
        elif upheaval == "reinstall":
            await self._reinstall(self._rng("reinstall"))

    async def _reinstall(self, rng: random.Random) -> None:
        kind = rng.choice(list(self._world.classes))
        name = f"{kind.kind.lower()}s.{kind.group}"
        await self._admin.delete(CRD, name)
        while await self._admin.get(CRD, name):
            with suppress(ck.ApiError, ck.KindNotServed):
                await self._writer.release(kind)
            await asyncio.sleep(0.3)
        await asyncio.sleep(rng.uniform(0, self._plan.storm_seconds / 5))
        await install(self._admin, self._world.classes[kind])

    async def _restore(self, snapshot: Path) -> None:
        """Take etcd back to before the storm.

        A watch can tell only while the server's version is behind its own. So every watch is first
        taken well past the snapshot, and few writes get through until all have noticed.
        """
        world, rng = self._world, self._rng("restore")
        for _ in range(_BALLAST):
            await self._writer.put(world.gadget, ck.Key("", "marker"), rng)
        for kind, namespace in itertools.product(world.kinds, world.namespaces):
            key = ck.Key("" if kind == world.gadget else namespace, "marker")
            await self._writer.put(kind, key, rng)
        await self._checks.converge()
        writes = itertools.count()
        async with self._replicas.through_a_restore() if self._replicas else nullcontext():
            with self._proxy.answer(
                503, verb=("patch", "delete"), where=lambda _: next(writes) >= _WRITES_AFTER_RESTORE
            ):
                await self._plane.restore(snapshot)
                shutil.rmtree(snapshot)
                await self._checks.converge(copies_only=True)
                self._subjects.awaiting_cleanup.clear()  # Those made since have never existed.
            await self._checks.converge()

    async def _delete_in_a_gap(self) -> None:
        """Delete an object while no watch is open, so that only a new list can tell."""
        key, proxy = ck.Key(self._world.home, "deleted-in-a-gap"), self._proxy
        await self._writer.put(CONFIG_MAP, key, self._rng("gap"))
        # Each copy has a watch of its own, and one that never got the object has nothing to drop.
        await eventually(lambda: self._subjects.all_have(CONFIG_MAP, key), _STEP_SECONDS)
        where = {"resource": "configmaps", "namespace": key.namespace}
        with (
            proxy.delay_requests(math.inf, verb="list", **where) as lists,
            proxy.fail_watches(410, **where),
        ):
            await eventually(lambda: lists.hits >= _CONFIG_MAP_WATCHES, _STEP_SECONDS)
            await self._admin.delete(CONFIG_MAP, key)

    async def _change_while_held(self) -> None:
        """Change an object for the last time while a run that has read it is still going."""
        key = ck.Key(self._world.namespaces[1], "changed-while-held")

        async def change() -> None:
            changed = await self._writer.put(CONFIG_MAP, key, self._rng("change"))
            caches = [cache for cache in self._subjects.caches() if cache.name == str(CONFIG_MAP)]

            def is_heard() -> bool:
                entries = (cache.store.entries.get(key) for cache in caches)
                return all(
                    e and e.version == changed["metadata"]["resourceVersion"] for e in entries
                )

            await eventually(is_heard, _STEP_SECONDS)

        await self._during_a_run(CONFIG_MAP, key, change)

    async def _restart_while_held(self) -> None:
        """Replace a controller from one of its runs, which lasts until the successor is at work."""
        subjects, home = self._subjects, self._world.home

        async def restart() -> None:
            await subjects.restart(self._world.changing_kinds, force=True)
            other = ck.Key(home, "for-the-successor")
            state = state_of(await self._writer.put(SECRET, other, self._rng("successor")))
            await eventually(lambda: subjects.reconciled[SECRET].get(other) == state, _STEP_SECONDS)

        await self._during_a_run(SECRET, ck.Key(home, "restarted-while-held"), restart)

    async def _during_a_run(
        self, kind: ck.GVK, key: ck.Key, act: Callable[[], Awaitable[None]]
    ) -> None:
        written, ended = asyncio.Event(), asyncio.Event()

        async def interlude() -> None:
            try:
                await written.wait()
                await act()
            finally:
                ended.set()

        self._subjects.interludes[key] = interlude
        await self._writer.put(kind, key, self._rng("held"))
        written.set()
        await ended.wait()
