"""What the figures were measured on."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import psutil

from benchmarks.cluster import Cluster
from benchmarks.rig import ROOT


def hardware() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    processor = model[1] if model else "unnamed processor"
    return f"{cores} cores ({processor}, {platform.machine()}), {memory:.0f} GiB, Linux"


def own_versions() -> dict[str, str]:
    installed = {
        each.name.lower(): each.version for each in importlib.metadata.distributions() if each.name
    }
    names = ("aiohttp", "h2", "msgspec", "zlib-ng", "zstandard")
    libraries = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
    commit = _output("git", "-C", ROOT, "describe", "--always")
    # The results file and the page are written during a pass, and change no figure.
    if _output("git", "-C", ROOT, "status", "--porcelain", "--", "*.py", "*.go", "*.rs"):
        commit += "-dirty"
    ours = f"{installed.get('controllerkit', '')} {commit and f'({commit})'}".strip()
    return {"controllerkit": f"{ours} with {libraries} on Python {platform.python_version()}"}


async def cluster_versions(cluster: Cluster) -> dict[str, str]:
    version = await cluster.get("/version")
    etcd = _output(Path(cluster.address.assets) / "etcd", "--version").partition("\n")[0]
    built = f"{version['gitVersion']} built with {version['goVersion']}"
    return {"Kubernetes": f"{built}, on etcd {etcd.rpartition(' ')[2]}"}


def _output(*argv: str | Path) -> str:
    try:
        return subprocess.run(argv, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
