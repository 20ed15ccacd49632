"""A proxy in front of a control plane, which records requests and breaks them on demand."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, Unpack

from controllerkit._tasks import Supervisor, finish
from controllerkit.client import Client
from controllerkit.manager import Manager
from controllerkit.objects import Kind
from controllerkit.testing._control_plane import ControlPlane
from controllerkit.testing._faults import (
    REACH_OPEN_WATCHES,
    Action,
    Fault,
    Rule,
    canned_reply,
    status_object,
)
from controllerkit.testing._grants import client_for
from controllerkit.testing._processes import Port
from controllerkit.testing._proxy_connection import ClientConnection
from controllerkit.testing._relay import ProxyState, Relay
from controllerkit.testing._requests import REVIEW_GROUPS, WRITES, Match, Request, matcher

_WATCH = ("watch",)


class FaultProxy:
    """Stands between clients and a running `ControlPlane`, inside an `async with` block.

    Its clients are the administrator or `user`, and default to `namespace`. `requests` lists what
    they sent, oldest first, and may be cleared. It speaks HTTP/2 and HTTP/1.1, or with
    `http2=False` only the latter. In HTTP/2, a fault cuts or silences only its request's stream,
    and a connection answers no ping while all of its requests are silent.

    A fault is in force from the call that makes it until its `with` block ends, or for `times`
    requests. It applies to the requests that match all of `verb`, `group`, `resource`,
    `subresource`, `namespace`, `name` and `where(request)`. Each but `where` takes a value of
    `Request`, or a list of them. Of two faults that would clash, the older wins. `answer`,
    `lose_reply`, `delay_requests` and `delay_replies` do not affect watches that are already open.
    """

    def __init__(
        self,
        control_plane: ControlPlane,
        *,
        user: str | None = None,
        namespace: str | None = None,
        http2: bool = True,
    ) -> None:
        if not isinstance(control_plane, ControlPlane):
            raise TypeError(f"FaultProxy takes a ControlPlane, not {type(control_plane).__name__}")
        self.requests: list[Request] = []
        self._plane, self._user, self._namespace = control_plane, user, namespace
        self._protocols = ["h2", "http/1.1"] if http2 else ["http/1.1"]
        self._logs = [self.requests]
        self._failures: list[BaseException] = []
        self._entered: ProxyState | None = None
        self._listener: socket.socket | None = None

    async def __aenter__(self) -> Self:
        if self._entered is not None:
            raise RuntimeError("this FaultProxy is already running")
        servers = self._plane._servers
        self._loop = asyncio.get_running_loop()
        tls = servers.credentials.server_tls()
        tls.set_alpn_protocols(self._protocols)
        self._port = Port()
        self._entered = ProxyState(
            servers.port,
            tls,
            cache(servers.credentials.client_tls),
            self._record,
            Supervisor(lambda _, error: self._failures.append(error)),
        )
        try:
            self._kubeconfig = self.kubeconfig_for(self._user)
            self._listen()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        state, self._entered = self._state, None
        self._stop_listening()
        self._port.close()
        await finish(state.tasks.close())
        # A `where` that raises would otherwise look like one more cut connection.
        if failures := self._failures:
            self._failures = []
            raise failures[0]

    @property
    def server(self) -> str:
        """The proxy's URL."""
        self._require_running()
        return f"https://127.0.0.1:{self._port.number}"

    @property
    def kubeconfig(self) -> Path:
        """A kubeconfig that leads through the proxy."""
        self._require_running()
        return self._kubeconfig

    def kubeconfig_for(
        self, user: str | None = None, *, groups: Sequence[str] = (), namespace: str | None = None
    ) -> Path:
        """As `ControlPlane.kubeconfig_for`, but through the proxy."""
        credentials = self._plane._servers.credentials
        return credentials.kubeconfig(self.server, user, groups, namespace or self._namespace)

    def client(
        self, *, user: str | None = None, namespace: str | None = None, **options: Any
    ) -> Client:
        """A client, not yet entered, that goes through the proxy. `options` go to `Client`."""
        user = self._user if user is None else user
        return Client(self.kubeconfig_for(user, namespace=namespace), **options)

    def client_for(
        self,
        manager: Manager,
        *,
        namespace: str | None = None,
        kinds: Iterable[Kind] = (),
        **options: Any,
    ) -> contextlib.AbstractAsyncContextManager[Client]:
        """As `ControlPlane.client_for`, but through the proxy."""
        connect = partial(self.client, **options)
        return client_for(self._plane.client, manager, namespace or self._namespace, kinds, connect)

    def sent(self, **match: Unpack[Match]) -> list[Request]:
        """The recorded requests that match."""
        return list(filter(matcher(match), self.requests))

    def open_watches(self, **match: Unpack[Match]) -> list[Request]:
        """The matching watches that the server has accepted and that are still open."""
        requests = (relay.request for relay in self._relays())
        return [r for r in filter(matcher(match, _WATCH), requests) if r.status == 200]

    @contextlib.contextmanager
    def no_writes(self, **match: Unpack[Match]) -> Iterator[None]:
        """Raise `AssertionError` if a matching write, even a refused one, is sent in the block.

        A dry run counts as a write. A review of permissions does not.
        """
        __tracebackhide__ = True
        self._require_running()
        matches = matcher(match, WRITES)
        log: list[Request] = []
        self._logs.append(log)
        try:
            yield
        finally:
            self._logs = [other for other in self._logs if other is not log]
        sent = (r for r in log if matches(r) and r.group not in REVIEW_GROUPS)
        if writes := [f"\n  {request.verb} {request.path}" for request in sent]:
            raise AssertionError(
                f"expected no writes, but saw {len(writes)}:{''.join(writes[:20])}"
            )

    def answer(
        self,
        status: int,
        body: str | bytes | Mapping[str, Any] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        times: int | None = None,
        **match: Unpack[Match],
    ) -> Fault:
        """Answer in the server's place: with text, with JSON, or by default with a `Status`."""
        head, payload = canned_reply(status, body, headers or {})
        return self._add(Rule(Action.ANSWER, matcher(match), times, head=head, payload=payload))

    def lose_reply(self, *, times: int | None = None, **match: Unpack[Match]) -> Fault:
        """Let the server act, then cut the connection. Without `verb`, this meets only writes."""
        matches = matcher(match) if "verb" in match else matcher(match, WRITES)
        return self._add(Rule(Action.LOSE_REPLY, matches, times))

    def go_silent(self, *, times: int | None = None, **match: Unpack[Match]) -> Fault:
        """Pass nothing on, yet keep the connection open. Open watches fall silent too.

        A connection that has fallen silent stays so, also after the fault.
        """
        return self._add(Rule(Action.SILENCE, matcher(match), times))

    def cut_replies(
        self, after_bytes: int = 0, *, times: int | None = None, **match: Unpack[Match]
    ) -> Fault:
        """Cut the connection after so many bytes of the body; of an open watch, so many more."""
        if not isinstance(after_bytes, int):
            raise TypeError(f"after_bytes must be a whole number, not {after_bytes!r}")
        return self._add(Rule(Action.CUT, matcher(match), times, after_bytes))

    def cut_connections(self, **match: Unpack[Match]) -> int:
        """Cut, once and now, every connection or else the matching requests. Say how many."""
        matches = matcher(match)
        chosen: Sequence[Relay | ClientConnection]
        if match:
            chosen = [relay for relay in self._relays() if matches(relay.request)]
        else:
            chosen = [key for key in self._state.tasks if isinstance(key, ClientConnection)]
        for each in chosen:
            each.cut()
        return len(chosen)

    def refuse_connections(self) -> Fault:
        """Be a server that is down: cut every connection, and refuse new ones."""
        self.cut_connections()
        self._stop_listening()
        return self._add(Rule(Action.REFUSE, matcher({})))

    def delay_requests(
        self, seconds: float, *, times: int | None = None, **match: Unpack[Match]
    ) -> Fault:
        """Hold requests on their way in. A write arrives even if its client has given up."""
        return self._add(Rule(Action.DELAY_REQUEST, matcher(match), times, seconds))

    def delay_replies(
        self, seconds: float, *, times: int | None = None, **match: Unpack[Match]
    ) -> Fault:
        """Let the server act at once, and hold its replies."""
        return self._add(Rule(Action.DELAY_REPLY, matcher(match), times, seconds))

    def delay_events(
        self, seconds: float, *, times: int | None = None, **match: Unpack[Match]
    ) -> Fault:
        """Make events lag, in order. `math.inf` holds them to the fault's end.

        `times` and `hits` count events other than bookmarks.
        """
        return self._add(Rule(Action.DELAY_EVENT, matcher(match, _WATCH), times, seconds))

    def drop_events(self, *, times: int | None = None, **match: Unpack[Match]) -> Fault:
        """Lose events and bookmarks, while their watches stay open. Counts as `delay_events`."""
        return self._add(Rule(Action.DROP_EVENT, matcher(match, _WATCH), times))

    def end_watches(self, *, times: int | None = None, **match: Unpack[Match]) -> Fault:
        """End watches cleanly: open ones now, and new ones as soon as they open."""
        return self._add(Rule(Action.END_WATCH, matcher(match, _WATCH), times))

    def fail_watches(
        self,
        status: int = 410,
        message: str | None = None,
        *,
        times: int | None = None,
        **match: Unpack[Match],
    ) -> Fault:
        """As `end_watches`, after an `ERROR` event. 410 tells a client to list again."""
        event = json.dumps({"type": "ERROR", "object": status_object(status, message)}) + "\n"
        matches = matcher(match, _WATCH)
        return self._add(Rule(Action.END_WATCH, matches, times, payload=event.encode()))

    @property
    def _state(self) -> ProxyState:
        return self._require_running()

    def _require_running(self) -> ProxyState:
        if self._entered is None:
            raise RuntimeError("this FaultProxy is not running; enter it with `async with` first")
        return self._entered

    def _relays(self) -> list[Relay]:
        return self._state.relays()

    def _record(self, request: Request) -> None:
        for log in self._logs:
            log.append(request)

    def _add(self, rule: Rule) -> Fault:
        self._state.rules.append(rule)
        if rule.action in REACH_OPEN_WATCHES:
            for relay in self._relays():
                request = relay.request
                if request.verb == "watch" and not relay.ending and rule.applies(request):
                    relay.end_with(rule)
        return Fault(rule, self._remove)

    def _remove(self, rule: Rule) -> None:
        if self._entered is None or rule not in (rules := self._entered.rules):
            return
        rules.remove(rule)
        for relay in self._relays():
            relay.wake.notify()
        if self._listener is None and not any(other.action is Action.REFUSE for other in rules):
            self._listen()

    def _listen(self) -> None:
        # asyncio turns Nagle's algorithm off only for a socket that names its protocol.
        listener = self._listener = socket.socket(proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", self._port.number))
        listener.listen(1024)
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept, listener)

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            ClientConnection(self._state, listener.accept()[0])
