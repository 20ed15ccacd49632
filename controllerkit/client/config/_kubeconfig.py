"""Reads and merges kubeconfig files as kubectl does.

The first file to define a name, or `current-context`, wins with its whole entry. Paths are
relative to the file that holds them. No error quotes a file's content, which holds credentials.
"""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from controllerkit._opaque import Opaque
from controllerkit._text import printable
from controllerkit.errors import ConfigError
from controllerkit.objects import YamlError, as_text, first_document

_MAX_FILE_BYTES = 64 * 2**20


class _Section(Opaque, rename="kebab"):
    pass


class Extension(_Section):
    name: str = ""
    extension: Any = None


class Cluster(_Section):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Extension] = []


class Variable(_Section):
    name: str = ""
    value: str = ""


class Exec(_Section, rename="camel"):
    command: str = ""
    args: list[str] = []
    env: list[Variable] = []
    api_version: str = ""
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = ""


class AuthProvider(_Section):
    name: str = ""
    config: dict[str, str] = {}


class User(_Section):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}
    auth_provider: AuthProvider | None = None
    exec: Exec | None = None


class Context(_Section):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _NamedCluster(_Section):
    name: str = ""
    cluster: Cluster = msgspec.field(default_factory=Cluster)


class _NamedUser(_Section):
    name: str = ""
    user: User = msgspec.field(default_factory=User)


class _NamedContext(_Section):
    name: str = ""
    context: Context = msgspec.field(default_factory=Context)


class _File(_Section):
    api_version: str = msgspec.field(default="", name="apiVersion")
    kind: str = ""
    current_context: str = ""
    clusters: list[_NamedCluster] = []
    users: list[_NamedUser] = []
    contexts: list[_NamedContext] = []


class Kubeconfig(Opaque):
    """The merged content of `paths`."""

    paths: list[str] = []
    current_context: str = ""
    clusters: dict[str, Cluster] = {}
    users: dict[str, User] = {}
    contexts: dict[str, Context] = {}


def read_file(path: str, what: str) -> bytes:
    """Return a file's content, or raise a `ConfigError` that calls the file `what`."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a valid path"
        raise ConfigError(f"cannot read {what} {printable(path)}: {cause}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise ConfigError(f"cannot read {what} {printable(path)}: it is larger than 64 MiB")
    return content


def merge(paths: Iterable[str]) -> Kubeconfig:
    """Read these files, all of which must exist."""
    merged = Kubeconfig()
    for path in paths:
        file = _read(path)
        _anchor_paths(file, os.path.dirname(os.path.abspath(path)))
        merged.paths.append(path)
        merged.current_context = merged.current_context or file.current_context
        _add(merged.clusters, [(one.name, one.cluster) for one in file.clusters], "cluster", path)
        _add(merged.users, [(one.name, one.user) for one in file.users], "user", path)
        _add(merged.contexts, [(one.name, one.context) for one in file.contexts], "context", path)
    return merged


_T = TypeVar("_T")


def _add(merged: dict[str, _T], entries: list[tuple[str, _T]], what: str, path: str) -> None:
    seen = set()
    for name, entry in entries:
        if name in seen:
            raise _malformed(path, f'it defines the {what} "{name}" twice')
        seen.add(name)
        merged.setdefault(name, entry)


def _malformed(path: str, cause: str) -> ConfigError:
    return ConfigError(printable(f"the kubeconfig {path} is malformed: {cause}"))


def _read(path: str) -> _File:
    try:
        file = msgspec.convert(_without_nulls(_parse(path)), _File | None) or _File()
    except msgspec.ValidationError as error:
        raise _malformed(path, str(error)) from None
    except RecursionError:
        raise _malformed(path, "it is nested too deeply") from None
    if file.kind not in ("", "Config") or file.api_version not in ("", "v1"):
        raise _malformed(path, "it is not of apiVersion v1 and kind Config")
    return file


def _parse(path: str) -> Any:
    content = read_file(path, "the kubeconfig")
    try:
        return first_document(as_text(content))
    except YamlError as error:
        column = f", column {error.column}" if error.column else ""
        cause = f"line {error.line}{column}: {error}"
    del content  # Some log formatters print the locals of a traceback.
    raise _malformed(path, cause)


def _without_nulls(value: Any) -> Any:
    """Drop null members, which kubectl writes for empty lists."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _anchor_paths(file: _File, folder: str) -> None:
    def anchored(path: str) -> str:
        return os.path.normpath(os.path.join(folder, path)) if path else ""

    for named in file.clusters:
        named.cluster.certificate_authority = anchored(named.cluster.certificate_authority)
    for user in (named.user for named in file.users):
        user.client_certificate = anchored(user.client_certificate)
        user.client_key = anchored(user.client_key)
        user.token_file = anchored(user.token_file)
        # A bare command is looked up in PATH.
        if user.exec and os.sep in user.exec.command:
            user.exec.command = anchored(user.exec.command)
