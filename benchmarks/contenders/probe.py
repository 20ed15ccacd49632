"""How a contender hears its settings and reports. It runs in every peer's environment."""

import json
import os
import time
import zlib

SETTINGS_VARIABLE = "BENCHMARK"
MARK = "@benchmark "


def settings():
    return json.loads(os.environ[SETTINGS_VARIABLE])


def peak_megabytes(pid="self"):
    """The peak resident size. Unlike `ru_maxrss`, it is not inherited from the parent."""
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM:")) / 1024


def report(event, **facts):
    """Tell the harness. The monotonic clock is the machine's, so processes can compare it."""
    usage = {"at": time.monotonic(), "cpu": time.process_time(), "peak": peak_megabytes()}
    usage["kernel"] = os.times().system
    print(f"\n{MARK}{json.dumps({'event': event, **usage, **facts})}", flush=True)


class Tally:
    """Proof that a field of each object was read. It reports once `count` objects were."""

    def __init__(self, count, event="done"):
        self._count, self._event = count, event
        self._names = set()
        self._checksum = 0

    def add(self, name, value):
        """Return True for the object that completes the count."""
        if name in self._names:
            return False
        self._names.add(name)
        self._checksum += checksum(name, value)
        if len(self._names) != self._count:
            return False
        report(self._event, checksum=self._checksum)
        return True


def checksum(name, value):
    return zlib.crc32(f"{name} {value}".encode())


def percentile(values, share):
    ordered = sorted(values)
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))]
