"""Sees each request of the operator's clients, and breaks the one that a trial names."""

import asyncio
from contextlib import suppress
from typing import Any, Literal, NamedTuple, cast

import msgspec

from controllerkit._signal import Signal
from controllerkit.client import ApiResource, RawClient, Write
from controllerkit.client.http import Reply, Request, Stream
from controllerkit.controller import current_run
from controllerkit.errors import KindNotServed, Unreachable
from controllerkit.testing._check.places import place_of_caller
from controllerkit.testing._check.workloads import Workloads
from controllerkit.testing._check.world import Ref, World
from controllerkit.testing._requests import WRITES, parse_request
from controllerkit.testing._requests import Request as Asked

Break = Literal["crash", "unsent", "lost"]


class Written(NamedTuple):
    """One write of the operator's, such as `apply Secret demo`, and the user's line."""

    what: str
    place: str


class _Lagging:
    """The body of a watch, which gives nothing while its kind is held back."""

    def __init__(self, stream: Stream, flowing: asyncio.Event) -> None:
        self._stream, self._flowing = stream, flowing

    async def read(self) -> bytes:
        chunk = await self._stream.read()
        await self._flowing.wait()
        return chunk

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Tap:
    """`writes` are those of the present step. `planned` says which of them to break, and how."""

    def __init__(self, world: World, workloads: Workloads) -> None:
        # Sessions of the check's own clients, and of the webhooks', which outlive a crash.
        self.ours: set[object] = set()
        self.spared: set[object] = set()
        self.writes: list[Written] = []
        self.planned: tuple[Break, int] | None = None
        self.is_dead = False
        self.lagging: ApiResource | None = None
        # Requests that have begun and ended. A run with neither waits for something else.
        self.begun = self.ended = 0
        # Limits on patience go by this clock, which only `pause` moves.
        self.waited = 0.0
        # The line that last wrote each object or subresource, and the fields left to other writers.
        self.places: dict[tuple[Ref, str], str] = {}
        self.initial: dict[Ref, set[tuple[str, ...]]] = {}
        # The group, the plural and the namespace of each list that a run has asked the server for.
        self.listed: set[tuple[str, str, str]] = set()
        self._world, self._workloads = world, workloads
        self._loop = asyncio.get_running_loop()
        self._buried = asyncio.Event()
        self._flowing: dict[tuple[str, str], asyncio.Event] = {}
        self._versions: set[str] = set()

    def revive(self) -> None:
        self.is_dead, self._buried = False, asyncio.Event()

    def bury(self) -> None:
        """Fail the requests of an operator that is being stopped, which have hung since it died."""
        self.is_dead = True
        self._buried.set()

    async def pause(self, seconds: float, until: Signal | None = None) -> None:
        """Give the operator time. What a busy machine or a slow server takes hardly counts."""
        ended = self.ended
        if not await (until or Signal()).next(seconds):
            is_the_servers = self.begun > self.ended == ended
            self.waited += seconds / 10 if is_the_servers else seconds

    def hold_back(self, resource: ApiResource) -> None:
        self.lagging = resource
        self._flow_of(resource.gvk.group, resource.plural).clear()

    def end_lag(self) -> None:
        self.lagging = None
        for flowing in self._flowing.values():
            flowing.set()

    async def __call__(self, raw: RawClient, request: Request, write: Write | None) -> Reply:
        if raw.session in self.ours:
            return await raw.transmit(request)
        if asyncio.get_running_loop() is not self._loop:
            self._world.has_unseen_writers = True
            return await raw.transmit(request)
        asked = parse_request(request.method, request.target)
        is_spared = raw.session in self.spared
        if self.is_dead and not is_spared and asked.resource != "events":
            await self._hang()
        self._note_read(asked)
        self.begun += 1
        resource = None
        try:
            if (resource := await self._written_by(asked, write)) and not is_spared:
                return await self._write(raw, request, write, asked, resource)
            reply = await raw.transmit(request)
        finally:
            self.ended += 1
            if resource is not None:
                self._world.touch(resource)
        if asked.verb == "watch" and reply.status < 300 and not (is_spared or request.bridged):
            flowing = self._flow_of(asked.group, asked.resource)
            reply.stream = cast(Stream, _Lagging(reply.stream, flowing))
        return reply

    def _note_read(self, asked: Asked) -> None:
        if asked.resource == "pods":
            self._workloads.with_pods = True
        is_by_name = "metadata.name=" in asked.query.get("fieldSelector", "")
        if asked.verb == "list" and current_run.get() and not is_by_name:
            self.listed.add((asked.group, asked.resource, asked.namespace))

    async def _written_by(self, asked: Asked, write: Write | None) -> ApiResource | None:
        """The kind whose objects the request may change. The world follows it from now on."""
        if asked.verb not in WRITES or not asked.resource or "dryRun" in asked.query:
            return None
        with suppress(KindNotServed):
            name = f"{asked.resource}.{asked.group}".rstrip(".")
            resource = write.resource if write else await self._world.client.resolve(name)
            if await self._world.follow(resource):
                return resource
        return None

    async def _write(
        self, raw: RawClient, request: Request, write: Write | None, asked: Asked, to: ApiResource
    ) -> Reply:
        place, part, verb = place_of_caller(), asked.subresource, (write or asked).verb
        ref = Ref(to.gvk.group, to.gvk.kind, asked.namespace, asked.name)
        if write is not None:
            ref = ref._replace(name=write.key.name)
            fields = {tuple(s for s in path if isinstance(s, str)) for path in write.initial}
            self.initial.setdefault(ref, set()).update(fields)
        what = f"{verb} {f'{part} of ' if part else ''}{ref}"
        if self.planned == ("unsent", len(self.writes) + 1):
            self.writes.append(Written(what, place))
            await self._die()
        reply = await raw.transmit(request)
        if reply.status >= 300 or request.bridged:
            return reply
        metadata = msgspec.json.decode(reply.body).get("metadata") or {}
        ref = ref._replace(name=metadata.get("name", ref.name))
        if verb != "delete" and "deletionTimestamp" not in metadata and self._is_old(ref, metadata):
            return reply
        if place:
            prefix = metadata.get("generateName")
            self.places[ref._replace(name=f"{prefix}*") if prefix else ref, part] = place
        self.writes.append(Written(what, place))
        if self.planned == ("crash", len(self.writes)):
            await self._die()
        if self.planned == ("lost", len(self.writes)):
            self.planned = None
            if not (request.repeatable and request.retry):
                raise Unreachable("the reply was lost; the write may or may not have happened")
            return await raw.transmit(request)  # As the client does by itself.
        return reply

    def _is_old(self, ref: Ref, metadata: dict[str, Any]) -> bool:
        """Whether the write has changed nothing, so that breaking it would show nothing."""
        if (version := metadata.get("resourceVersion")) is None:
            return False
        known = self._world.objects.get(ref, {}).get("metadata", {}).get("resourceVersion")
        is_old = version == known or version in self._versions
        self._versions.add(version)
        return is_old

    async def _die(self) -> None:
        self.planned, self.is_dead = None, True
        await self._hang()

    async def _hang(self) -> None:
        await self._buried.wait()
        raise Unreachable("the operator was stopped")

    def _flow_of(self, group: str, plural: str) -> asyncio.Event:
        if (group, plural) not in self._flowing:
            self._flowing[group, plural] = asyncio.Event()
            self._flowing[group, plural].set()
        return self._flowing[group, plural]
