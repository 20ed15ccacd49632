"""Keeps one server's certificate, and the `caBundle`s by which the API server trusts it.

The replicas share only their authorities, in a Secret. Each signs a certificate for itself, so they
need no leader and never wait for each other.
"""

import asyncio
import base64
import tempfile
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from controllerkit._backoff import Backoff
from controllerkit._json import Json
from controllerkit._log import log
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.admission.certificates import _authority
from controllerkit.admission.certificates._authority import Authority
from controllerkit.client import Client
from controllerkit.errors import ConfigError, Conflict, Error
from controllerkit.manager import InstalledNames
from controllerkit.objects import GVK, Key, ListOptions
from controllerkit.watch import Informer

_SECRET = GVK("", "v1", "Secret")
_FIELD = "authorities.pem"
_RETRIES = Backoff(0.5, 60, jitter=0.2)


class Keeper:
    """`trusting` are the webhook configurations and CRDs that call this server.

    `defined` names the CRDs among them that are the operator's own.
    """

    def __init__(
        self,
        client: Client,
        names: InstalledNames,
        trusting: Collection[tuple[GVK, str]],
        defined: Collection[str],
    ) -> None:
        self._client = client
        self._names = names
        self._secret = Key(names.namespace, names.authority)
        self._trusting = trusting
        self._defined = defined
        self._changed = asyncio.Event()
        self._issued: object = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Path]:
        """Give a folder whose `tls.crt` and `tls.key` are trusted, and stay so within the block."""
        watched = [(_SECRET, self._secret), *((k, Key("", name)) for k, name in self._trusting)]
        tasks: Supervisor[str] = Supervisor()
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="webhooks-")))
            for kind, key in watched:
                informer = Informer(self._client, kind, ListOptions.single(key), metadata_only=True)
                await stack.enter_async_context(informer)
                informer.subscribe(lambda _: self._changed.set())
            await self._refresh(folder)
            stack.push_async_callback(tasks.close)
            tasks.spawn("certificates", self._keep(folder))
            yield folder

    async def _keep(self, folder: Path) -> None:
        failures = 0
        while True:
            pause = _RETRIES.delay(failures) if failures else _authority.seconds_between_checks()
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._changed.wait()
            try:
                await self._refresh(folder)
            except (Error, OSError) as error:
                log.warning("cannot keep the webhook certificate current", error=describe(error))
                failures += 1
            else:
                failures = 0

    async def _refresh(self, folder: Path) -> None:
        while True:
            self._changed.clear()
            with suppress(Conflict):  # Another replica did the same step first.
                return await self._refresh_once(folder)

    async def _refresh_once(self, folder: Path) -> None:
        # These are read before the Secret, and patched only if unchanged since. So no replica
        # overwrites a bundle with one from an older Secret.
        stored = [(kind, await self._client.get(kind, name)) for kind, name in self._trusting]
        authorities = await self._authorities()
        bundle = base64.b64encode(_authority.bundle(authorities)).decode()
        own = self._names
        hosts = {own.host(own.webhooks), own.host(own.conversion)}
        for kind, obj in stored:
            if obj is None:
                continue  # It may be applied after the Deployment.
            changes = []
            for path, address in self._addresses(obj):
                if "url" in address:
                    hosts.add(urlsplit(address["url"]).hostname or "")
                if address.get("caBundle") != bundle:
                    changes.append({"op": "add", "path": f"{path}/caBundle", "value": bundle})
            if changes:
                await self._patch(kind, obj, changes)
        signer = _authority.signer(authorities)
        if self._issued != (wanted := (signer.certificate, hosts)):
            # No handshake comes between the two writes, since the server runs on this loop.
            for name, text in zip(("tls.crt", "tls.key"), signer.issue(sorted(hosts)), strict=True):
                (folder / name).write_bytes(text)
            self._issued = wanted

    async def _authorities(self) -> list[Authority]:
        if (secret := await self._client.get(_SECRET, self._secret)) is None:
            raise ConfigError(
                f'certificates="self" needs the Secret {self._secret}, which may be empty; '
                "apply what `controllerkit manifests` prints"
            )
        data = secret.get("data") or {}
        authorities = _authority.renewed(_authority.decode(base64.b64decode(data.get(_FIELD, ""))))
        if (text := base64.b64encode(_authority.encode(authorities)).decode()) != data.get(_FIELD):
            change = {"op": "add", "path": "/data", "value": data | {_FIELD: text}}
            await self._patch(_SECRET, secret, [change])
        return authorities

    def _addresses(self, obj: Json) -> Iterator[tuple[str, Json]]:
        """The object's `clientConfig`s that lead to this server, with their JSON pointers."""
        for index, hook in enumerate(obj.get("webhooks") or ()):
            yield f"/webhooks/{index}/clientConfig", hook["clientConfig"]
        if hook := obj.get("spec", {}).get("conversion", {}).get("webhook"):
            # Another installation, or another project, may be the one that converts this kind.
            own, service = self._names, hook["clientConfig"].get("service")
            if (
                (service["namespace"], service["name"]) == (own.namespace, own.conversion)
                if service
                else obj["metadata"]["name"] in self._defined
            ):
                yield "/spec/conversion/webhook/clientConfig", hook["clientConfig"]

    async def _patch(self, kind: GVK, obj: Json, changes: list[Json]) -> None:
        version = obj["metadata"]["resourceVersion"]
        guard = {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
        await self._client.patch(kind, Key.of(obj), [guard, *changes], "json")
