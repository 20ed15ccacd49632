"""Reads and merges kubeconfig files as kubectl does.

The first file to define a name, or `current-context`, wins with its whole entry. Paths are
relative to the file that holds them. No error quotes a file's content, which holds credentials.
"""

import base64
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from controllerkit._opaque import Opaque
from controllerkit._text import printable
from controllerkit.errors import ConfigError
from controllerkit.objects import YamlError, as_text, first_document, read_at_most, yaml_nodes

_T = TypeVar("_T")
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
    oddity: str = msgspec.field(default="", name="<oddity>")


class UserOrigin(NamedTuple):
    """Where a user's auth-provider is defined. `path` is empty unless that is a file."""

    path: str = ""
    name: str = ""
    trusted: bool = True


class Kubeconfig(Opaque):
    """The merged content of `paths`. `oddity` may explain why something is missing from it."""

    paths: list[str] = []
    from_files: bool = True
    current_context: str = ""
    clusters: dict[str, Cluster] = {}
    users: dict[str, User] = {}
    contexts: dict[str, Context] = {}
    origins: dict[str, UserOrigin] = {}
    oddity: str = ""


def read_file(path: str, what: str) -> bytes:
    """Return a file's content, or raise a `ConfigError` that calls the file `what`."""
    try:
        with open(path, "rb") as file:
            content = read_at_most(file, _MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a valid path"
        raise ConfigError(f"cannot read {what} {printable(path)}: {cause}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise ConfigError(f"cannot read {what} {printable(path)}: it is larger than 64 MiB")
    return content


def file_stamp(path: str) -> tuple[int, int, int] | None:
    """A value that differs once the file was changed or replaced."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def merge(paths: Iterable[str]) -> Kubeconfig:
    """Read these files, all of which must exist."""
    merged = Kubeconfig()
    for path in paths:
        file = _parse(read_file(path, "the kubeconfig"))
        _add(merged, file, f"the kubeconfig {path}", os.path.dirname(os.path.abspath(path)))
        merged.paths.append(path)
        for name in (name for name, user in merged.users.items() if user.auth_provider):
            merged.origins.setdefault(name, UserOrigin(os.path.abspath(path), name))
    return merged


def parse_kubeconfig(content: str | bytes, trusted: bool, allow_proxy: bool) -> Kubeconfig:
    """Read a kubeconfig given as content. Relative paths start at the working directory."""
    file = _parse(content)
    del content  # Some log formatters print the locals of a traceback.
    given = Kubeconfig(from_files=False)
    _add(given, file, "the kubeconfig", os.getcwd() if trusted else os.sep)
    given.origins = {name: UserOrigin("", name, trusted) for name in given.users}
    if not trusted and (use := next(_local_uses(given, allow_proxy), None)):
        raise ConfigError(printable(f"the kubeconfig is refused, as it is not trusted: {use}"))
    return given


def _local_uses(given: Kubeconfig, allow_proxy: bool) -> Iterator[str]:
    """Each way in which a kubeconfig would use this machine's programs, files or network."""
    for name, cluster in given.clusters.items():
        if cluster.certificate_authority:
            yield f'the cluster "{name}" names a local file; use certificate-authority-data'
        if cluster.proxy_url and not allow_proxy:
            yield f'the cluster "{name}" names a proxy; set HTTPS_PROXY, or pass allow_proxy=True'
    for name, user in given.users.items():
        provider = user.auth_provider.config if user.auth_provider else {}
        if user.exec or "cmd-path" in provider:
            yield f'the user "{name}" runs a program; use a token or a client certificate'
        for path, instead in (
            (user.token_file, "token"),
            (user.client_certificate, "client-certificate-data"),
            (user.client_key, "client-key-data"),
            (provider.get("idp-certificate-authority"), "idp-certificate-authority-data"),
        ):
            if path:
                yield f'the user "{name}" names a local file; use {instead}'


def _add(merged: Kubeconfig, file: _File | str, origin: str, folder: str) -> None:
    def malformed(cause: str) -> ConfigError:
        return ConfigError(printable(f"{origin} is malformed: {cause}"))

    def add(known: dict[str, _T], entries: list[tuple[str, _T]], what: str) -> None:
        seen = set()
        for name, entry in entries:
            if name in seen:
                raise malformed(f'it defines the {what} "{name}" twice')
            seen.add(name)
            known.setdefault(name, entry)

    if isinstance(file, str):
        raise malformed(file)
    _anchor_paths(file, folder)
    if file.oddity and not merged.oddity:
        merged.oddity = f"in {origin}, {file.oddity}"
    merged.current_context = merged.current_context or file.current_context
    add(merged.clusters, [(one.name, one.cluster) for one in file.clusters], "cluster")
    add(merged.users, [(one.name, one.user) for one in file.users], "user")
    add(merged.contexts, [(one.name, one.context) for one in file.contexts], "context")


def _parse(content: str | bytes) -> _File | str:
    """Return the parsed file, or a message. Raising would put credentials in a traceback."""
    if len(content) > _MAX_FILE_BYTES:
        return "it is larger than 64 MiB"
    try:
        text = as_text(content)
        file = msgspec.convert(_as_go_reads(first_document(text)), _File | None) or _File()
    except YamlError as error:
        column = f", column {error.column}" if error.column else ""
        return f"line {error.line}{column}: {error}"
    except msgspec.ValidationError as error:
        return "; ".join(filter(None, (_oddity(text), f"{error}{_place(text, str(error))}")))
    except UnicodeError as error:
        return str(error)
    except RecursionError:
        return "it is nested too deeply"
    if file.kind not in ("", "Config") or file.api_version not in ("", "v1"):
        return "; ".join(
            filter(None, (_oddity(text), "it is not of apiVersion v1 and kind Config"))
        )
    file.oddity = _oddity(text)
    return file


def _oddity(text: str) -> str:
    """A no-break space comes with text from a web page, and changes the meaning unseen."""
    if "\xa0" in text:
        for number, line in enumerate(text.split("\n"), 1):
            if "\xa0" in line.partition("#")[0]:
                return f"line {number} has a no-break space (U+00A0): retype it as a plain one"
    return ""


def _place(text: str, message: str) -> str:
    """The line of the value that a message of msgspec is about."""
    with suppress(YamlError, LookupError, TypeError, ValueError):
        node: Any = next(yaml_nodes(text))
        for name, index in re.findall(r"\.([\w-]+)|\[(\d+)\]", message.partition("at `$")[2]):
            node = {k.value: v for k, v in node.value}[name] if name else node.value[int(index)]
        return f" (line {node.line})"
    return ""


def _as_go_reads(value: Any, name: str = "") -> Any:
    """For Go a null is an empty value, and a list of numbers will do for bytes."""
    if isinstance(value, dict):
        return {key: _as_go_reads(each, key) for key, each in value.items() if each is not None}
    if not isinstance(value, list):
        return value
    if name.endswith("-data"):
        with suppress(TypeError, ValueError):
            return base64.b64encode(bytes(value)).decode()
    if name in ("args", "as-groups"):
        return ["" if each is None else each for each in value]
    return [_as_go_reads(each) for each in value if each is not None]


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
