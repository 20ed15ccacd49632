"""JSON as plain dicts and lists."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

Json = dict[str, Any]

# Equal values give equal bytes, whatever the order of their keys. Stored digests rest on this.
canonical = msgspec.json.Encoder(order="sorted").encode


def timestamp(moment: datetime | None = None, *, micro: bool = False) -> str:
    """A moment in UTC, or the present one, as Kubernetes writes a `Time` or a `MicroTime`."""
    form = "%Y-%m-%dT%H:%M:%S.%fZ" if micro else "%Y-%m-%dT%H:%M:%SZ"
    return (moment or datetime.now(UTC)).strftime(form)


def field_at(value: Any, path: Iterable[str], default: Any = None) -> Any:
    """The value at a path of field names, or `default` if the path leads nowhere."""
    for name in path:
        if not isinstance(value, dict) or name not in value:
            return default
        value = value[name]
    return value
