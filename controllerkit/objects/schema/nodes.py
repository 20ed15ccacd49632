"""The words of a structural schema, and what can be done to one as a tree."""

from collections.abc import Callable, Iterator

from controllerkit._json import Json

PRESERVE = "x-kubernetes-preserve-unknown-fields"
EMBEDDED = "x-kubernetes-embedded-resource"
INT_OR_STRING = "x-kubernetes-int-or-string"
LIST_TYPE = "x-kubernetes-list-type"
MAP_KEYS = "x-kubernetes-list-map-keys"
MAP_TYPE = "x-kubernetes-map-type"
RULES = "x-kubernetes-validations"

# The server's `format: byte` refuses the empty string, which is how `b""` is written.
BYTES_OR_EMPTY = [{"format": "byte"}, {"maxLength": 0}]
# Any value but a string meets this. Below `not` or `anyOf`, a schema may not name a type.
NO_STRING = {"minLength": 1, "maxLength": 0}
DECIMAL = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)"
QUANTITY = f"^{DECIMAL}([KMGTPE]i|[eE][+-]?[0-9]{{1,9}}|[numkMGTPE])?$"
# All that `stored_quantity` reads, within which the user's own pattern for a quantity may choose.
ANY_QUANTITY = f"^{DECIMAL}([KMGTPE]i|[eE]{DECIMAL}|[numkMGTPE])?$"


def children(schema: Json) -> Iterator[tuple[str | None, Json]]:
    """The schemas of a value's parts, each with its property's name if it has one."""
    yield from schema.get("properties", {}).items()
    yield from ((None, schema[key]) for key in ("items", "additionalProperties") if key in schema)


def _rewritten(schema: Json, rewrite: Callable[[Json], Json]) -> Json:
    """A copy in which `rewrite` has had each node, the innermost first."""
    node = dict(schema)
    for key in node.keys() & {"items", "additionalProperties", "not"}:
        node[key] = _rewritten(node[key], rewrite)
    for key in node.keys() & {"allOf", "anyOf", "oneOf"}:
        node[key] = [_rewritten(each, rewrite) for each in node[key]]
    if "properties" in node:
        node["properties"] = {k: _rewritten(v, rewrite) for k, v in node["properties"].items()}
    return rewrite(node)


def without_descriptions(schema: Json) -> Json:
    """A copy that equals that of any schema for the same values."""

    def rewrite(node: Json) -> Json:
        node.pop("description", None)
        return node | {"required": sorted(node["required"])} if "required" in node else node

    return _rewritten(schema, rewrite)


def closed_to_lists(schema: Json) -> Json:
    """The server lets any list pass for a string that has a format, so forbid what is no string."""

    def rewrite(node: Json) -> Json:
        if "format" in node and node.get("type") == "string":
            node["not"] = dict(NO_STRING)
        return node

    return _rewritten(schema, rewrite)


def as_json_schema(schema: Json) -> Json:
    """The same in the dialect of OpenAPI 3.1. Kubernetes speaks that of 3.0."""

    def rewrite(node: Json) -> Json:
        for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if node.pop(flag, None) and bound in node:
                node[flag] = node.pop(bound)
        if node.get(PRESERVE) and node.get("type") == "object":
            node.setdefault("additionalProperties", True)
        return {"anyOf": [node, {"type": "null"}]} if node.pop("nullable", None) else node

    return _rewritten(schema, rewrite)
