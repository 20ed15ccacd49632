"""Finds the cluster as kubectl does: the given file, KUBECONFIG, ~/.kube/config, the Pod."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import msgspec
from yarl import URL

from controllerkit._opaque import Opaque
from controllerkit._text import printable, suggestion
from controllerkit.client.config.credentials import (
    Credentials,
    FileCredentials,
    Headers,
    header_text,
)
from controllerkit.client.config.exec import ExecCredentials
from controllerkit.client.config.kubeconfig import (
    Cluster,
    Kubeconfig,
    User,
    UserOrigin,
    merge,
    read_file,
)
from controllerkit.client.config.proxy import choose_proxy
from controllerkit.client.config.tls import Trust
from controllerkit.errors import ConfigError

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


class Config(Opaque):
    """Where the server is, and how to talk to it. `server` has no trailing slash.

    One URL can lead to several clusters, chosen by the credential or the TLS name, as with
    Teleport. `route` is a digest of those settings, so equal ones do reach the same cluster.
    """

    server: str
    credentials: Credentials
    namespace: str = "default"
    tls_server_name: str | None = None
    compression: bool = True
    headers: Headers = ()
    proxy: URL | None = None
    proxy_headers: Headers = ()
    route: bytes = b""


class _Flags(Opaque):
    kubeconfig: str | None = None
    context: str | None = None


_flags = _Flags()


@contextmanager
def by_default(**flags: str) -> Iterator[None]:
    """Make `kubeconfig` or `context` hold for every client of the process that names no other."""
    global _flags
    before, _flags = _flags, msgspec.structs.replace(_flags, **flags)
    try:
        yield
    finally:
        _flags = before


def load_config(kubeconfig: str | None, context: str | None, timeout: float) -> Config:
    """Read the settings, or raise a `ConfigError`. Sends no request and runs no plugin."""
    usual = [_flags.kubeconfig] if _flags.kubeconfig else _search_path()
    if not kubeconfig or os.path.realpath(kubeconfig) in map(os.path.realpath, usual):
        kubeconfig, context = kubeconfig or _flags.kubeconfig, context or _flags.context
    searched = [kubeconfig] if kubeconfig else usual
    merged = merge(path for path in searched if kubeconfig or os.path.exists(path))
    name = context or merged.current_context
    if name or "" in merged.contexts:
        return _from_context(merged, name, timeout)
    if not kubeconfig and _in_pod():
        return _from_service_account(timeout)
    if merged.paths:
        raise _no_context(merged)
    raise ConfigError(
        printable(
            f"no cluster is configured: there is no kubeconfig at {' or '.join(searched)}, "
            "and this is not a Pod with a service account; set KUBECONFIG"
        )
    )


def config_from(given: Kubeconfig, context: str | None, timeout: float) -> Config:
    """The settings of a kubeconfig given as content. The Pod's own namespace is never used."""
    if name := context or given.current_context:
        return _from_context(given, name, timeout)
    raise _no_context(given)


def server_url(text: str) -> URL:
    """Parse a server's address. As for kubectl, one without a scheme is plain http."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and not re.search(r"\s", text):
            return url.with_query(None).with_fragment(None)
    except ValueError:
        pass
    raise ConfigError("the server must be a URL such as https://host:6443")


def _search_path() -> list[str]:
    listed = [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    return list(dict.fromkeys(listed)) or [os.path.expanduser("~/.kube/config")]


def _no_context(merged: Kubeconfig) -> ConfigError:
    known = ", ".join(sorted(merged.contexts))
    fix = f"choose one of: {known}" if known else "it defines no contexts"
    return _unusable(merged, f"{_origin(merged)} has no current-context; {fix}")


def _unusable(merged: Kubeconfig, message: str) -> ConfigError:
    return ConfigError(printable(f"{message}; {merged.oddity}" if merged.oddity else message))


def _origin(merged: Kubeconfig) -> str:
    if not merged.from_files:
        return "the kubeconfig"
    if not merged.paths:
        return f"the kubeconfig (no file at {' or '.join(_search_path())})"
    return f"the kubeconfig {os.pathsep.join(merged.paths)}"


def _from_context(merged: Kubeconfig, name: str, timeout: float) -> Config:
    def missing(what: str, wanted: str, known: list[str]) -> ConfigError:
        hint = suggestion(wanted, known) or (known and f"; it has: {', '.join(known[:20])}") or ""
        return _unusable(merged, f'{_origin(merged)} has no {what} "{wanted}"{hint}')

    context = merged.contexts.get(name)
    if context is None:
        raise missing("context", name, sorted(merged.contexts))
    if context.cluster not in merged.clusters:
        raise missing("cluster", context.cluster, sorted(merged.clusters))
    if context.user and context.user not in merged.users:
        raise missing("user", context.user, sorted(merged.users))
    try:
        user = merged.users.get(context.user) or User()
        namespace = context.namespace or (_pod_namespace() if merged.from_files else "")
        origin = merged.origins.get(context.user, UserOrigin())
        return _build(merged.clusters[context.cluster], user, origin, namespace, timeout)
    except ConfigError as error:
        cause = str(error)
    # Raised outside the `except`, the error has no context whose frames hold credentials.
    raise _unusable(merged, f'context "{name}" of {_origin(merged)}: {cause}')


def _in_pod() -> bool:
    return bool(
        os.environ.get("KUBERNETES_SERVICE_HOST")
        and os.environ.get("KUBERNETES_SERVICE_PORT")
        and os.path.isfile(os.path.join(SERVICE_ACCOUNT, "token"))
    )


def _from_service_account(timeout: float) -> Config:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    authority = os.path.join(SERVICE_ACCOUNT, "ca.crt")
    cluster = Cluster(
        server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        certificate_authority=authority if os.path.exists(authority) else "",
    )
    user = User(token_file=os.path.join(SERVICE_ACCOUNT, "token"))
    try:
        return _build(cluster, user, UserOrigin(), _pod_namespace(), timeout)
    except ConfigError as error:
        raise ConfigError(f"the Pod's service account: {error}") from None


def _pod_namespace() -> str:
    if not _in_pod():
        return ""
    path = os.path.join(SERVICE_ACCOUNT, "namespace")
    namespace = os.environ.get("POD_NAMESPACE", "")
    if not namespace and os.path.exists(path):
        namespace = read_file(path, "the namespace file").decode(errors="replace").strip()
    return namespace


def _build(
    cluster: Cluster, user: User, origin: UserOrigin, namespace: str, timeout: float
) -> Config:
    if namespace and not re.fullmatch(r"\w[-.\w]*", namespace):
        raise ConfigError(f'"{printable(namespace)}" is not a valid namespace')
    if not cluster.server:
        raise ConfigError("its cluster has no server")
    url = server_url(cluster.server.strip())
    # As with kubectl, credentials never go out unencrypted.
    secure = url.scheme == "https"
    return Config(
        server=str(url.with_user(None)).rstrip("/"),
        credentials=_credentials(url, cluster, user, origin, timeout) if secure else Credentials(),
        namespace=namespace or "default",
        tls_server_name=cluster.tls_server_name if secure and cluster.tls_server_name else None,
        compression=not cluster.disable_compression,
        headers=_impersonation(user),
        proxy=choose_proxy(url, cluster.proxy_url, os.environ),
        route=hashlib.sha256(msgspec.json.encode((cluster, user))).digest(),
    )


def _inline(data: str, path: str, name: str) -> bytes:
    if data and path:
        raise ConfigError(f"{name} and {name}-data are both set; keep one")
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise ConfigError(f"{name}-data is not base64") from None


def _credentials(
    url: URL, cluster: Cluster, user: User, origin: UserOrigin, timeout: float
) -> Credentials:
    path = cluster.certificate_authority
    authority = _inline(cluster.certificate_authority_data, path, "certificate-authority")
    if cluster.insecure_skip_tls_verify and (authority or path):
        raise ConfigError("insecure-skip-tls-verify and a certificate authority are both set")
    if path:
        trust = Trust.from_file(path, "the certificate-authority")
    else:
        trust = Trust(authority or None, verify=not cluster.insecure_skip_tls_verify)

    certificate = _inline(
        user.client_certificate_data, user.client_certificate, "client-certificate"
    )
    has_certificate = bool(certificate or user.client_certificate)
    if has_certificate and not (user.client_key or user.client_key_data):
        raise ConfigError("client-certificate is set without client-key")
    if user.exec and user.auth_provider:
        raise ConfigError("exec and auth-provider are both set; keep one")
    if user.exec:
        plugin = ExecCredentials(trust, user.exec, cluster, timeout)
        if not (has_certificate or user.token or user.token_file or user.username):
            return plugin
    key = _inline(user.client_key_data, user.client_key, "client-key") if has_certificate else b""
    provider = None if user.token or user.token_file or user.username else user.auth_provider
    fixed = FileCredentials(
        trust,
        authorization="" if provider else _authorization(url, user),
        token_file=user.token_file,
        certificate=certificate or user.client_certificate,
        key=key or user.client_key,
    )
    if provider is None:
        return fixed
    if provider.name != "oidc":
        raise ConfigError(
            f'the auth-provider "{provider.name}" is not supported, only "oidc"; use an exec plugin'
        )
    from controllerkit.client.config.oidc import OidcCredentials  # urllib is slow to import.

    return OidcCredentials(fixed, provider.config, origin, timeout)


def _authorization(url: URL, user: User) -> str:
    if (user.token or user.token_file) and (user.username or user.password):
        raise ConfigError("a token and a username are both set; keep one")
    if user.token:
        return "Bearer " + header_text(user.token, "the token")
    if user.username:
        return "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    if url.user:
        return "Basic " + base64.b64encode(f"{url.user}:{url.password or ''}".encode()).decode()
    return ""


def _impersonation(user: User) -> Headers:
    if not user.as_user:
        if user.as_uid or user.as_groups or user.as_user_extra:
            raise ConfigError("as-uid, as-groups and as-user-extra need as")
        return ()
    headers = [("Impersonate-User", user.as_user)]
    if user.as_uid:
        headers.append(("Impersonate-Uid", user.as_uid))
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return tuple((name, header_text(value, "an impersonated name")) for name, value in headers)
