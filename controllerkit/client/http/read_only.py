"""The last check of a process that must write nothing: only reads and dry runs leave it.

Every request of every client passes `screen`. It goes to the planner, which answers it with
`Planned` requests of its own. Each of those must prove by its bytes alone that it changes nothing,
so a mistake in the planner cannot write.
"""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import unquote

import msgspec

from controllerkit.client.http.body import Reply
from controllerkit.client.http.messages import Request
from controllerkit.errors import PermanentError

if TYPE_CHECKING:
    from controllerkit.client.http.connection import Connection

Planner = Callable[["Connection", Request], Awaitable[Reply]]

RESOURCE_PATH = re.compile(
    r"/(?:api|apis/(?P<group>[^/]+))/(?P<version>[^/]+)"
    r"(?:/namespaces/(?P<namespace>[^/]+)(?!/(?:status|finalize)$)(?=/))?"
    r"/(?P<plural>[^/]+)(?:/(?P<name>[^/]+)(?:/(?P<subresource>[^/]+)(?P<rest>/.*)?)?)?"
)
# Any other, such as `exec` or `proxy`, may act even on a GET, and knows no dry run.
_READABLE = (None, "status", "scale", "log", "ephemeralcontainers", "resize", "approval")
_DRY_RUNNABLE = (*_READABLE, "eviction", "finalize")

planner: Planner | None = None


class Planned(Request):
    """A request that the planner itself sends."""


@contextmanager
def only_dry_runs(answer: Planner) -> Iterator[None]:
    """In this block, `answer` gets each request of the process, and nothing can be written."""
    global planner
    if planner is not None:
        raise RuntimeError("this process is already making a plan")
    planner = answer
    try:
        yield
    finally:
        planner = None


def is_dry_run() -> bool:
    """Whether this process is making a plan."""
    return planner is not None


async def screen(connection: "Connection", request: Request) -> Reply | None:
    """Return the planner's reply, or `None` for a request of its own that is harmless."""
    if planner is not None and not isinstance(request, Planned):
        return await planner(connection, request)
    if not is_harmless(request):
        path = request.target.partition("?")[0]
        raise PermanentError(f"{request.method} {path} is no read or dry run, so it was not sent")
    return None


def is_harmless(request: Request) -> bool:
    """Whether it is a read, or a write that the API server takes for a dry run."""
    path, _, query = request.target.partition("?")
    path = unquote(path).removesuffix("/")
    if request.upgrade or "#" in request.target or {"", ".", ".."} & set(path.split("/")[1:]):
        return False
    found = RESOURCE_PATH.fullmatch(path)
    if found is not None and found["plural"] in ("proxy", "watch"):  # Old forms of the path.
        return False
    if request.method == "GET":
        return found is None or found["subresource"] in _READABLE
    if found is None or found["subresource"] not in _DRY_RUNNABLE or found["rest"]:
        return False
    if "dryRun=All" not in query.split("&"):
        return False
    if request.method == "DELETE":
        # The server ignores the query of a DELETE that has a body.
        return not request.body or _asks_for_a_dry_run(request.body)
    return request.method in ("POST", "PUT", "PATCH")


def _asks_for_a_dry_run(body: bytes) -> bool:
    try:
        options = msgspec.json.decode(body)
    except msgspec.DecodeError:
        return False
    return isinstance(options, dict) and options.get("dryRun") == ["All"]
