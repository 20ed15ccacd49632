"""Answers every request of the process, as its cluster would if the planned writes were real."""

from collections.abc import Callable, Hashable
from time import monotonic
from urllib.parse import unquote

from msgspec.structs import asdict

from controllerkit._text import printable
from controllerkit.apply import SET_LABEL
from controllerkit.client.http import Connection, Planned, Reply, Request, is_harmless
from controllerkit.cluster import CLUSTER_HEADER
from controllerkit.errors import PermanentError, Unreachable
from controllerkit.plan import deletes, reads
from controllerkit.plan.calls import Address, Call, Refused, decode, encode, reply
from controllerkit.plan.definitions import planned_resources
from controllerkit.plan.journal import Journal, current_actor
from controllerkit.plan.overlay import Overlay
from controllerkit.plan.seen_secrets import SECRETS, SeenSecrets
from controllerkit.plan.server import Known, Server, message_of, needed_permission
from controllerkit.plan.writes import write

NOT_RUN = "a plan does not run"
_REVIEWS = ("authentication.k8s.io", "authorization.k8s.io")
_EVENTS = (("", "events"), ("events.k8s.io", "events"))
# These are parts of the object itself.
_PARTS = (None, "status", "scale", "ephemeralcontainers", "resize", "approval", "finalize")


class Planner:
    """`active_at` is when a request last began or ended. `on_server` hears of each server's URL."""

    def __init__(self, on_server: Callable[[str], None]) -> None:
        self.journal = Journal()
        self.secrets = SeenSecrets()
        self.watches: set[reads.Watch] = set()
        self.active_at = monotonic()
        self.under_way: set[int] = set()
        self._on_server = on_server
        self._clusters: dict[Hashable, tuple[Overlay, Known]] = {}
        self._routes: dict[Hashable, tuple[Overlay, Known]] = {}

    @property
    def overlays(self) -> list[Overlay]:
        return [overlay for overlay, _ in self._clusters.values()]

    def overlay_at(self, route: Hashable) -> Overlay | None:
        return self._routes[route][0] if route in self._routes else None

    async def answer(self, connection: Connection, request: Request) -> Reply:
        self.under_way.add(id(request))
        try:
            answer = await self._answer(connection, request)
        except Refused as refused:
            answer = reply(refused.status, refused.body)
        except Unreachable as error:
            self.journal.note_refusal(str(error))
            raise
        finally:
            self.under_way.discard(id(request))
            self.active_at = monotonic()
        if answer.status >= 400:
            self._note_refusal(request, answer)
        return answer

    async def _answer(self, connection: Connection, request: Request) -> Reply:
        path = request.target.partition("?")[0]
        address, as_it_is = Address.of(path), Planned(**asdict(request))
        is_read = request.method == "GET" and is_harmless(request)
        if is_read and (address is None or address.subresource not in _PARTS):
            answer = await connection.send(as_it_is)
            return self._with_planned_kinds(connection, path, answer)
        is_eviction = address is not None and address.subresource == "eviction"
        if address is None or request.upgrade or not (address.subresource in _PARTS or is_eviction):
            what = printable(f"{request.method} {path}")
            if address is not None:
                what = printable(f"{address.subresource} of {address.collection} {address.key}")
            self.journal.add("not-run", what)
            raise PermanentError(f"{NOT_RUN} {what}")
        call = Call(request, address)
        if address.collection.group in _REVIEWS:
            as_it_is.target = f"{path}?dryRun=All"
            return await connection.send(as_it_is)
        if request.before is not None:
            request.before()
        if address.collection in _EVENTS and request.method != "GET":
            return reply(
                200, encode({"metadata": {}} | (call.body if isinstance(call.body, dict) else {}))
            )
        server = Server(connection, *await self._cluster_of(connection), self.journal)
        if request.method == "GET":
            if call.query.get("watch", "").lower() in ("true", "1"):
                return await reads.Watch(server, call, self.watches).open()
            return await self._read(server, call)
        if request.method == "DELETE" or is_eviction:
            return await (deletes.delete if address.key.name else deletes.delete_all)(server, call)
        return await write(server, call)

    async def _read(self, server: Server, call: Call) -> Reply:
        if call.address.key.name:
            answer = await reads.get(server, call)
        else:
            answer = reply(200, encode(await reads.Selection(server, call).page()))
        if call.address.collection == SECRETS:
            (self.secrets.note if call.address.key.name else self.secrets.note_list)(answer.body)
        return answer

    async def _cluster_of(self, connection: Connection) -> tuple[Overlay, Known]:
        route = _route_of(connection)
        if route not in self._routes:
            self._on_server(connection.config.server)
            probe = await connection.send(Planned("GET", "/livez", repeatable=True, queued=False))
            name = probe.headers.get(CLUSTER_HEADER) or route
            cluster = self._clusters.setdefault(name, (Overlay(connection.config.server), Known()))
            self._routes.setdefault(route, cluster)
        return self._routes[route]

    def _with_planned_kinds(self, connection: Connection, path: str, answer: Reply) -> Reply:
        overlay = self.overlay_at(_route_of(connection))
        if overlay is None or not path.startswith("/apis/"):
            return answer
        if not (planned := planned_resources(overlay, path)):
            return answer
        served = decode(answer.body)["resources"] if answer.status == 200 else []
        return reply(200, encode({"kind": "APIResourceList", "resources": [*served, *planned]}))

    def _note_refusal(self, request: Request, answer: Reply) -> None:
        """The operator's own user may get another answer, so the code's reaction proves nothing."""
        message = message_of(answer.body)
        if answer.status == 403 and (needed := needed_permission(message)):
            if _is_a_sets_search(request):
                return
            if current_actor() is not None:
                self.journal.add("forbidden", needed)
            elif address := Address.of(request.target.partition("?")[0]):
                self.journal.denied[address] = needed
        elif answer.status in (401, 429) or answer.status >= 500:
            self.journal.note_refusal(printable(message))


def _is_a_sets_search(request: Request) -> bool:
    """That tries kinds which the user may not list, and says in the set's record if it matters."""
    is_of_metadata = any("PartialObjectMetadataList" in value for _, value in request.headers)
    return is_of_metadata and f"labelSelector={SET_LABEL}" in unquote(request.target)


def _route_of(connection: Connection) -> Hashable:
    """As `Session.route`."""
    return connection.config.server, connection.config.route
