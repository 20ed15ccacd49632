"""Puts a difference into words, without the values of Secrets."""

from collections.abc import Mapping
from typing import Any

from controllerkit._masking import HIDDEN, mask
from controllerkit.testing._check.differences import Difference
from controllerkit.testing._check.fields import path_text, value_text
from controllerkit.testing._check.report import Detail
from controllerkit.testing._check.world import Ref

_LONGEST_VALUE, _LONGEST_TEXT = 100, 600


def detail_of(difference: Difference, places: Mapping[tuple[Ref, str], str]) -> Detail:
    """`places` has the lines of `Tap.places`. Call this where `mask` knows the Secrets."""
    how, ref, path, expected, actual = difference
    place = places.get((ref, "status" if path[:1] == ("status",) else ""), "") if ref else ""
    name, field = ref and mask(str(ref)), mask(path_text(path))
    if how == "said":
        text, field, actual = _cut(mask(actual), _LONGEST_TEXT), "", None
    elif how == "count":
        text = f"{name} exists {actual} times, not {expected}"
        if 0 in (expected, actual):
            text = f"{name} is missing" if expected else f"{name} should not exist"
    elif how == "replaced":
        text = f"{name} was deleted and made again"
    elif how == "regenerated":
        text = f"{name}: {field} got a new value"
    elif how == "apart":
        text, expected = f"{name}: {field} no longer agrees with {mask(expected)}", None
    else:
        is_secret = ref is not None and ref.kind == "Secret" and path[0] == "data"
        expected, actual = (_shown(each, is_secret) for each in (expected, actual))
        text = f"{name}: {field} is {_quoted(actual)}, not {_quoted(expected)}"
        if expected is None:
            text = f"{name}: {field} is {_quoted(actual)}, and should not be there"
        elif actual is None:
            text = f"{name}: {field} is missing, and should be {_quoted(expected)}"
        elif expected == actual:
            text = f"{name}: {field} differs"
    return Detail(
        f"{text} ({place})" if place else text, name, field or None, expected, actual, place
    )


def _shown(value: Any, is_secret: bool) -> Any:
    if value is None or is_secret:
        return None if value is None else HIDDEN
    if isinstance(value, tuple):
        return [_shown(each, is_secret) for each in value]
    return value if mask(text := value_text(value)) is text else mask(text)


def _quoted(value: Any) -> str:
    return value if value == HIDDEN else _cut(value_text([value])[1:-1], _LONGEST_VALUE)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
