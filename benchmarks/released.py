"""The released controllerkit as a baseline: today's contenders on the package from git's history.

Only the package differs. The programs, the interpreter, the control plane and its objects are the
same, so a contender that runs on both may use only names that the release has.
"""

import compileall
import dataclasses
import io
import subprocess
import zipfile
from collections.abc import Collection
from pathlib import Path

from benchmarks.model import CPU, MEMORY, WALL, Benchmark, Contender, Target
from benchmarks.peers import Unavailable
from benchmarks.rig import ROOT

VERSION, COMMIT = "0.1.0", "a79afa9"


def check_out(shared: Path, repository: Path = ROOT) -> Path:
    """A folder in `shared` that holds the released package. The first call fills it."""
    folder = shared / "released"
    if not folder.exists():
        argv = ["git", "-C", repository, "archive", "--format=zip", COMMIT, "controllerkit"]
        try:
            archive = subprocess.run(argv, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            raise Unavailable(f"it needs git and a clone with the commit {COMMIT}") from None
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
        compileall.compile_dir(folder, quiet=2)
    return folder


def twin(name: str) -> str:
    """What the contender `name` is called when it runs on the release."""
    return f"{name}-released"


def on_release(contender: Contender) -> Contender:
    return dataclasses.replace(contender, released=True)


def beside_release(benchmark: Benchmark, names: Collection[str]) -> Benchmark:
    """Give each of our contenders in `names` a twin on the release, and compare the two."""
    contenders, targets = {}, list(benchmark.targets)
    judged = [target.figure for target in benchmark.targets]
    for name, contender in benchmark.contenders.items():
        contenders[name] = contender
        is_current = contender.ours and not (contender.peer or contender.released)
        if name in names and is_current and twin(name) not in benchmark.contenders:
            contenders[twin(name)] = on_release(contender)
            own = [figure for whose, figure in judged if whose == name]
            targets += (
                Target(f"{name}: {figure} / {VERSION}'s", (name, figure), (twin(name), figure))
                for figure in dict.fromkeys([*own, CPU, MEMORY, WALL])
            )
    return dataclasses.replace(benchmark, contenders=contenders, targets=tuple(targets))
