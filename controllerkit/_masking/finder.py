"""Finds known values in text, also where the text has escaped or encoded them.

The text is decoded, rather than the values encoded. Escapes nest, as when Go's `%q` ends up in JSON
and that in a `repr`, so the spellings of a value are too many to list.
"""

import binascii
import re
from collections.abc import Callable, Iterator

HIDDEN = "(hidden)"
# Shorter values, such as "true" and "5432", would blot out ordinary words and numbers.
SHORTEST = 6

_NESTING = 4
# With more values than give this many traces, looking for those first saves nothing.
_MOST_TRACES = 128
_NEEDS_DECODING = re.compile(rb"[\\%\n]")
_LONGEST_SPELT = 4096
_Span = tuple[int, int]

_BACKSLASHED = re.compile(
    rb"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    rb"|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}"
    rb"|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[abfnrtv\\'\"/])"
)
_CONTROLS = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))
_PERCENTED = re.compile(rb"%[0-9a-fA-F]{2}")
# Both alphabets, on one line or wrapped as PEM and MIME do it.
_BASE64 = re.compile(rb"(?:[\w+/-]{60,}+\r?\n)++[\w+/-]*+={0,2}|[\w+/-]{8,}+={0,2}")
# A value may be a whole file or a URL, from which code cuts out the credential.
_IN_URL = re.compile(rb"://[^\s:/@]*+:([^\s/]{1,512})@")
_ASSIGNED = re.compile(
    rb"(?:pass(?:word|wd|phrase)?|pwd|secret|token|key|auth|credentials?)(?:[_-]?data)?"
    rb"""["']?[ \t]*+[:=][ \t]*+(?:"((?:[^"\\\n]|\\.)*+)"|'([^'\n]*+)'|([^\s,;&{\[]++))""",
    re.IGNORECASE,
)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_OFFSETS = [
    (bytes(shift), slice((shift * 4 + 2) // 3, (shift + SHORTEST) * 4 // 3)) for shift in range(3)
]
_ONE_WORD = re.compile(rb"[\w+/.-]*+={0,2}")


class Finder:
    """A set of values, indexed by their first bytes."""

    def __init__(self) -> None:
        self._by_start: dict[bytes, set[bytes]] = {}
        self._traces: set[bytes] = set()

    def add(self, value: bytes) -> None:
        for form in _forms(value):
            if len(form) >= SHORTEST:
                self._by_start.setdefault(start := form[:SHORTEST], set()).add(form)
                if len(self._traces) < _MOST_TRACES:
                    self._traces.update(_traces_of(start))

    def hide(self, data: bytes) -> bytes:
        """Replace each value. Values that overlap become one mark. Without any, return `data`."""
        if len(self._traces) < _MOST_TRACES and not _NEEDS_DECODING.search(data):
            text = data.translate(_STANDARD_ALPHABET)
            if not any(map(text.__contains__, self._traces)):
                return data
        parts, done = [], 0
        for start, end in sorted(self._spans(data, _NESTING)) if self._by_start else ():
            if start >= done:
                parts += [data[done:start], HIDDEN.encode()]
            done = max(done, end)
        return b"".join([*parts, data[done:]]) if parts else data

    def _spans(self, data: bytes, depth: int) -> Iterator[_Span]:
        yield from self._plain(data)
        # One search of all the words rules out nearly every text.
        if any(self._plain(_from_base64(*set(_BASE64.findall(data))))):
            for word in _BASE64.finditer(data):
                if any(self._plain(_from_base64(word[0]))):
                    yield word.span()
        for escape, decode in _ESCAPES if depth else ():
            decoded, count = escape.subn(decode, data)
            if count and (spans := list(self._spans(decoded, depth - 1))):
                origins = _origins(data, escape, decode)
                yield from ((origins[start], origins[end]) for start, end in spans)

    def _plain(self, data: bytes) -> Iterator[_Span]:
        index = self._by_start
        few = len(index) < 200
        for start in index if few else {data[at : at + SHORTEST] for at in range(len(data))}:
            if start in index and start in data:
                for form in index[start]:
                    at = data.find(form)
                    while at >= 0:
                        yield at, at + len(form)
                        at = data.find(form, at + len(form))


def _traces_of(start: bytes) -> list[bytes]:
    """Text without escapes or line breaks has one of these if it has a value with this start.

    They are the start itself, and the digits that it alone decides at each offset in base64.
    """
    in_base64 = [binascii.b2a_base64(before + start)[digits] for before, digits in _OFFSETS]
    return [start.translate(_STANDARD_ALPHABET), *in_base64]


def _forms(value: bytes) -> set[bytes]:
    """The value, its lines and credentials, and the spellings that decoding does not undo."""
    if _ONE_WORD.fullmatch(value):
        return {value}
    forms = {value, value.strip(), *(line.strip() for line in value.splitlines())}
    forms.update(_credentials_in(value))
    if not value.isascii():
        # `\xe9` is a byte to Go and to `bytes`, but a character to `ascii` and to `repr` of text.
        for text in [form.decode(errors="replace") for form in forms if len(form) < _LONGEST_SPELT]:
            if text.count("\ufffd") > len(text) // 4:
                continue  # Binary data, which nobody prints as text.
            forms.add(text.encode())
            forms.add(b"".join(_as_byte(c) for c in text))
            forms.add(b"".join(c.encode() if c.isprintable() else _as_byte(c) for c in text))
    in_query = {form.replace(b" ", b"+") for form in forms}
    in_shell = {form.replace(b"'", b"'\"'\"'") for form in forms}
    return forms | in_query | in_shell


def _credentials_in(value: bytes) -> Iterator[bytes]:
    """The password of each URL, and what JSON, YAML or `name=value` gives a name like `token`."""
    for password in _IN_URL.findall(value):
        yield from (password, _PERCENTED.sub(_unpercent, password))
    for quoted, *others in _ASSIGNED.findall(value):
        yield from (quoted, _BACKSLASHED.sub(_unbackslash, quoted), *others)


def _as_byte(character: str) -> bytes:
    return character.encode("latin-1" if character <= "\xff" else "utf-8")


def _from_base64(*words: bytes) -> bytes:
    """Decode the words from each of the four places at which a group may start."""
    decoded = []
    for word in words:
        digits = word.translate(_STANDARD_ALPHABET, b"\r\n=")
        for part in (digits[skip:] for skip in range(4)):
            decoded.append(binascii.a2b_base64(part + b"A" * (-len(part) % 4)))
    return b"\0".join(decoded)


def _unbackslash(found: re.Match[bytes]) -> bytes:
    letter, digits = found[0][1], found[0][2:].decode()
    if not digits:
        return bytes([_CONTROLS.get(letter, letter)])
    if letter == ord("x"):
        return bytes.fromhex(digits)
    if "\\u" in digits:
        return bytes.fromhex(digits.replace("\\u", "")).decode("utf-16-be").encode()
    return chr(int(digits, 16)).encode(errors="surrogatepass")


def _unpercent(found: re.Match[bytes]) -> bytes:
    return bytes([int(found[0][1:], 16)])


_ESCAPES = ((_BACKSLASHED, _unbackslash), (_PERCENTED, _unpercent))


def _origins(
    data: bytes, escape: re.Pattern[bytes], decode: Callable[[re.Match[bytes]], bytes]
) -> list[int]:
    """For each byte of the decoded text, and for its end, the place in `data` that it came from."""
    origins: list[int] = []
    done = 0
    for found in escape.finditer(data):
        origins += range(done, found.start())
        origins += [found.start()] * len(decode(found))
        done = found.end()
    return [*origins, *range(done, len(data) + 1)]
