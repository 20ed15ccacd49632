"""Finds the control plane's programs, or installs them once into the user's cache.

An installation appears whole, by one rename, so an interrupted one leaves nothing to mistake for
it. Processes that need it at the same moment take turns, and only the first downloads.
"""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from controllerkit.errors import ConfigError
from controllerkit.testing._processes import ProcessGroup

DEFAULT_VERSION = "1.34"
ETCD, API_SERVER, CONTROLLER_MANAGER = "etcd", "kube-apiserver", "kube-controller-manager"

_VERSION_VARIABLE = "CONTROLLERKIT_KUBERNETES_VERSION"
_VERSION = re.compile(r"v?(1\.[0-9]{1,3}(\.[0-9]{1,3})?)")

Pause = Callable[[], None]
"""Sleeps for a moment, and raises if the caller has given up."""


class Software(NamedTuple):
    """Packages of conda-forge. Of their programs, only `programs` and `optional` are kept."""

    title: str
    specs: Sequence[str]
    programs: Sequence[str]
    optional: Sequence[str] = ()
    other_way: str = ""  # Ends the advice that follows a failed installation.

    def is_in(self, prefix: Path) -> bool:
        return all(os.path.isfile(prefix / "bin" / name) for name in self.programs)


def require_extra(*modules: str) -> None:
    """Say how to get these modules of the `testing` extra, if one is missing."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ConfigError(
            f"the local control plane needs {', '.join(missing)}; add controllerkit's `testing` "
            'extra to what is installed: pip install "controllerkit[testing]"'
        )


def choose_version(version: str | None) -> str:
    """The version asked for, else the environment's, else the default."""
    if version is not None and not isinstance(version, str):
        raise TypeError(f'version must be text such as "{DEFAULT_VERSION}", not {version!r}')
    text = (os.environ.get(_VERSION_VARIABLE) or DEFAULT_VERSION) if version is None else version
    if found := _VERSION.fullmatch(text.strip()):
        return found[1]
    problem = f'must be a Kubernetes version such as "{DEFAULT_VERSION}", not {text!r}'
    if version is None:
        raise ConfigError(f"{_VERSION_VARIABLE} {problem}")
    raise ValueError(f"version {problem}")


def find_assets(version: str, controllers: bool, pause: Pause) -> Path:
    """Return the folder of the programs."""
    if given := os.environ.get("KUBEBUILDER_ASSETS"):
        return _checked(Path(given).absolute(), controllers)
    specs = [f"kubernetes-server {version}.*", f"kubernetes-client {version}.*", "etcd"]
    programs = (ETCD, API_SERVER, CONTROLLER_MANAGER, "kubectl")
    other_way = f", or set KUBEBUILDER_ASSETS to a folder that has {ETCD} and {API_SERVER}"
    optional = ("kube-scheduler", "etcdctl")
    return installed(Software(f"Kubernetes {version}", specs, programs, optional, other_way), pause)


def installed(software: Software, pause: Pause) -> Path:
    """Return the folder of its programs, after installing them if this is their first use."""
    require_extra("filelock", "platformdirs")
    import platformdirs

    cache = platformdirs.user_cache_path("controllerkit").absolute()
    prefix = cache / software.title.lower().replace(" ", "-")
    if not software.is_in(prefix):
        require_extra("rattler")
        try:
            _install_once(prefix, software, pause)
        except OSError as error:
            raise ConfigError(f"cannot install {software.title} in {prefix}: {error}") from None
    return prefix / "bin"


def _checked(folder: Path, controllers: bool) -> Path:
    for name in [ETCD, API_SERVER] + ([CONTROLLER_MANAGER] if controllers else []):
        if not (folder / name).is_file():
            other_way = ", run without controllers" if name == CONTROLLER_MANAGER else ""
            raise ConfigError(
                f"KUBEBUILDER_ASSETS is {folder}, which has no {name}; put it there{other_way}, "
                "or unset the variable to have the programs installed"
            )
    return folder


def _install_once(prefix: Path, software: Software, pause: Pause) -> None:
    import filelock

    prefix.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(f"{prefix}.lock")
    told = False
    while True:
        try:
            with lock.acquire(blocking=False):
                if not software.is_in(prefix):
                    _install(prefix, software, pause)
                return
        except filelock.Timeout:
            if not told:
                print(f"Waiting for another installation of {software.title}", file=sys.stderr)
                told = True
            pause()


def _install(prefix: Path, software: Software, pause: Pause) -> None:
    print(f"Installing {software.title} from conda-forge in {prefix}", file=sys.stderr)
    script = Path(__file__).with_name("_download.py")
    group = ProcessGroup(prefix.parent)
    try:
        argv: list[str | Path] = [sys.executable, "-P", script, group.folder, *software.specs]
        download = group.spawn("download", argv, os.environ, show_stderr=True)
        while download.poll() is None:
            pause()
        staged = group.folder / "prefix"
        if download.returncode or not software.is_in(staged):
            cause = group.last_lines("download") or f"exit code {download.returncode}"
            raise ConfigError(
                f"cannot install {software.title} from conda-forge: {cause}\n"
                f"Check the version and the network{software.other_way}."
            )
        # Kubernetes brings a kubelet, kubeadm and more, which would double the size on disk.
        for program in (staged / "bin").iterdir():
            if program.name not in (*software.programs, *software.optional):
                program.unlink()
        shutil.rmtree(prefix, ignore_errors=True)
        staged.rename(prefix)
    finally:
        group.close()
