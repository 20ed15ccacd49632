"""Reads a YAML or JSON file into plain JSON values of bounded size, or says what is wrong."""

import json
import math
from typing import Any

import yaml

from controllerkit.errors import DecodeError

_MAX_DEPTH = 200
_MAX_VALUES = 1_000_000
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} levels deep"

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):  # type: ignore[misc]
    """Keeps keys, dates and a bare `=` as the text that was typed, and refuses repeated keys."""

    def construct_mapping(self, node: yaml.Node, deep: bool = False) -> dict[str, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem="expected a mapping", problem_mark=node.start_mark)
        # Merging rewrites a node, so only its first visit shows the keys as they were typed.
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key is not text", problem_mark=key.start_mark)
            if key.value in seen and key.value != "<<":
                problem = f"the key {key.value!r} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


for _tag in ("timestamp", "value", "merge"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", yaml.SafeLoader.construct_yaml_str)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


def _parse(data: bytes) -> list[Any]:
    try:
        # YAML parsers refuse some JSON: tabs, and escaped surrogate pairs.
        return [json.loads(data, object_pairs_hook=_without_repeats)]
    except (json.JSONDecodeError, UnicodeError):
        pass
    # libyaml builds nodes by recursion in C, where too deep a file would crash the process.
    depth = 0
    for event in yaml.parse(data, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
    return list(yaml.load_all(data, _Loader))


def _check_values(documents: list[Any]) -> None:
    """Aliases can make a short file endless, and tags can make values that JSON lacks."""
    pending = [(each, 0) for each in documents]
    for _ in range(_MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending.extend((child, depth + 1) for child in children)
        elif isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"JSON cannot hold the number {value}")
        elif not isinstance(value, str | int | float | None):
            raise ValueError(f"JSON cannot hold a value of type {type(value).__name__}")
    raise ValueError(f"it holds more than {_MAX_VALUES:,} values")


def _cause(data: bytes, error: yaml.MarkedYAMLError) -> str:
    """Name the slips that the parser's own words hide. No line is quoted: it may hold a secret."""
    if error.problem_mark is not None:
        lines = data.decode(json.detect_encoding(data), errors="replace").split("\n")
        at = error.problem_mark.line
        for number, line in list(enumerate(lines, 1))[max(at - 1, 0) : at + 1]:
            if line.startswith("```"):
                return f"line {number} is a Markdown fence; remove it"
            if line.lstrip(" ").startswith("\t"):
                return f"line {number} is indented with a tab; use spaces"
            if ":\xa0" in line or line.lstrip(" ").startswith("\xa0"):
                return f"line {number} has a no-break space (U+00A0); use a plain space"
    return str(error.problem)


def read_documents(data: bytes, name: str) -> list[Any]:
    """The documents of a file that are not empty. Raises `DecodeError`."""
    try:
        documents = _parse(data)
        _check_values(documents)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DecodeError(f"{name}{line}: not valid YAML: {_cause(data, error)}") from None
    except yaml.reader.ReaderError as error:
        raise DecodeError(
            f"{name}: not UTF-8 or UTF-16 text: {error.reason} at position {error.position}"
        ) from None
    except RecursionError:
        raise DecodeError(f"{name}: {_TOO_DEEP}") from None
    except (ValueError, KeyError) as error:
        raise DecodeError(f"{name}: cannot be read: {error}") from None
    return [each for each in documents if each is not None]
