"""Respells values that the API server stores but msgspec refuses.

The server checks formats more loosely than their standards do. One such value must not make a
whole list unreadable, so after a failed decode the data is respelt and decoded once more. What no
schema would let through is left as it is, and fails then.
"""

import contextlib
import re
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec.inspect as types

# The server takes any character before the fraction, any two digits in an offset, and ignores
# whatever follows a second "T".
_TIME = re.compile(
    r"(\d{4})-(\d\d)-(\d\d)T(\d\d):(\d\d):(\d\d)(?:[^T\n](\d+))?(?:Z|([+-])(\d\d):(\d\d))(?:T.*)?",
    re.ASCII | re.IGNORECASE | re.DOTALL,
)
_CALENDAR_CYCLE = 400  # After this many years, the leap days repeat.


def stored_time(text: str) -> datetime:
    """Read any `date-time` that the server accepts, or raise `ValueError`.

    A moment outside the years 1 to 9999 becomes the nearest one that Python can hold.
    """
    if (found := _TIME.fullmatch(text)) is None:
        raise ValueError("not a date-time")
    year, month, day, hour, minute, second = map(int, found.groups()[:6])
    fraction, sign, hours, minutes = found.groups("0")[6:]
    offset = timedelta(hours=int(hours), minutes=int(minutes))
    microsecond = int(fraction[:6].ljust(6, "0"))
    local = datetime(year or _CALENDAR_CYCLE, month, day, hour, minute, second, microsecond, UTC)
    if year:
        with contextlib.suppress(OverflowError):
            return local + offset if sign == "-" else local - offset
    return (datetime.max if year > 1 else datetime.min).replace(tzinfo=UTC)


def respelt(value: Any, expected: types.Type) -> Any:
    """Decoded JSON as msgspec reads it for this type. Dicts and lists are changed in place."""
    if isinstance(expected, types.Metadata):
        return respelt(value, expected.type)
    if isinstance(expected, types.UnionType):
        for member in expected.types:
            value = respelt(value, member)
    elif isinstance(expected, types.StructType) and isinstance(value, dict):
        for field in expected.fields:
            if value.get(field.encode_name) is not None:
                value[field.encode_name] = respelt(value[field.encode_name], field.type)
            elif not field.required and not _takes_null(field.type):
                value.pop(field.encode_name, None)  # Go writes an empty list as `null`.
    elif isinstance(expected, types.CollectionType) and isinstance(value, list):
        value[:] = (respelt(item, expected.item_type) for item in value)
    elif isinstance(expected, types.DictType) and isinstance(value, dict):
        for key, item in value.items():
            value[key] = respelt(item, expected.value_type)
    elif isinstance(expected, types.IntType) and isinstance(value, float) and value.is_integer():
        return int(value)
    elif isinstance(value, str):
        return _respelt_text(value, expected)
    return value


def _respelt_text(text: str, expected: types.Type) -> str:
    if isinstance(expected, types.DateTimeType):
        with contextlib.suppress(ValueError):
            return stored_time(text).isoformat()
    elif isinstance(expected, types.DateType) and re.fullmatch(r"0000-\d\d-\d\d", text):
        return "0001-01-01"
    elif isinstance(expected, types.UUIDType):
        return text.replace("-", "")  # The server lets each hyphen be left out.
    elif isinstance(expected, types.BytesType):
        return text.replace("\r", "").replace("\n", "")
    return text


def _takes_null(expected: types.Type) -> bool:
    if isinstance(expected, types.Metadata):
        return _takes_null(expected.type)
    if isinstance(expected, types.UnionType):
        return expected.includes_none
    return isinstance(expected, types.AnyType | types.NoneType)
