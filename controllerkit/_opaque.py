"""The base of internal structs that may hold credentials or a Secret's data."""

from typing import Any

import msgspec


class Opaque(msgspec.Struct):
    """Shows no field, not even to a log formatter that prints local variables with rich."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __rich_repr__(self) -> list[Any]:
        return []
