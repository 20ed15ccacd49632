"""What one run of one contender has to work with. None of its processes outlives it."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from benchmarks.cluster import Cluster
from benchmarks.contenders import probe
from benchmarks.processes import Process
from controllerkit.testing._processes import ProcessGroup

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Options:
    """The command line's choices.

    `runs_of` has the benchmarks with their own number of runs. Contenders in `once` run only in
    the first round. Without `optimised`, ours run in the harness's own environment.
    """

    runs: int = 3
    scale: float = 1
    timeout: float = 600
    queue: Mapping[str, Any] = field(default_factory=dict)
    show_commands: bool = False
    profiles: Path | None = None
    runs_of: Mapping[str, int] = field(default_factory=dict)
    once: Collection[str] = ()
    optimised: bool = False


@dataclass
class Rig:
    """`shared` is a folder that lasts for all runs. `program` is the peer's, or its Python.

    Python contenders import from `checkout`.
    """

    name: str
    settings: Mapping[str, Any]
    shared: Path
    options: Options = field(default_factory=Options)
    program: str | Path = sys.executable
    connected: Cluster | None = None
    checkout: Path = ROOT

    def __enter__(self) -> Self:
        self._group = ProcessGroup()
        self._processes: list[Process] = []
        self.folder = self._group.folder
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            if self.options.profiles:
                self._let_profiles_be_written()
        finally:
            self._group.close()

    @property
    def cluster(self) -> Cluster:
        assert self.connected is not None, f"{self.name} did not ask for a cluster"
        return self.connected

    def start(self, contender: str, *arguments: str, **settings: Any) -> Process:
        """Start a module of `benchmarks.contenders`."""
        return self.start_module(f"benchmarks.contenders.{contender}", *arguments, **settings)

    def start_compiled(self, **settings: Any) -> Process:
        """Start the contender's own program, which is not Python."""
        return self.spawn([self.program], {probe.SETTINGS_VARIABLE: json.dumps(settings)})

    def start_module(self, module: str, *arguments: str, **settings: Any) -> Process:
        profiler: list[str | Path] = []
        if folder := self.options.profiles:
            profiler = ["-m", "cProfile", "-o", folder / f"{self.name}-{len(self._processes)}.prof"]
        env = {"PYTHONPATH": str(self.checkout), probe.SETTINGS_VARIABLE: json.dumps(settings)}
        return self.spawn([self.program, "-P", *profiler, "-m", module, *arguments], env)

    def spawn(self, argv: list[str | Path], variables: Mapping[str, str] | None = None) -> Process:
        # Nothing else is inherited, so no contender can find the user's cluster or proxy.
        env = {"PATH": os.defpath, "HOME": str(self.folder), "LANG": "C.UTF-8", **(variables or {})}
        if self.connected is not None:
            env["KUBECONFIG"] = self.connected.address.kubeconfig
        if self.options.show_commands:
            words = ["env", "-i", *(f"{name}={value}" for name, value in env.items()), *argv]
            print(shlex.join(map(str, words)), file=sys.stderr)
        name, started = f"process-{len(self._processes)}", time.monotonic()
        popen = self._group.spawn(name, argv, env)
        process = Process(popen, self.folder / f"{name}.log", started, self.options.timeout)
        self._processes.append(process)
        return process

    def _let_profiles_be_written(self) -> None:
        for process in self._processes:
            # A contender that reports "done" is already on its way out.
            if not process.reports("done"):
                process.popen.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(15)
                continue
            process.popen.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(15)
