"""Lets a local API server call webhooks in this process: a certificate, and registration by URL."""

import asyncio
import base64
import json
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from controllerkit._json import Json
from controllerkit._tasks import deadline, finish
from controllerkit.admission import Webhooks
from controllerkit.client import Client
from controllerkit.errors import ApiError, ConfigError, WaitTimeout
from controllerkit.manager import CustomKinds, Manager, scope_of
from controllerkit.objects import ListOptions, crd, kind_of
from controllerkit.testing._assets import require_extra
from controllerkit.testing._install import install

_CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"
_HOST = "127.0.0.1"
_PROBE = "controllerkit.dev/webhook-probe"
_TIMEOUT_SECONDS = 60


@asynccontextmanager
async def register_webhooks(
    client: Client,
    target: Manager | Webhooks,
    *,
    name: str = "local",
    namespaces: Iterable[str] | ListOptions | None = None,
    exempt: str | None = None,
) -> AsyncIterator[None]:
    """Make a local API server call a manager's webhooks, for the length of the block.

    Enter this before the manager, with an administrator's client. Each `Webhooks` gets a
    certificate and a free port on loopback, the CRD of each converted kind is installed with all
    its versions, and the admission hooks are in force when the block starts. They are registered
    as `name`, for `namespaces`: by default the manager's. Leaving removes them; the CRDs stay.
    They do not judge the requests of the user `exempt`.

    If the manager has `crds`, a converted kind that is not among them keeps its installed CRD, of
    which only the conversion webhook is set.
    """
    if not isinstance(target, Manager | Webhooks):
        raise TypeError(f"expected a Manager or Webhooks, not {type(target).__name__}")
    if urlsplit(client.server).hostname not in (_HOST, "localhost", "::1"):
        raise ConfigError(f"{client.server} is not on this machine, so it cannot call {_HOST}")
    if isinstance(target, Manager):
        servers = [each for each in target.runnables if isinstance(each, Webhooks)]
        namespaces = scope_of(target) if namespaces is None else namespaces
    else:
        servers = [target]
    if any(server.serving for server in servers):
        raise RuntimeError("the webhooks are serving already; enter register_webhooks first")
    if not isinstance(namespaces, str | ListOptions | None):
        namespaces = list(namespaces)
    stack = AsyncExitStack()
    try:
        for number, server in enumerate(servers, 1):
            address = _give_address(stack, server)
            await _install_converted(client, target, server, address)
            kinds = {hook.kind: await client.resolve(hook.kind) for hook in server.hooks}
            for configuration in server.configurations(
                name if number == 1 else f"{name}-{number}",
                address,
                resolve=kinds.__getitem__,
                namespaces=namespaces,
            ):
                for hook in configuration["webhooks"] if exempt else ():
                    rule = f"request.userInfo.username != {json.dumps(exempt)}"
                    conditions = hook.get("matchConditions", ())
                    hook["matchConditions"] = [*conditions, {"name": "exempt", "expression": rule}]
                await _register(stack, client, configuration)
        yield
    finally:
        await finish(stack.aclose())


async def _install_converted(
    client: Client, target: Manager | Webhooks, server: Webhooks, address: Json
) -> None:
    """Install the CRDs of the converted kinds. One that is not ours only gets our address."""
    ours: dict[str, list[Any]] | None = None
    if isinstance(target, Manager) and target.crds is not None:
        kinds = CustomKinds(target.runnables)
        ours = kinds.versions(kinds.with_other_versions(target.crds))
    for definition in server.definitions(address):
        name = definition["metadata"]["name"]
        if ours is None or name in ours:
            await install(client, crd(*ours[name], conversion=address) if ours else definition)
        elif await client.get(_CRD, name) is None:
            raise ConfigError(
                f"{name} is converted but not installed; add its class to the manager's crds=, "
                "or install its CRD first"
            )
        else:
            conversion = definition["spec"]["conversion"]
            change = {"op": "add", "path": "/spec/conversion", "value": conversion}
            await client.patch(_CRD, name, [change], "json")


def _give_address(stack: AsyncExitStack, server: Webhooks) -> Json:
    """Move the server to loopback until the stack ends, and return its client configuration."""
    require_extra("cryptography")
    from controllerkit.testing._users import Credentials

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="controllerkit-tls-")))
    credentials = Credentials(folder)
    for file in ("tls.crt", "tls.key"):  # The one file has both the certificate and its key.
        (folder / file).symlink_to(credentials.serving_file)
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    settings = {"host": _HOST, "port": port, "cert_dir": folder, "certificates": "files"}
    for attribute, value in settings.items():
        stack.callback(setattr, server, attribute, getattr(server, attribute))
        setattr(server, attribute, value)
    authority = base64.b64encode(credentials.ca_file.read_bytes()).decode()
    return {"url": f"https://{_HOST}:{port}", "caBundle": authority}


async def _register(stack: AsyncExitStack, client: Client, configuration: Json) -> None:
    """Apply a webhook configuration, and wait until the API server enforces it.

    Nothing reports when it does, so the configuration gets one more hook, which matches only our
    probe. Its condition cannot be evaluated, so the server refuses the probe without any call.
    """
    token = secrets.token_hex(8)
    rule = {"apiGroups": ["node.k8s.io"], "apiVersions": ["v1"], "resources": ["runtimeclasses"]}
    probe = {
        "name": f"probe-{token}.controllerkit.dev",
        "admissionReviewVersions": ["v1"],
        "clientConfig": configuration["webhooks"][0]["clientConfig"],
        "sideEffects": "None",
        "rules": [rule | {"operations": ["CREATE"]}],
        "objectSelector": {"matchLabels": {_PROBE: token}},
        "matchConditions": [{"name": "probe", "expression": f"object.probe{token} == 0"}],
    }
    configuration["webhooks"].insert(0, probe)
    stored = await client.apply(configuration, force=True)
    stack.push_async_callback(_unregister, client, stored, token)
    await _until_probe(client, token, refused=True)


async def _unregister(client: Client, stored: Json, token: str) -> None:
    kind, name = kind_of(stored), stored["metadata"]["name"]
    now = await client.get(kind, name)
    # A successor that took the name has replaced our hooks with its own.
    if now is not None and any(token in each["name"] for each in now.get("webhooks", ())):
        await client.delete(kind, name, uid=now["metadata"]["uid"])
        await _until_probe(client, token, refused=False)


async def _until_probe(client: Client, token: str, *, refused: bool) -> None:
    metadata = {"name": f"probe-{token}", "labels": {_PROBE: token}}
    # The hooks are not served yet, so the probe is of a kind that they are unlikely to judge.
    probe = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata}
    overdue = WaitTimeout("the API server did not notice a webhook configuration")
    async with deadline(_TIMEOUT_SECONDS, lambda: overdue):
        while True:
            try:
                await client.create(probe | {"handler": "probe"}, dry_run=True)
                answer = ""
            except ApiError as error:
                answer = str(error)
            if (f"object.probe{token}" in answer) == refused:
                return
            await asyncio.sleep(0.01)
