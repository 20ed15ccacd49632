"""The peers' own environments and programs, installed or built once into the user's cache."""

import hashlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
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
    """Pinned `requirements`, on the harness's Python unless `python` names another version."""

    name: str
    requirements: tuple[str, ...]
    python: str | None = None

    def program(self) -> Path:
        """The Python of the peer's environment. The first call installs it."""
        recipe = repr((self.requirements, self.python or sys.version)).encode()
        folder = cache_folder() / f"{self.name}-{hashlib.sha256(recipe).hexdigest()[:12]}"
        python, complete = folder / "bin" / "python", folder / "complete"
        with filelock.FileLock(f"{folder}.lock"):
            if not (complete.exists() and python.exists()):
                print(f"Installing {' '.join(self.requirements)} in {folder}", file=sys.stderr)
                base = _find_python(self.python) if self.python else sys.executable
                _run([base, "-m", "venv", "--clear", folder])
                _run([python, "-m", "pip", "install", "--quiet", *self.requirements])
                complete.touch()
        return python

    def versions(self) -> str:
        """What the environment holds, as far as it bears on the figures."""
        python = _run([self.program(), "--version"]).strip()
        return f"{', '.join(self.requirements).replace('==', ' ')} on {python}"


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


def _find_python(version: str) -> str | Path:
    name = f"python{version}"
    # A version manager's shim is on the path even when it has no such Python.
    if (found := shutil.which(name)) and not subprocess.run(
        [found, "--version"], capture_output=True
    ).returncode:
        return found
    folder = cache_folder() / name
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        script = Path(controllerkit.testing.__file__).with_name("_download.py")
        _run([sys.executable, "-P", script, folder, f"python {version}.*", "python-gil"])
        # Like any other installation, it should not compile its library while it is timed.
        library = folder / "prefix" / "lib" / name
        subprocess.run(
            [folder / "prefix" / "bin" / name, "-m", "compileall", "-qq", library], check=False
        )
        (folder / "complete").touch()
    return folder / "prefix" / "bin" / name


def _run(argv: Sequence[str | Path], folder: Path | None = None) -> str:
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last = (done.stderr + done.stdout).strip().splitlines()[-3:]
        raise Unavailable(f"`{' '.join(map(str, argv))}` failed: {' '.join(last)}")
    return done.stdout
