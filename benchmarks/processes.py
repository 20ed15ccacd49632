"""A contender's process, seen from outside. No wait outlasts the process or its deadline."""

import asyncio
import ctypes
import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

from benchmarks.contenders import probe
from benchmarks.model import CPU, KERNEL, MEMORY, WALL, Failed, Figures

T = TypeVar("T")
Report = dict[str, Any]

POLL_SECONDS = 0.01
_QUIET_SECONDS = 0.3


class Process:
    """`popen` writes its output to `log`. `started` is the monotonic time before it was made."""

    def __init__(
        self, popen: "subprocess.Popen[bytes]", log: Path, started: float, timeout: float
    ) -> None:
        self.popen = popen
        self.started = started
        self._log = log
        self._timeout = timeout
        self._read = 0
        self._lines: list[str] = []
        self._reports: list[Report] = []

    def reports(self, event: str) -> list[Report]:
        """Those so far."""
        self._catch_up()
        return [report for report in self._reports if report["event"] == event]

    async def report(self, event: str) -> Report:
        """Wait for the first report of `event`."""
        return (await self.until(lambda: self.reports(event), f'it reported "{event}"'))[0]

    async def logged(self, *words: str) -> None:
        """Wait for a line that has all of `words`."""

        def found() -> bool:
            self._catch_up()
            return any(all(word in line for word in words) for line in self._lines)

        await self.until(found, f"it logged {' and '.join(words)}")

    async def until(self, look: Callable[[], T], what: str, every: float = POLL_SECONDS) -> T:
        while True:
            try:
                self.check(what)
            except Failed:
                if found := look():  # Its last words count.
                    return found
                raise
            if found := look():
                return found
            await asyncio.sleep(every)

    def check(self, what: str) -> None:
        """Raise if it has exited or is out of time. `what` is the thing still awaited."""
        if (code := self.popen.poll()) is not None:
            raise self._failure(f"it exited with code {code} before {what}")
        if time.monotonic() - self.started > self._timeout:
            raise self._failure(f"{self._timeout:g} s passed before {what}")

    async def quiet(self) -> None:
        """Wait until it has all but stopped using the CPU."""
        last = -1.0

        def is_quiet() -> bool:
            nonlocal last
            before, last = last, self.usage()[CPU]
            return last - before < 0.015

        await self.until(is_quiet, "it came to rest", _QUIET_SECONDS)

    def figures(self, report: Report) -> Figures:
        """Its usage from its start until `report`."""
        return {CPU: report["cpu"], MEMORY: report["peak"], WALL: report["at"] - self.started}

    def usage(self) -> Figures:
        """Its usage until now, for a program that does not report."""
        try:
            # Unlike the times in /proc, which count ticks of 10 ms, this clock is exact.
            cpu = time.clock_gettime(_cpu_clock(self.popen.pid))
            kernel = psutil.Process(self.popen.pid).cpu_times().system
            peak = probe.peak_megabytes(self.popen.pid)
        except (psutil.Error, OSError, StopIteration):
            raise Failed("it exited before it was measured") from None
        return {CPU: cpu, KERNEL: kernel, MEMORY: peak, WALL: time.monotonic() - self.started}

    def _catch_up(self) -> None:
        with self._log.open("rb") as log:
            log.seek(self._read)
            whole, newline, _ = log.read().rpartition(b"\n")
        self._read += len(whole) + len(newline)
        for line in filter(None, whole.decode(errors="replace").split("\n")):
            if line.startswith(probe.MARK):
                self._reports.append(self._with_usage(json.loads(line.removeprefix(probe.MARK))))
            else:
                self._lines.append(line)

    def _with_usage(self, report: Report) -> Report:
        """The compiled contenders report only their work, and are measured as that is read."""
        if "cpu" in report:
            return report
        now = self.usage()
        usage = {"cpu": now[CPU], "kernel": now[KERNEL], "peak": now[MEMORY]}
        return {**report, **usage, "at": self.started + now[WALL]}

    def _failure(self, problem: str) -> Failed:
        self._catch_up()
        return Failed("\n".join([problem, *(line[:300] for line in self._lines[-12:])]))


def _cpu_clock(pid: int) -> int:
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return clock.value
