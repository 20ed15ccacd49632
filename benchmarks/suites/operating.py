"""A whole operator: it reads a Secret, keeps a Deployment and a Service, and writes a status."""

import signal
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from benchmarks import peers, webapps
from benchmarks.cluster import Cluster
from benchmarks.contenders import probe
from benchmarks.model import (
    CPU,
    KERNEL,
    MEMORY,
    SENT,
    USER,
    WALL,
    Benchmark,
    Contender,
    Figures,
    Target,
    require,
)
from benchmarks.processes import Process
from benchmarks.rig import Rig
from benchmarks.suites.caching import GO, OURS, RUST, compiled, kopf, module

SERVER, REQUESTS, WRITES = "server's CPU (s)", "requests", "writes"
OWNER_READS, OTHER_REQUESTS = "reads of an owner", "other requests"
FLOOR = "client-only"
PHASES = CREATE, RESTART, RESYNC, CHANGE = "create", "restart", "resync", "change"

_RESOURCES = {
    "webapps",
    "deployments",
    "services",
    "secrets",
    "events",
    "customresourcedefinitions",
    "selfsubjectaccessreviews",
    "selfsubjectrulesreviews",
}
_LOOK_SECONDS = 0.05


class _Meter:
    """Takes the cost of one phase after another, for the contender and for the server."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.figures: Figures = {}
        self._sent: Counter[str] = Counter()

    async def begin(self, process: Process | None = None) -> None:
        """Without a process, the phase starts one."""
        self._requests = await self._cluster.requests()
        self._server = self._cluster.cpu_seconds()
        self._usage = process.usage() if process else dict.fromkeys((CPU, KERNEL), 0.0)
        self._began = time.monotonic()

    async def end(self, phase: str, process: Process) -> None:
        """The wall time ends now. The rest also counts what follows until the process is idle."""
        wall = time.monotonic() - self._began
        await process.quiet()
        usage, server = process.usage(), self._cluster.cpu_seconds() - self._server
        sent: Counter[str] = Counter()
        for (verb, resource), count in (await self._cluster.requests() - self._requests).items():
            # The server counts a watch only when it ends.
            if resource in _RESOURCES and verb != "WATCH":
                self._sent[f"{SENT}{verb} {resource}"] += count
                sent[REQUESTS] += count
                sent[WRITES] += count * (verb not in ("GET", "LIST") and "review" not in resource)
                sent[OWNER_READS] += count * ((verb, resource) == ("GET", "webapps"))
        cost = {
            CPU: usage[CPU] - self._usage[CPU],
            KERNEL: usage[KERNEL] - self._usage[KERNEL],
            MEMORY: usage[MEMORY],
            WALL: wall,
            SERVER: server,
            **{name: sent[name] for name in (REQUESTS, WRITES, OWNER_READS)},
        }
        self.figures |= {f"{phase}: {name}": value for name, value in cost.items()}

    def with_totals(self) -> Figures:
        def each(name: str) -> list[float]:
            return [self.figures[f"{phase}: {name}"] for phase in PHASES]

        total = {name: sum(each(name)) for name in (CPU, KERNEL, WALL, SERVER, REQUESTS)}
        total |= {USER: total[CPU] - total[KERNEL], MEMORY: max(each(MEMORY))}
        total[OTHER_REQUESTS] = total[REQUESTS] - self.figures[f"{CREATE}: {OWNER_READS}"]
        return total | self.figures | self._sent


async def operate(start: Callable[..., Process], rig: Rig) -> Figures:
    count = rig.settings["apps"]
    world, meter = webapps.World(rig.cluster, count), _Meter(rig.cluster)
    start = partial(start, rig, workload="operator", namespace=webapps.NAMESPACE, count=count)
    every_app = sum(probe.checksum(name, "") for name in world.names)

    async def roll_out(process: Process, generation: int) -> None:
        # No rollout ends early, so every contender has to write the same statuses.
        await process.until(partial(world.all_ready, "False"), "all rolled out", _LOOK_SECONDS)
        await world.roll_out(generation)
        await process.until(partial(world.all_ready, "True"), "all were ready", _LOOK_SECONDS)

    async def pass_over_all(process: Process, event: str) -> None:
        report = await process.report(event)
        require(report["checksum"] == every_app, "it did not reconcile every WebApp")

    async with world.fresh():
        await meter.begin()
        await roll_out(process := start(), 1)
        await meter.end(CREATE, process)
        first_digests = await world.check(1)

        await _end(process, rig)
        await meter.begin()
        await pass_over_all(process := start(), "reconciled")
        await meter.end(RESTART, process)

        await meter.begin(process)
        process.popen.send_signal(signal.SIGUSR1)
        await pass_over_all(process, "resynced")
        await meter.end(RESYNC, process)

        await meter.begin(process)
        await world.change_secrets()
        await roll_out(process, 2)
        await meter.end(CHANGE, process)
        require(first_digests.isdisjoint(await world.check(2)), "it missed a Secret's change")
        await _end(process, rig)
    return meter.with_totals()


async def _end(process: Process, rig: Rig) -> None:
    # A profiler writes its file only at an orderly exit.
    process.popen.send_signal(signal.SIGINT if rig.options.profiles else signal.SIGKILL)
    await process.until(lambda: process.popen.poll() is not None, "it exited")


def _against(peer: str, label: str, figure: str, limit: float | None = None) -> Target:
    return Target(f"{label} / {peer}'s", (OURS, figure), (peer, figure), limit)


OPERATOR = Benchmark(
    "operator",
    "An operator of {apps:,} WebApps: creation, a restart, a resync and a change to every Secret",
    {
        OURS: Contender(partial(operate, module("ck_operator"))),
        GO: Contender(partial(operate, compiled()), peers.CONTROLLER_RUNTIME),
        FLOOR: Contender(partial(operate, module("ck_floor"))),
        RUST: Contender(partial(operate, compiled()), peers.KUBE_RS),
        "kopf": Contender(partial(operate, kopf("kopf_operator")), peers.KOPF),
    },
    (
        _against(GO, "CPU", CPU, 0.8),
        _against(GO, "peak memory", MEMORY, 1.05),
        _against(GO, "requests, less reads of owners", OTHER_REQUESTS, 1),
        _against(GO, "the server's CPU", SERVER, 1.05),
        _against(GO, "wall time", WALL, 1.05),
        _against(GO, f"{RESTART}: CPU", f"{RESTART}: {CPU}", 1.6),
        _against(GO, f"{RESYNC}: CPU", f"{RESYNC}: {CPU}", 1),
        *(
            Target(f"{phase}: writes", (OURS, f"{phase}: {WRITES}"), limit=0)
            for phase in (RESTART, RESYNC)
        ),
        _against(RUST, "CPU", CPU),
        _against(RUST, "peak memory", MEMORY),
        _against("kopf", "CPU", CPU),
        Target(f"the floor: CPU of the client alone / {GO}'s", (FLOOR, CPU), (GO, CPU)),
        Target(f"the floor: the server's CPU for it / for {GO}", (FLOOR, SERVER), (GO, SERVER)),
    ),
    {"apps": 1000},
)
