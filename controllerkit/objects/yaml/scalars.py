"""The JSON values that kubectl makes of a YAML or JSON file.

kubectl reads YAML with Go's parser and turns it into JSON, and that differs from PyYAML: `1e-05` is
a number, `12:30` and dates are text, `y` is true, the key `on` is "true", and of a repeated key the
last one counts.
"""

import base64
import json
import math
import re
import struct
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from controllerkit.objects.yaml.yaml_nodes import (
    MAX_DEPTH,
    TAG,
    YamlError,
    YamlNode,
    too_deep,
    yaml_nodes,
)


def _spellings(value: Any, *words: str) -> dict[str, Any]:
    return {each: value for word in words for each in (word, word.title(), word.upper())}


_WORDS = {
    **_spellings(True, "y", "yes", "true", "on"),
    **_spellings(False, "n", "no", "false", "off"),
    **_spellings(None, "", "~", "null"),
    **_spellings(math.inf, ".inf", "+.inf"),
    **_spellings(-math.inf, "-.inf"),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
}
_INTEGER = re.compile(
    r"[-+]?(?:0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|(?P<octal>0[0-7]*)|[1-9][0-9]{0,19})"
)
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_FRACTION = re.compile(r"\.[0-9](?:_?[0-9])*(?:[eE][-+]?[0-9](?:_?[0-9])*)?")
_TYPES_OF_TAGS = {
    TAG + "int": (int,),
    TAG + "float": (int, float),
    TAG + "bool": (bool,),
    TAG + "null": (type(None),),
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_BETWEEN_JSON = re.compile("[ \t\r\n\ufeff]*")


def json_documents(text: str) -> Iterator[tuple[int, Any]]:
    """Yield the line and value of each of a row of JSON documents. Raises `YamlError`."""
    decoder = json.JSONDecoder(parse_int=_json_number, parse_float=_json_number)
    line, start, end = 1, 0, 0
    while (at := _BETWEEN_JSON.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise YamlError(f"not valid JSON: {error.msg}", error.lineno, error.colno) from None
        yield line, _checked(value, line, 0)


def first_document(text: str) -> Any:
    """The value of a file's first document, or `None`. Raises `YamlError`."""
    try:
        # YAML parsers refuse some JSON, such as escaped surrogate pairs.
        [(_, value)] = json_documents(text)
    except (YamlError, ValueError):
        value = next(map(value_of, yaml_nodes(text, any_tag=False)), None)
    return value


def value_of(node: YamlNode, depth: int = 0) -> Any:
    """A node's value. Each alias gives a copy of its own."""
    content = node.value
    if isinstance(content, str):
        value = _scalar(node, content)
        return value if type(value) is str else _in_json(value, node.line)
    if depth > MAX_DEPTH:
        raise too_deep(node.line)
    if isinstance(content, list):
        return [value_of(item, depth + 1) for item in content]
    result = {}
    for key, member in content:
        if key.value == "<<" and (key.tag in ("!", TAG + "merge") or (key.plain and not key.tag)):
            # Unlike in the YAML specification, a merge replaces the keys above it.
            for other in reversed(member.value) if isinstance(member.value, list) else [member]:
                if not isinstance(other.value, tuple):
                    raise YamlError("<< merges a mapping, or a list of mappings", key.line)
                result.update(value_of(other, depth + 1))
        else:
            result[_key(key)] = value_of(member, depth + 1)
    return result


def _scalar(node: YamlNode, text: str) -> Any:
    if node.tag is None:
        return _resolve(text) if node.plain else text
    try:
        if node.tag == TAG + "binary":
            data = base64.b64decode(re.sub("[\r\n]", "", text), validate=True)
            return _SURROGATE.sub("\ufffd", data.decode(errors="surrogateescape"))
    except ValueError:
        raise YamlError("a value with the YAML tag !!binary is not base64", node.line) from None
    if (types := _TYPES_OF_TAGS.get(node.tag)) is None:
        return text
    if type(value := _resolve(text)) not in types:
        raise YamlError("a value does not fit its YAML tag", node.line)
    return float(value) if float in types else value


def _resolve(text: str) -> Any:
    """The value of a scalar that has no quotes."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "0123456789+-." or (text[0] == "." and not _FRACTION.fullmatch(text)):
        return text
    digits = text.replace("_", "")
    if found := _INTEGER.fullmatch(digits):
        number = int(digits, 8 if found["octal"] else 0)
        if -(2**63) <= number < (2**63 if digits[0] == "+" else 2**64):
            return number
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return text


def _in_json(value: Any, line: int) -> Any:
    """A number as Go's JSON round trip leaves it: a whole one that fits 64 bits is an integer."""
    if type(value) is float:
        if not math.isfinite(value):
            raise YamlError(f"JSON cannot hold the number {value}", line)
        if value.is_integer() and abs(value) < 2**63:
            return int(Decimal(repr(value)))
    elif type(value) is int and value >= 2**63:
        return float(value)
    return value


def _json_number(text: str) -> int | float:
    exact = len(text) <= 20 and text.lstrip("-").isdigit() and int(text) >= -(2**63)
    return int(text) if exact else float(text)


def _checked(value: Any, line: int, depth: int) -> Any:
    """A value from Python's JSON parser, as Go's would have it."""
    if depth > MAX_DEPTH:
        raise too_deep(line)
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [_checked(item, line, depth + 1) for item in value]
    if isinstance(value, dict):
        return {_checked(k, line, 0): _checked(v, line, depth + 1) for k, v in value.items()}
    return _in_json(value, line)


def _key(node: YamlNode) -> str:
    key = _scalar(node, node.value) if isinstance(node.value, str) else None
    if isinstance(key, str):
        return key
    if key is None:
        raise YamlError("a key must be text, not null, a list or a mapping", node.line)
    return _float_key(key) if isinstance(key, float) else str(key).lower()


def _float_key(number: float) -> str:
    """A float as Go writes a key: with the fewest digits that identify it as a float32."""

    def single(value: float) -> float:
        try:
            return float(struct.unpack("<f", struct.pack("<f", value))[0])
        except OverflowError:
            return math.copysign(math.inf, value)

    if not math.isfinite(number := single(number)):
        return str(number).replace("inf", ".inf").replace("nan", ".nan")
    spellings = (f"{number:.{places}e}" for places in range(9))
    shortest = next(each for each in spellings if single(float(each)) == number)
    return f"{Decimal(shortest):f}" if -4 <= int(shortest.partition("e")[2]) < 6 else shortest
