"""Respells values that the API server stores but msgspec refuses.

The server checks formats more loosely than their standards do. One such value must not make a
whole list unreadable, so after a failed decode the data is respelt and decoded once more. What no
schema would let through is left as it is, and fails then.
"""

import contextlib
import math
import re
import uuid
from datetime import UTC, date, datetime, timedelta
from typing import Any

from controllerkit.objects.model.shape import (
    Shape,
    is_number,
    layout_of,
    narrowed,
    parts_of,
    shape_of,
    tag_of,
)

# The server takes any character before the fraction, any two digits in an offset, and ignores
# whatever follows a second "T".
_TIME = re.compile(
    r"(\d{4})-(\d\d)-(\d\d)T(\d\d):(\d\d):(\d\d)(?:[^T\n](\d+))?(?:Z|([+-])(\d\d):(\d\d))(?:T.*)?",
    re.ASCII | re.IGNORECASE | re.DOTALL,
)
_SLACK = 2e-9  # The server takes a number this near to a whole one for an integer.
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


def respelt(value: Any, shape: Shape) -> Any:
    """Decoded JSON as its class reads it. Dicts and lists are changed in place."""
    if shape.form == "union" and isinstance(value, dict) and (tag := tag_of(shape)) in value:
        value[tag] = respelt(value[tag], shape_of(int))
    shape = narrowed(shape, value)
    for key, part in parts_of(value, shape):
        if value[key] is not None:
            value[key] = respelt(value[key], part)
        elif part.nullable:
            continue
        elif shape.form != "object":
            value[key] = _nil(part)
        elif not layout_of(shape.type).members[key].required:
            del value[key]  # Go writes an empty list as `null`.
    if shape.form != "leaf":
        return value
    if isinstance(value, float) and is_number(shape) and shape.type is not float:
        return round(value) if math.isclose(value, round(value), rel_tol=_SLACK) else value
    return _respelt_text(value, shape) if isinstance(value, str) else value


def _nil(shape: Shape) -> Any:
    """What Go means by a null in a list or a map, where it writes one for a nil slice or map."""
    return "" if shape.type is bytes else {"list": [], "map": {}}.get(shape.form)


def _respelt_text(text: str, shape: Shape) -> str:
    if shape.type is datetime:
        with contextlib.suppress(ValueError):
            return stored_time(text).isoformat()
    elif shape.type is date and re.fullmatch(r"0000-\d\d-\d\d", text):
        return "0001-01-01"
    elif shape.type is uuid.UUID:
        return text.replace("-", "")  # The server lets each hyphen be left out.
    elif shape.type is bytes and not shape.in_pydantic:
        return text.replace("\r", "").replace("\n", "")
    return text
