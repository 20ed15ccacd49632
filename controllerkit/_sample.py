"""A small object that a CRD's schema accepts: its required fields, with plain values."""

import math
import re
from typing import Any

from controllerkit._json import Json

_FORMATS = {
    "byte": "c2FtcGxl",
    "cidr": "192.0.2.0/24",
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
    "duration": "1m",
    "email": "sample@example.com",
    "hostname": "example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uri": "https://example.com",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
# Tried in turn against a pattern.
_TEXTS = ("sample", "Sample", "1", "1Gi", "1.0.0", "v1.0.0", "example.com/sample", "/sample")


class Sample:
    """`value` is the object's content. `doubts` are the paths that the server may still refuse."""

    def __init__(self, root: Json) -> None:
        self.doubts: list[str] = []
        fields = root.get("properties") or {}
        wanted = dict.fromkeys([*(root.get("required") or ()), "spec"])
        self.value = {
            name: self._value(fields[name], name)
            for name in wanted
            if name in fields and name not in ("apiVersion", "kind", "metadata")
        }

    def _value(self, schema: Json, path: str) -> Any:
        if schema.get("default") not in (None, {}):
            return schema["default"]
        if schema.get("enum"):
            return schema["enum"][0]
        if schema.keys() & {"x-kubernetes-validations", "oneOf", "allOf", "not"}:
            self.doubts.append(path)
        kind = schema.get("type")
        if schema.get("x-kubernetes-int-or-string") or kind in ("integer", "number"):
            return _number(schema)
        if kind == "boolean":
            return False
        if kind == "string":
            return self._text(schema, path)
        if kind == "array":
            if (count := schema.get("minItems") or 1) > 1:
                self.doubts.append(path)  # Its items may have to differ.
            item = self._value(schema.get("items") or {}, f"{path}[]")
            return [item] * min(count, schema.get("maxItems", 100), 100)
        return self._object(schema, path)

    def _object(self, schema: Json, path: str) -> Json:
        fields, others = schema.get("properties") or {}, schema.get("additionalProperties")
        others = others if isinstance(others, dict) else {}
        choice = (schema.get("oneOf") or schema.get("anyOf") or [{}])[0]
        names = dict.fromkeys([*(schema.get("required") or ()), *(choice.get("required") or ())])
        for name in [*fields, "sample"]:
            if len(names) < schema.get("minProperties", 0):
                names[name] = None
        value = {name: self._value(fields.get(name, others), f"{path}.{name}") for name in names}
        if schema.get("x-kubernetes-embedded-resource"):
            value |= {"apiVersion": "v1", "kind": "ConfigMap"}
        return value

    def _text(self, schema: Json, path: str) -> str:
        known = _FORMATS.get(schema.get("format", ""))
        least, most = min(schema.get("minLength", 0), 1000), schema.get("maxLength")
        for text in [known] if known else [*_TEXTS, *_FORMATS.values()]:
            try:
                if re.search(schema.get("pattern", ""), fitted := text.ljust(least, "a")[:most]):
                    return fitted
            except re.error:
                break  # Go's patterns are not all Python's.
        self.doubts.append(path)
        return known or _TEXTS[0]


def _number(schema: Json) -> int | float:
    low, high = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
    if schema.get("type") != "number":
        low += bool(schema.get("exclusiveMinimum"))
        high -= bool(schema.get("exclusiveMaximum"))
    elif not low < 1 < high:
        middle: float = (max(low, min(high, 1) - 1) + min(high, max(low, 1) + 1)) / 2
        return middle
    step = schema.get("multipleOf") or 1
    steps = math.ceil(max(low, 1) / step)
    number: int | float = step * (steps if steps * step <= high else math.floor(high / step))
    return number
