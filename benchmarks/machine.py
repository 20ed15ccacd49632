"""What the figures were measured on."""

import os
import platform
import re
import subprocess
import tomllib
from pathlib import Path

import psutil

from benchmarks.cluster import Cluster

_DESCRIBE = """
import importlib.metadata, platform, sys
names = ("aiohttp", "h2", "msgspec", "zlib-ng", "zstandard")
found = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
maker = "conda-forge's " * ("conda-forge" in sys.version)
print(", ".join(f"{name} {found[name]}" for name in names if name in found), end=" ")
print(f"on {maker}Python {platform.python_version()}")
"""


def hardware() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    processor = model[1] if model else "unnamed processor"
    return f"{cores} cores ({processor}, {platform.machine()}), {memory:.0f} GiB, Linux"


def own_versions(checkout: Path, python: str | Path) -> str:
    """The commit of `checkout`, and what its contenders stand on when `python` runs them."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    commit = ""
    if (checkout / ".git").exists():
        commit = _output("git", "-C", checkout, "describe", "--always")
        # The results file and the page are written during a pass, and change no figure.
        if _output("git", "-C", checkout, "status", "--porcelain", "--", "*.py", "*.go", "*.rs"):
            commit += "-dirty"
    ours = f"{project['version']} {commit and f'({commit})'}".strip()
    return f"{ours} with {_output(python, '-I', '-c', _DESCRIBE)}"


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
