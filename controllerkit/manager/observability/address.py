"""The address of a manager's HTTP server."""

import ipaddress
import re
from typing import NamedTuple

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([-A-Za-z0-9_.]*)):([0-9]{1,5})")


class Address(NamedTuple):
    """An empty `host` means every interface."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(text: str) -> Address:
    found = _ADDRESS.fullmatch(text) if isinstance(text, str) else None
    if found is None or int(found[3]) > 65535:
        raise ValueError(
            f'an HTTP address is like ":8080", "127.0.0.1:8080" or "[::1]:8080", got {text!r}'
        )
    return Address(found[1] or found[2], int(found[3]))
