"""Takes the server and credentials from a kubernetes_asyncio client that is already configured."""

import os
from collections.abc import Callable
from typing import Any

from controllerkit.client.config.credentials import (
    Credentials,
    FileCredentials,
    Identity,
    header_text,
)
from controllerkit.client.config.loader import Config, server_url
from controllerkit.client.config.proxy import choose_proxy
from controllerkit.client.config.tls import Trust


class _AdoptedCredentials(FileCredentials):
    """Asks the configuration for its token each time, which runs its refresh hook."""

    def __init__(self, configuration: Any, authorization: str) -> None:
        path, verify = configuration.ssl_ca_cert, configuration.verify_ssl
        certificate = os.fspath(configuration.cert_file or "")
        super().__init__(
            Trust.from_file(os.fspath(path), "ssl_ca_cert", verify)
            if path
            else Trust(None, verify),
            authorization=authorization,
            certificate=certificate,
            key=os.fspath(configuration.key_file or certificate),
        )
        self._configuration = configuration
        self._token = ""

    async def current(self) -> Identity:
        if self._configuration.refresh_api_key_hook is None:
            await self._ask()
        else:
            await self._flights.join("token", self._ask)
        identity = await super().current()
        return Identity(self._token or identity.authorization, identity.tls)

    async def renew(self, refused: Identity) -> bool:
        return await self.current() != refused

    async def _ask(self) -> None:
        token = await self._configuration.get_api_key_with_prefix("BearerToken", "authorization")
        self._token = header_text(token or "", "the ApiClient's token")


def config_loader(api_client: Any) -> Callable[[], Config]:
    """Return a function that reads the client's settings as they are then."""
    if not (hasattr(api_client, "configuration") and hasattr(api_client, "default_headers")):
        raise TypeError(f"expected a kubernetes_asyncio ApiClient, not {type(api_client).__name__}")

    def load() -> Config:
        configuration = api_client.configuration
        url = server_url(configuration.host)
        secure = url.scheme == "https"
        headers = {name.title(): value for name, value in api_client.default_headers.items()}
        headers.pop("User-Agent", None)
        credentials = _AdoptedCredentials(configuration, headers.pop("Authorization", ""))
        environ = os.environ if getattr(configuration, "trust_env", True) else {}
        return Config(
            server=str(url.with_user(None)).rstrip("/"),
            credentials=credentials if secure else Credentials(),
            tls_server_name=configuration.tls_server_name if secure else None,
            headers=tuple((name, header_text(value, name)) for name, value in headers.items()),
            proxy=choose_proxy(url, configuration.proxy or "", environ),
            proxy_headers=tuple((configuration.proxy_headers or {}).items()),
        )

    return load
