"""Finds the control plane's programs, or installs them once into the user's cache.

An installation appears whole, by one rename, so an interrupted one leaves nothing to mistake for
it. Processes that need it at the same moment take turns, and only the first downloads.
"""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from controllerkit.errors import ConfigError
from controllerkit.testing._processes import ProcessGroup

DEFAULT_VERSION = "1.34"
ETCD, API_SERVER, CONTROLLER_MANAGER = "etcd", "kube-apiserver", "kube-controller-manager"

# The packages bring a kubelet, kubeadm and more, which would double the size on disk.
_KEPT = {ETCD, API_SERVER, CONTROLLER_MANAGER, "kube-scheduler", "kubectl", "etcdctl"}
_VERSION_VARIABLE = "CONTROLLERKIT_KUBERNETES_VERSION"
_VERSION = re.compile(r"v?(1\.[0-9]{1,3}(\.[0-9]{1,3})?)")

Pause = Callable[[], None]
"""Sleeps for a moment, and raises if the caller has given up."""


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
    require_extra("filelock", "platformdirs")
    import platformdirs

    prefix = platformdirs.user_cache_path("controllerkit").absolute() / f"kubernetes-{version}"
    if not _complete(prefix):
        require_extra("rattler")
        try:
            _install_once(prefix, version, pause)
        except OSError as error:
            raise ConfigError(f"cannot install Kubernetes {version} in {prefix}: {error}") from None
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


def _complete(prefix: Path) -> bool:
    needed = (ETCD, API_SERVER, CONTROLLER_MANAGER, "kubectl")
    return all(os.path.isfile(prefix / "bin" / name) for name in needed)


def _install_once(prefix: Path, version: str, pause: Pause) -> None:
    import filelock

    prefix.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(f"{prefix}.lock")
    told = False
    while True:
        try:
            with lock.acquire(blocking=False):
                if not _complete(prefix):
                    _install(prefix, version, pause)
                return
        except filelock.Timeout:
            if not told:
                print(f"Waiting for another installation of Kubernetes {version}", file=sys.stderr)
                told = True
            pause()


def _install(prefix: Path, version: str, pause: Pause) -> None:
    print(f"Installing Kubernetes {version} from conda-forge in {prefix}", file=sys.stderr)
    specs = [f"kubernetes-server {version}.*", f"kubernetes-client {version}.*", "etcd"]
    script = Path(__file__).with_name("_download.py")
    group = ProcessGroup(prefix.parent)
    try:
        argv: list[str | Path] = [sys.executable, "-P", script, group.folder, *specs]
        download = group.spawn("download", argv, os.environ, show_stderr=True)
        while download.poll() is None:
            pause()
        staged = group.folder / "prefix"
        if download.returncode or not _complete(staged):
            cause = group.last_lines("download") or f"exit code {download.returncode}"
            raise ConfigError(
                f"cannot install Kubernetes {version} from conda-forge: {cause}\n"
                "Check the version and the network, or set KUBEBUILDER_ASSETS to a folder that "
                f"has {ETCD} and {API_SERVER}."
            )
        for program in (staged / "bin").iterdir():
            if program.name not in _KEPT:
                program.unlink()
        shutil.rmtree(prefix, ignore_errors=True)
        staged.rename(prefix)
    finally:
        group.close()
