"""Requests as Kubernetes sees them, and how a test selects some."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypedDict
from urllib.parse import parse_qsl, unquote

from controllerkit._text import suggestion
from controllerkit.testing._proxy_http1 import Head

WRITES = frozenset({"create", "update", "patch", "delete", "deletecollection"})
# A create in these groups, such as a SelfSubjectAccessReview, asks a question and stores nothing.
REVIEW_GROUPS = ("authentication.k8s.io", "authorization.k8s.io")
_VERBS = WRITES | {"get", "list", "watch"}
_VERB_OF_METHOD = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_CREDENTIALS = {"authorization", "proxy-authorization", "cookie"}


@dataclass(eq=False, repr=False, kw_only=True)
class Request:
    """One request that reached a `FaultProxy`.

    `verb` is the one that RBAC checks, so an apply is a "patch". `resource` is the plural, or ""
    for discovery and other paths. `headers` have lower-case names, and no credentials. `body` is
    decoded if it is JSON. `time` is the event loop's. `status` is `None` until there is an answer.

    `name` comes from the path, so a create has it only in `body`, which the `repr` leaves out.
    `client.exec` is a "get" of the subresource "exec".
    """

    method: str
    path: str
    query: dict[str, str]
    verb: str
    group: str = ""
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    body: Any = None
    time: float = 0
    status: int | None = None

    def __repr__(self) -> str:
        # The body may be a Secret.
        return f"<Request {self.verb} {self.path!r}: {self.status or 'no answer'}>"


class Match(TypedDict, total=False):
    """Selects requests. Each value is a name or several, and all that are given must match."""

    verb: str | Collection[str]
    group: str | Collection[str]
    resource: str | Collection[str]
    subresource: str | Collection[str]
    namespace: str | Collection[str]
    name: str | Collection[str]
    where: Callable[[Request], object]


def matcher(match: Match, only: Collection[str] = _VERBS) -> Callable[[Request], bool]:
    """Check a selection, and turn it into a test. `only` are the verbs that make sense for it."""
    where = match.get("where")
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a request, not {where!r}")
    wanted = {"verb": set(only)}
    for key, value in match.items():
        if key not in Match.__annotations__:
            hint = suggestion(key, Match.__annotations__)
            raise TypeError(f'cannot select requests by "{key}"{hint}')
        if key != "where":
            names = [value] if isinstance(value, str) else value
            if not (isinstance(names, Collection) and all(isinstance(n, str) for n in names)):
                raise TypeError(f"{key} must be a name or a list of names, not {value!r}")
            wanted[key] = set(names)
    for verb in wanted["verb"].difference(only):
        raise ValueError(f'verb must be one of {", ".join(sorted(only))}, not "{verb}"')
    for resource in wanted.get("resource", ()):
        if resource != resource.lower() or "/" in resource or "." in resource:
            raise ValueError(f'resource must be a bare plural such as "pods", not "{resource}"')

    def matches(request: Request) -> bool:
        if any(getattr(request, key) not in names for key, names in wanted.items()):
            return False
        return where is None or bool(where(request))

    return matches


def read_request(head: Head, body: bytes, time: float) -> Request:
    method, target, _ = head.line.split(" ")
    request = parse_request(method, target, _decoded(body))
    request.headers = {k.lower(): v for k, v in head.fields if k.lower() not in _CREDENTIALS}
    request.time = time
    return request


def parse_request(method: str, target: str, body: Any = None) -> Request:
    """Work out what a request asks for, by the API server's own rules."""
    path, _, query = target.partition("?")
    request = Request(
        method=method,
        path=path,
        query=dict(parse_qsl(query, keep_blank_values=True)),
        verb=_VERB_OF_METHOD.get(method, "get"),
        body=body,
    )
    match [unquote(part) for part in path.strip("/").split("/")]:
        case ["api", _, *rest] if rest:
            _locate(request, rest)
        case ["apis", group, _, *rest] if rest:
            request.group = group
            _locate(request, rest)
    return request


def _locate(request: Request, parts: list[str]) -> None:
    if parts[0] == "namespaces" and len(parts) > 2 and parts[2] not in ("status", "finalize"):
        request.namespace, parts = parts[1], parts[2:]
    request.resource, request.name, request.subresource = [*parts, "", ""][:3]
    if request.name:
        return
    if request.verb == "get":
        watching = request.query.get("watch", "0").lower() not in ("0", "false")
        request.verb = "watch" if watching else "list"
    elif request.verb == "delete":
        request.verb = "deletecollection"
    elif isinstance(request.body, dict) and isinstance(meta := request.body.get("metadata"), dict):
        request.name = str(meta.get("name") or "")


def _decoded(body: bytes) -> Any:
    try:
        return json.loads(body) if body else None
    except (ValueError, RecursionError):
        return body
