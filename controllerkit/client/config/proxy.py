"""Chooses a proxy by kubectl's rules, which differ from urllib's and aiohttp's."""

import ipaddress
from collections.abc import Mapping

from yarl import URL

from controllerkit.errors import ConfigError


def choose_proxy(server: URL, proxy_url: str, environ: Mapping[str, str]) -> URL | None:
    """Return `proxy_url` if set, else what the environment says for this server."""
    if proxy_url:
        return _parse(proxy_url, "proxy-url")
    name = f"{server.scheme.upper()}_PROXY"
    text = environ.get(name) or environ.get(name.lower())
    if not text or _is_exempt(server, environ.get("NO_PROXY") or environ.get("no_proxy") or ""):
        return None
    return _parse(text if "://" in text else f"http://{text}", name)


def _parse(text: str, setting: str) -> URL:
    try:
        url = URL(text.strip())
        if url.scheme in ("http", "https", "socks5", "socks5h") and url.host:
            return url
    except ValueError:
        pass
    # The text is not quoted, because it may hold a password.
    raise ConfigError(f"{setting} must be an http://, https:// or socks5:// URL")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_exempt(server: URL, no_proxy: str) -> bool:
    host = server.raw_host or ""
    address = _address(host)
    if host == "localhost" or (address and address.is_loopback):
        return True
    for entry in (entry.strip().lower() for entry in no_proxy.split(",")):
        if entry == "*":
            return True
        if "/" in entry:
            try:
                if address and address in ipaddress.ip_network(entry, strict=False):
                    return True
            except ValueError:
                pass
            continue
        name, colon, port = entry.rpartition(":")
        if not colon or _address(entry):
            name, port = entry, ""
        if not name or (port and port != str(server.port)):
            continue
        if address:
            if address == _address(name.strip("[]")):
                return True
        elif name.startswith((".", "*.")):
            if host.endswith(name.removeprefix("*")):
                return True
        elif host == name or host.endswith(f".{name}"):
            return True
    return False
