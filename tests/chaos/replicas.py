"""Two elected and two sharded replicas as real processes, and what must hold among them.

One of each pair speaks HTTP/2 and the other HTTP/1.1. No key is held by two at once, each run
reads all that any replica wrote before it, and no replica that has started ends unless it was told
to.
"""

import json
import os
import random
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import controllerkit as ck
from controllerkit.testing import ControlPlane, install
from controllerkit.testing._processes import ProcessGroup
from tests.chaos.balancer import Balancer
from tests.chaos.world import CONFIG_MAP, NAMESPACE, Finding, Report, World
from tests.chaos.writer import delete_as_read
from tests.support import eventually

MISHAPS = ("terminate", "kill", "silence", "silence", "lose", "lose")
_LEASE = ck.GVK("coordination.k8s.io", "v1", "Lease")
_MODES = ("lease", "shards")
_NAMES = [f"flock-{number}" for number in range(8)]
_START_SECONDS = 120


class FlockSpec(ck.Struct):
    value: str
    size: int


@dataclass
class _Replica:
    name: str
    mode: str
    http2: bool
    process: Popen[bytes] | None = None
    dismissed: bool = False
    silenced_before: int = 0


class Ledger:
    """Judges the lines of the replicas' log, in their order."""

    def __init__(self, report: Report) -> None:
        self.ready: set[int] = set()
        self.holders: dict[str, int] = {}
        self._report = report
        self._written: dict[str, int] = {}
        self._restoring = False

    def take(self, pid: int, what: str, key: str, version: int) -> None:
        match what:
            case "ready":
                self.ready.add(pid)
            case "gone":
                self.ready.discard(pid)
                self.holders = {k: holder for k, holder in self.holders.items() if holder != pid}
            case "restoring" | "restored":
                self._restoring, self._written = what == "restoring", {}
            case "start":
                if key in self.holders and not self._restoring:
                    self._report.found("held twice", key, f"by {self.holders[key]} and {pid}")
                self.holders[key] = pid
                self._report.reconciles["in replicas"] += 1
            case "end" if self.holders.get(key) == pid:
                del self.holders[key]
            case "wrote":
                self._written[key] = version
            case "read" if version < self._written.get(key, 0) and not self._restoring:
                detail = f"{pid} read {version} after {self._written[key]} was written"
                self._report.found("stale read", key, detail)


class Replicas:
    def __init__(
        self,
        plane: ControlPlane,
        balancer: Balancer,
        admin: ck.Client,
        world: World,
        report: Report,
    ) -> None:
        self._plane, self._balancer, self._admin, self._report = plane, balancer, admin, report
        self._kind = ck.GVK(world.widget.group, "v1", "Flock")
        self._namespaces = {mode: f"{world.home}-{mode}" for mode in _MODES}
        self._ledger = Ledger(report)
        self._may_lose_leases = False
        self._unfinished = b""
        self._replicas = [
            _Replica(f"{mode}-{protocol}", mode, protocol == "http2")
            for mode in _MODES
            for protocol in ("http2", "http1")
        ]

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Replicas"]:
        class Flock(ck.Resource, api_version=self._kind.api_version):
            spec: FlockSpec

        await install(self._admin, Flock)
        for name in self._namespaces.values():
            namespace = {"apiVersion": "v1", "kind": NAMESPACE.kind, "metadata": {"name": name}}
            await self._admin.create(namespace)
        with ExitStack() as stack:
            self._group = stack.enter_context(closing(ProcessGroup()))
            self._log = self._group.folder / "ledger"
            self._writing = stack.enter_context(self._log.open("ab", buffering=0))
            self._reading = stack.enter_context(self._log.open("rb"))
            for replica in self._replicas:
                self._start(replica)
            await eventually(lambda: not self._revive(), _START_SECONDS)
            yield self

    async def write_something(self, rng: random.Random) -> None:
        key = ck.Key(self._namespaces[rng.choice(_MODES)], rng.choice(_NAMES))
        spec, luck = {"value": f"{rng.getrandbits(40):x}", "size": rng.randrange(4)}, rng.random()
        typed = {"apiVersion": self._kind.api_version, "kind": self._kind.kind}
        with suppress(ck.ApiError, ck.Unreachable, ck.KindNotServed):
            if luck < 0.2:
                await delete_as_read(self._admin, self._kind, key)
            else:
                await self._admin.apply({**typed, "metadata": key._asdict(), "spec": spec})
            self._report.writes["for replicas"] += 1

    async def suffer(self, mishap: str, rng: random.Random) -> None:
        """Silence every connection, take Leases away, or replace one replica of each pair."""
        if mishap == "silence":
            self._report.upheavals["silent connections"] += self._balancer.go_silent()
            return
        if mishap == "lose":
            await self._delete_leases(rng)
            return
        self._revive()
        for mode in _MODES:
            replica = rng.choice([each for each in self._replicas if each.mode == mode])
            # Until it is ready it has no handler for the signal, and no lease to give up.
            if replica.process.pid in self._ledger.ready:
                replica.dismissed = True
                replica.process.send_signal(signal.SIGKILL if mishap == "kill" else signal.SIGTERM)
                self._report.upheavals[f"{mishap} of a replica"] += 1
                if mishap == "kill":
                    await eventually(lambda r=replica: r.process.poll() is not None)
                    self._revive()

    @asynccontextmanager
    async def through_a_restore(self) -> AsyncIterator[None]:
        """A restore takes back Leases and writes, so for its length no rule of order holds."""
        self._revive()
        self._may_lose_leases = True
        self._note(0, "restoring")
        try:
            yield
            # A Lease may have gone back to another holder, which its replica has yet to notice.
            for replica in self._replicas:
                replica.dismissed = True
                replica.process.terminate()
            await eventually(lambda: not self._revive(), _START_SECONDS)
        finally:
            self._may_lose_leases = False
            self._note(0, "restored")

    async def problems(self) -> list[Finding]:
        """What has yet to become true."""
        found = [Finding("replica", name, "is not ready") for name in self._revive()]
        found += [Finding("idle", f"Flock {key}", "runs") for key in self._ledger.holders]
        for namespace in self._namespaces.values():
            options, wanted = ck.ListOptions(namespace), {}
            for flock in await self._admin.list(self._kind, options):
                metadata, spec = flock["metadata"], flock["spec"]
                done = (metadata.get("annotations") or {}).get("done")
                if done != spec["value"] or "deletionTimestamp" in metadata:
                    found.append(Finding("last state", f"Flock {ck.Key.of(flock)}", str(metadata)))
                wanted |= {f"{metadata['uid']}-{n}": spec["value"] for n in range(spec["size"])}
            children = {
                (child["metadata"]["name"], child["data"]["value"]): child["metadata"]
                for child in await self._admin.list(CONFIG_MAP, options)
            }
            for missing in wanted.items() - children.keys():
                found.append(Finding("children", namespace, f"lacks {missing}"))
            for extra in children.keys() - wanted.items():
                found.append(Finding("children", namespace, f"has {extra}: {children[extra]}"))
        return found

    async def _delete_leases(self, rng: random.Random) -> None:
        """Delete the leader's Lease and one member's. Their replicas must stand by, and live on."""
        for namespace in self._namespaces.values():
            with suppress(ck.ApiError, ck.Unreachable):
                leases = await self._admin.list(_LEASE, ck.ListOptions(namespace))
                if renewed := [x for x in leases if "-shard-" not in x["metadata"]["name"]]:
                    await self._admin.delete(_LEASE, ck.Key.of(rng.choice(renewed)))
                    self._report.upheavals["lost lease"] += 1

    def _revive(self) -> list[str]:
        """Start again those that ended, as a kubelet would. Return those that are not ready."""
        for replica in self._replicas:
            if (code := replica.process.poll()) is not None:
                cut_off = code == 1 and self._was_cut_off_while_starting(replica)
                self._note(replica.process.pid, "gone")
                if cut_off:
                    self._report.upheavals["start that met silence"] += 1
                elif not (replica.dismissed or self._may_lose_leases):
                    output = self._group.last_lines(replica.name, 20)
                    self._report.found("replica", replica.name, f"exited with {code}:\n{output}")
                self._start(replica)
        self._read_log()
        ready = self._ledger.ready
        return [r.name for r in self._replicas if r.dismissed or r.process.pid not in ready]

    def _was_cut_off_while_starting(self, replica: _Replica) -> bool:
        """A manager's start raises `Unreachable` if the server does not answer."""
        self._read_log()
        return (
            replica.process.pid not in self._ledger.ready
            and self._balancer.silenced > replica.silenced_before
            and "timed out" in self._group.last_lines(replica.name, 1)
        )

    def _read_log(self) -> None:
        *lines, self._unfinished = (self._unfinished + self._reading.read()).split(b"\n")
        for line in lines:
            self._ledger.take(*json.loads(line))

    def _start(self, replica: _Replica) -> None:
        kubeconfig = self._plane._servers.credentials.kubeconfig(
            f"https://127.0.0.1:{self._balancer.port}", namespace=self._namespaces[replica.mode]
        )
        settings = {"kubeconfig": kubeconfig, "log": self._log, "kind": self._kind}
        settings = {name: str(value) for name, value in settings.items()} | {"mode": replica.mode}
        program = Path(__file__).with_name("replica.py")
        argv = [sys.executable, "-P", program, json.dumps(settings)]
        env = {"PATH": os.defpath} | ({} if replica.http2 else {"DISABLE_HTTP2": "1"})
        replica.process, replica.dismissed = self._group.spawn(replica.name, argv, env), False
        replica.silenced_before = self._balancer.silenced

    def _note(self, pid: int, what: str) -> None:
        self._writing.write(json.dumps([pid, what, "", 0]).encode() + b"\n")
