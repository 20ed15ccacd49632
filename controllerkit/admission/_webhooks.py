"""The HTTPS server for hooks. What is not a review for one of them gets a 4xx."""

import asyncio
import functools
import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from pathlib import Path
from typing import Any, Literal, Self

from aiohttp import web

from controllerkit._log import log
from controllerkit._tasks import finish
from controllerkit._web_server import HttpServer
from controllerkit.admission._certificate_files import Certificate
from controllerkit.admission._configurations import Resolved, webhook
from controllerkit.admission._converter import Converter
from controllerkit.admission._endpoints import Endpoint, Endpoints
from controllerkit.admission._hooks import Mutator, Validator, check_name
from controllerkit.errors import ConfigError, DecodeError
from controllerkit.manager import InstalledNames, WebhookServer
from controllerkit.objects import Kind, ListOptions, Resource, crd, crd_name

# A review holds two objects of up to 1.5 MiB, and the server spells each "<" in six bytes.
MAX_BODY = 20 * 2**20


class Webhooks(WebhookServer):
    """Serves hooks and converters while it is entered. In a Manager it runs on every replica.

    `cert_dir` holds `tls.crt` and `tls.key`, which may be replaced at any time. With
    `certificates="self"` it makes and renews its own instead, and keeps the `caBundle`s of the
    generated manifests current; that needs a Manager and the `certificates` extra.

    It listens on every interface unless `host` names one. With `port=0`, `.port` is the chosen port
    once entered. Leaving lets running hooks finish, each within its own timeout.

    While the two files are missing or do not match, the previous pair stays in use, with a warning.
    No hook is called for a request that is not a v1 review for it (400), has an unknown path or
    method (404, 405), does not arrive within the hook's timeout (408), is over 20 MiB (413), or is
    not JSON (415).
    """

    needs_lease = False

    def __init__(
        self,
        *hooks: Validator | Mutator | Converter,
        port: int = 9443,
        cert_dir: str | os.PathLike[str] = "/var/run/controllerkit/tls",
        host: str | None = None,
        name: str = "webhooks",
        certificates: Literal["files", "self"] = "files",
    ) -> None:
        if not hooks or not all(isinstance(x, Validator | Mutator | Converter) for x in hooks):
            raise TypeError("Webhooks takes one or more Validators, Mutators and Converters")
        self.hooks = [hook for hook in hooks if not isinstance(hook, Converter)]
        paths = [hook.path for hook in self.hooks]
        for path in paths:
            if paths.count(path) > 1:
                raise ValueError(f"two hooks would answer at {path}; give one of them a name=")
        if not isinstance(port, int) or not 0 <= port <= 65535:
            raise ValueError(f"port must be a number from 0 to 65535, not {port!r}")
        if certificates not in ("files", "self"):
            raise ValueError(f'certificates must be "files" or "self", not {certificates!r}')
        self.name = name
        self.port = port
        self.cert_dir = Path(cert_dir)
        self.host = host
        self._paths = Endpoints(self.hooks, [each for each in hooks if isinstance(each, Converter)])
        self.certificates = certificates
        self._entered: AsyncExitStack | None = None
        super().__init__(self._paths)

    @property
    def certificates(self) -> Literal["files", "self"]:
        """Where the certificate comes from."""
        return "self" if self._paths.self_signed else "files"

    @certificates.setter
    def certificates(self, source: Literal["files", "self"]) -> None:
        self._paths.self_signed = source == "self"

    @property
    def serving(self) -> bool:
        """Whether it is entered, and so answers requests."""
        return self._entered is not None

    @property
    def versions(self) -> list[list[type[Resource]]]:
        """The classes of each converted kind, with its hub first."""
        return [list(classes) for classes in self._paths.versions]

    def definitions(self, client_config: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The CRD of each converted kind, which calls the `url` or `service` of `client_config`."""
        return [crd(*classes, conversion=client_config) for classes in self.versions]

    def configurations(
        self,
        name: str,
        client_config: Mapping[str, Any],
        *,
        resolve: Callable[[Kind], Resolved],
        namespaces: Iterable[str] | ListOptions | None = None,
    ) -> list[dict[str, Any]]:
        """The Mutating- and ValidatingWebhookConfiguration, both called `name`, for these hooks.

        Each hook's path is appended to the `url` or `service` of `client_config`. `resolve(kind)`
        gives a kind's `gvk`, `plural` and `namespaced`. `namespaces`, a list or a selector as for a
        manager, confines the hooks on namespaced kinds.
        """
        check_name(name, "a webhook configuration's name", 80)
        if not isinstance(namespaces, ListOptions | None):
            namespaces = [namespaces] if isinstance(namespaces, str) else list(namespaces)
            if not namespaces:
                raise ValueError("namespaces is empty; pass None for all of them")
        return [
            {
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": f"{prefix}WebhookConfiguration",
                "metadata": {"name": name},
                "webhooks": [
                    webhook(hook, resolve(hook.kind), name, client_config, namespaces)
                    for hook in hooks
                ],
            }
            for prefix, sort in (("Mutating", Mutator), ("Validating", Validator))
            if (hooks := [hook for hook in self.hooks if isinstance(hook, sort)])
        ]

    async def __aenter__(self) -> Self:
        if self._entered is not None:
            raise RuntimeError(f"{self.name} is already serving")
        app = web.Application(client_max_size=MAX_BODY)
        endpoints = self._paths.open()
        for endpoint, traffic in endpoints:
            handle = functools.partial(_handle, endpoint)
            app.router.add_post(endpoint.path, functools.partial(traffic.measure, handle))
        server = HttpServer(
            app,
            "webhooks",
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=max(endpoint.timeout for endpoint, _ in endpoints),
        )
        stack = self._entered = AsyncExitStack()
        try:
            certificate = Certificate(await stack.enter_async_context(self._certificate_folder()))
            _, self.port = await server.open(self.host, self.port, certificate.context)
        except BaseException:
            self._entered = None
            await finish(stack.aclose())
            raise
        stack.push_async_callback(server.close)
        return self

    async def __aexit__(self, *_: object) -> None:
        stack, self._entered = self._entered, None
        if stack is not None:
            await finish(stack.aclose())
        self._paths.manager = self._paths.client = None

    def _certificate_folder(self) -> AbstractAsyncContextManager[Path]:
        if self.certificates == "files":
            return nullcontext(self.cert_dir)
        manager, client = self._paths.manager, self._paths.client
        if manager is None or client is None or self not in manager.runnables:
            raise ConfigError(
                'certificates="self" needs the Webhooks to be given to a Manager(...)'
            )
        if importlib.util.find_spec("cryptography") is None:
            raise ConfigError(
                'certificates="self" needs cryptography; depend on "controllerkit[certificates]"'
            )
        from controllerkit.admission.certificates._keeper import Keeper

        own = InstalledNames.of_this_process(manager.name, client.namespace)
        trusting = self._paths.trusting(own.configuration(self, manager.runnables))
        return Keeper(client, own, trusting, [*map(crd_name, manager.crds or ())]).running()


async def _handle(hook: Endpoint, request: web.Request) -> web.Response:
    if request.content_type != "application/json":
        return web.Response(status=415, text="the body must be application/json")
    if (request.content_length or 0) > MAX_BODY:
        return web.Response(status=413, text=f"the body is over {MAX_BODY} bytes")
    deadline = asyncio.get_running_loop().time() + hook.timeout
    try:
        async with asyncio.timeout_at(deadline):
            question: Any = hook.parse(await request.read())
    except TimeoutError:
        return web.Response(status=408, text="the body did not arrive in time")
    except (DecodeError, web.RequestPayloadError) as error:
        return web.Response(status=400, text=str(error)[:500])
    try:
        async with asyncio.timeout_at(deadline):
            body = await hook.answer(question)
    except TimeoutError:
        # Not a denial: as with any call that fails, the hook's failure policy decides.
        log.warning("webhook timed out", path=hook.path, uid=question.uid, timeout=hook.timeout)
        return web.Response(status=504, text=f"the hook took more than {hook.timeout} s")
    return web.Response(body=body, content_type="application/json")
