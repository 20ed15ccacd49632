"""Regular expressions between Python and RE2, which is the server's dialect."""

import functools
import re
import warnings

_CLASS = r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]"
_ESCAPE = r"\\[pPx]\{[^}]*\}|\\u[0-9a-fA-F]{4}|\\[0-7]{2,3}|\\."
_GROUP = r"\(\?P?<\w+>|\(\?[imsU-]*[:)]"
_REPEAT = r"(?:[*+?]|\{\d+(?:,\d*)?\})\??"
_TOKEN = re.compile(
    rf"\\Q.*?(?:\\E|\Z)|{_ESCAPE}|{_CLASS}|{_GROUP}|\(\?<?.?|{_REPEAT}|\{{,\d+\}}|.", re.DOTALL
)
_MOST_REPEATS = 1000
# What Python's \d, \s and \w match. RE2's match only ASCII.
_UNICODE = {"d": r"\p{Nd}", "s": r"\s\v\x1c-\x1f\x85\p{Z}", "w": r"\p{L}\p{N}_"}
_IN_ASCII = {"L": "a-zA-Z", "Lu": "A-Z", "Ll": "a-z", "N": "0-9", "Nd": "0-9", "Z": " "}


def flaw(pattern: str) -> str | None:
    """Why RE2 would refuse a pattern."""
    depth, can_repeat = 0, False
    for token in _TOKEN.findall(pattern):
        repeats = re.fullmatch(_REPEAT, token)
        if repeats and not can_repeat:
            return f"{token} has nothing to repeat"
        if repeats and any(int(each) > _MOST_REPEATS for each in re.findall(r"\d+", token)):
            return f"{token} repeats more than {_MOST_REPEATS} times"
        if token.startswith("(?") and not re.fullmatch(_GROUP, token):
            return f"it has no {token}...)"
        if token in ("[", "\\"):
            return f"its {token} is not closed"
        allowed = "0aftnrvxpPdDsSwW" + ("" if token[0] == "[" else "bBAzQ")
        for escape in () if token.startswith("\\Q") else re.findall(_ESCAPE, token, re.DOTALL):
            is_octal = escape[1:].isdigit() and len(escape) > 2
            if (escape[1].isalnum() or not escape.isascii()) and not (
                escape[1] in allowed or is_octal
            ):
                return f"it has no {escape}"
        opens = token[0] == "(" and token[-1] != ")"
        if (depth := depth + opens - (token == ")")) < 0:
            break
        can_repeat = not (repeats or opens or token == "|")
    return "its parentheses do not match" if depth else None


def from_python(pattern: str) -> str:
    """A pattern for RE2 that lets through nothing that Python's would refuse."""

    def escape(text: str, *, negated_class: bool) -> str:
        if text.startswith("\\u"):
            return f"\\x{{{text[2:]}}}"
        return _UNICODE.get(text[1:], text) if negated_class else text

    def translated(token: str) -> str:
        if token in (r"\D", r"\S", r"\W"):
            return f"[^{_UNICODE[token[1].lower()]}]"
        if token.startswith("{,"):
            return "{0" + token[1:]
        negated = token.startswith("[^")
        token = re.sub(_ESCAPE, lambda found: escape(found[0], negated_class=negated), token)
        return r"\z" if token == r"\Z" else token

    return "".join(map(translated, _TOKEN.findall(pattern)))


def may_match(pattern: str, text: str) -> bool:
    """False only if the server is sure to find no match."""
    compiled = _for_python(pattern)
    if compiled is None or not (text.isascii() or not re.search(r"\\p|\(\?\w*i", pattern)):
        return True
    return compiled.search(text) is not None


@functools.lru_cache(maxsize=256)
def _for_python(pattern: str) -> re.Pattern[str] | None:
    if re.search(r"\[:\^?\w+:\]|\(\?\w*m|\{,", pattern):
        return None  # Python would compile these, and mean something else.

    def translated(token: str) -> str:
        if token in ("$", r"\z"):
            return r"\Z"
        form = "{}" if token[0] == "[" else "[{}]"
        for name, characters in _IN_ASCII.items():
            token = token.replace(f"\\p{{{name}}}", form.format(characters))
        return token

    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile("".join(map(translated, _TOKEN.findall(pattern))), re.ASCII)
    except re.error:
        return None
