"""Helpers for messages that people read."""

import re
from collections.abc import Iterable, Sequence

from controllerkit._masking import text_of

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape every character that could steer a terminal, line breaks included."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return `; did you mean "x"?` for the nearest known word, or nothing."""
    import difflib

    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f'; did you mean "{by_lower[nearest[0]]}"?' if nearest else ""


def abridged(items: Sequence[str], most: int) -> list[str]:
    """The first items of a list for a message, and then how many more there are."""
    hidden = len(items) - most
    return [*items[:most], f"and {hidden:,} more"] if hidden > 0 else list(items)


def describe(error: BaseException) -> str:
    """Name an error in one line, with Secrets masked."""
    text = text_of(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
