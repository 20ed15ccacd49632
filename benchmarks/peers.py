"""The contenders' environments and programs, installed or built once into the user's cache."""

import hashlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

import controllerkit.testing

_CONTENDERS = Path(__file__).with_name("contenders")


class Unavailable(Exception):
    """A peer cannot be installed on this machine."""


@dataclass(frozen=True)
class Peer:
    """Pinned `requirements`, on conda-forge's build of the version `python`."""

    name: str
    requirements: tuple[str, ...]
    python: str = f"{sys.version_info.major}.{sys.version_info.minor}"

    def program(self) -> Path:
        """The Python of the peer's environment. The first call installs it."""
        recipe = repr((self.requirements, self.python)).encode()
        folder = cache_folder() / f"{self.name}-{hashlib.sha256(recipe).hexdigest()[:12]}"
        python, complete = folder / "bin" / "python", folder / "complete"
        with filelock.FileLock(f"{folder}.lock"):
            if not (complete.exists() and python.exists()):
                print(f"Installing {' '.join(self.requirements)} in {folder}", file=sys.stderr)
                _run([_optimised_python(self.python), "-m", "venv", "--clear", folder])
                _run([python, "-m", "pip", "install", "--quiet", *self.requirements])
                complete.touch()
        return python

    def versions(self) -> str:
        """What the environment holds, as far as it bears on the figures."""
        python = _run([self.program(), "--version"]).strip()
        return f"{', '.join(self.requirements).replace('==', ' ')} on conda-forge's {python}"


@dataclass(frozen=True)
class Compiled:
    """A program whose sources are in the folder `sources` of `contenders`.

    `build`, run in a copy of them, makes the file `output`. `pin` finds the library's version in
    the file `manifest`.
    """

    name: str
    sources: str
    build: tuple[str, ...]
    output: str
    toolchain: tuple[str, ...]
    manifest: str
    pin: str

    def program(self) -> Path:
        """The first call builds it, and so does the first after a change to its sources."""
        sources, folder = _CONTENDERS / self.sources, cache_folder() / self.name
        recipe = hashlib.sha256(repr((self.build, self._compiler())).encode())
        for path in sorted(filter(Path.is_file, sources.rglob("*"))):
            recipe.update(path.read_bytes())
        program = folder / f"{self.name}-{recipe.hexdigest()[:12]}"
        with filelock.FileLock(f"{folder}.lock"):
            if not program.exists():
                print(f"Building {self.name} in {folder}, which takes minutes", file=sys.stderr)
                shutil.copytree(sources, folder, dirs_exist_ok=True, copy_function=shutil.copy)
                _run(self.build, folder)
                Path(shutil.copy(folder / self.output, folder / "draft")).replace(program)
        return program

    def versions(self) -> str:
        manifest = (_CONTENDERS / self.sources / self.manifest).read_text()
        return f"{re.findall(self.pin, manifest)[0]} built with {self._compiler()}"

    def _compiler(self) -> str:
        if missing := [
            tool for tool in (self.build[0], self.toolchain[0]) if not shutil.which(tool)
        ]:
            raise Unavailable(f"building it needs `{missing[0]}`, which is not on the path")
        return str(re.findall(r"(?:go|rustc )\d[\d.]*|$", _run(self.toolchain))[0])


CONTROLLER_RUNTIME = Compiled(
    "controller-runtime",
    "go",
    ("go", "build", "-buildvcs=false", "-o", "contender", "."),
    "contender",
    ("go", "version"),
    "go.mod",
    r"controller-runtime v(\S+)",
)
KUBE_RS = Compiled(
    "kube-rs",
    "rust",
    ("cargo", "build", "--release", "--target-dir", "target"),
    "target/release/contender",
    ("rustc", "--version"),
    "Cargo.toml",
    r'kube = \{ version = "=([^"]+)',
)
# The floor stands on the same aiohttp as controllerkit does.
AIOHTTP = Peer("aiohttp", (f"aiohttp=={importlib.metadata.version('aiohttp')}",))
KOPF = Peer("kopf", ("kopf==1.45.2",))
# Later releases of the models do not accept this release of cloudcoil.
CLOUDCOIL = Peer(
    "cloudcoil", ("cloudcoil==0.8.0", "cloudcoil.models.kubernetes==1.32.1.3"), python="3.14"
)


def cache_folder() -> Path:
    """Where the harness keeps what lasts from one invocation to the next."""
    folder = platformdirs.user_cache_path("controllerkit") / "benchmarks"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def environment_of(checkout: Path) -> Peer:
    """The dependencies of the controllerkit in `checkout`, at their pinned versions."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    constraints = (checkout / "constraints.txt").read_text(encoding="utf-8")
    pins = {pin.partition("==")[0]: pin for pin in re.findall(r"(?m)^\S+==\S+", constraints)}
    wanted = (
        pins.get(re.split(r"[^\w.-]", each)[0].lower(), each) for each in project["dependencies"]
    )
    return Peer("controllerkit", tuple(wanted))


def _optimised_python(version: str) -> Path:
    """Like those of users' images, it is built with PGO. A version manager's often is not."""
    name = f"python{version}"
    folder = cache_folder() / name
    python = folder / "prefix" / "bin" / name
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            script = Path(controllerkit.testing.__file__).with_name("_download.py")
            # From 3.13 on, the build without the GIL has the same version.
            with_gil = ["python-gil"] if int(version.partition(".")[2]) >= 13 else []
            _run([sys.executable, "-P", script, folder, f"python {version}.*", *with_gil])
            # Like any other installation, it should not compile its library while it is timed.
            library = folder / "prefix" / "lib" / name
            subprocess.run([python, "-Wignore", "-m", "compileall", "-qq", library], check=False)
            (folder / "complete").touch()
    return python


def _run(argv: Sequence[str | Path], folder: Path | None = None) -> str:
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last = (done.stderr + done.stdout).strip().splitlines()[-3:]
        raise Unavailable(f"`{' '.join(map(str, argv))}` failed: {' '.join(last)}")
    return done.stdout
