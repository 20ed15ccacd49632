"""The one YAML reader: from a file's bytes to a tree of nodes that know their line.

A node keeps a scalar as it was typed; `scalars.py` gives it the value that kubectl would. The
tree is built from the parser's events, so depth and size are checked as it grows, and an alias
costs its expanded size without being expanded. No error quotes the file, which may hold a secret.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from controllerkit._opaque import Opaque
from controllerkit.errors import DecodeError

MAX_DEPTH = 200
TAG = "tag:yaml.org,2002:"

_MAX_ALIASED_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 64
_CORE_TAGS = {"!", *(TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq"))}

# Mistakes that are hard to see in an editor, and for which the parser's message does not help.
_COMMON_MISTAKES = (
    (r" *\t\s*[^#\s]", "is indented with a tab; indent with spaces"),
    (r" *\xa0|[^#\"']*:\xa0", "has a no-break space (U+00A0); retype it as a plain one"),
    (r"```", "is a Markdown fence; remove it"),
)


class YamlError(DecodeError):
    """What is wrong with a file, and where. The caller, who knows the file's name, reports it."""

    def __init__(self, cause: str, line: int, column: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
        self.column = column


class YamlNode(Opaque):
    """A scalar as typed, a sequence as a list, or a mapping as a tuple of keys and values."""

    line: int
    value: "str | list[YamlNode] | tuple[tuple[YamlNode, YamlNode], ...]"
    plain: bool = False
    tag: str | None = None


def too_deep(line: int, limit: int = MAX_DEPTH) -> YamlError:
    return YamlError(f"nested more than {limit} levels deep", line)


def as_text(source: str | bytes) -> str:
    """A file's text, without a byte-order mark."""
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        cause = f"not UTF-8 or UTF-16 text: this line is not valid {error.encoding.upper()}"
    raise YamlError(f"{cause}; save the file as UTF-8", line)


def yaml_nodes(
    text: str, *, max_depth: int = MAX_DEPTH, any_tag: bool = True
) -> Iterator[YamlNode]:
    """Yield each document, reading no further than asked. Raises `YamlError`."""
    composer, first_line = _Composer(max_depth, any_tag), 1
    # Files that were joined keep their byte-order marks, each of which starts a document.
    for part in re.split("(?<=\n)\ufeff", text):
        yield from _parse(part.encode(), first_line, composer)
        first_line += part.count("\n")


def _parse(data: bytes, first_line: int, composer: "_Composer") -> Iterator[YamlNode]:
    import yaml

    try:
        events = yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        yield from composer.documents(events, first_line)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line, column = (mark.line, mark.column + 1) if mark else (0, None)
        # Without libyaml, the problem ends with the text that was found.
        cause = re.sub(r" '[^']{3,}'$", "", error.problem or "it does not parse")
        if error.context and error.context_mark:
            cause += f" ({error.context} from line {error.context_mark.line + first_line})"
        failure = _common_mistake(data, line, first_line)
        raise failure or YamlError(f"not valid YAML: {cause}", line + first_line, column) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + first_line
        raise YamlError(f"not valid YAML: {error.reason}", line) from None


def _common_mistake(data: bytes, failed_at: int, first_line: int) -> YamlError | None:
    """The error for a common mistake on the line where parsing failed, or on the one before."""
    start = max(failed_at - 1, 0)
    for number, line in enumerate(data.splitlines()[start : failed_at + 1], start + first_line):
        for pattern, cause in _COMMON_MISTAKES:
            if re.match(pattern, line.decode()):
                return YamlError(f"not valid YAML: line {number} {cause}", number)
    return None


class _Composer:
    def __init__(self, max_depth: int, any_tag: bool) -> None:
        import yaml

        self._yaml = yaml
        self._events: Iterator[Any] = iter(())
        self._first_line = 1
        self._max_depth = max_depth
        self._any_tag = any_tag
        # Each anchor's node and expanded size. The list is empty until the node has ended.
        self._anchors: dict[str, list[Any]] = {}
        self._size = 0
        self._aliased = 0

    def documents(self, events: Iterator[Any], first_line: int) -> Iterator[YamlNode]:
        self._events, self._first_line = events, first_line
        for event in events:
            if isinstance(event, self._yaml.DocumentStartEvent):
                self._anchors.clear()
                yield self._node(next(self._events), 0)

    def _node(self, event: Any, depth: int) -> YamlNode:
        yaml, line = self._yaml, event.start_mark.line + self._first_line
        if type(event) is yaml.AliasEvent:
            return self._alias(event, line)
        if event.tag is not None and not self._any_tag and event.tag not in _CORE_TAGS:
            raise YamlError('this tag is not supported; quote a value that starts with "!"', line)
        if depth > self._max_depth:
            raise too_deep(line, self._max_depth)
        start = self._size
        self._size += 1
        if event.anchor:
            anchor = self._anchors[event.anchor] = []
        if type(event) is yaml.ScalarEvent:
            self._size += len(event.value) // _CHARACTERS_PER_VALUE
            node = YamlNode(line, event.value, not event.style, event.tag)
        else:
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            if type(event) is yaml.SequenceStartEvent:
                node = YamlNode(line, children)
            else:
                node = YamlNode(line, tuple(zip(children[::2], children[1::2], strict=True)))
        if event.anchor:
            anchor += node, self._size - start
        return node

    def _alias(self, event: Any, line: int) -> YamlNode:
        if not (anchor := self._anchors.get(event.anchor)):
            cause = "found undefined alias: it names no anchor that ends above"
            raise YamlError(cause, line, event.start_mark.column + 1)
        node, size = anchor
        self._size += size
        self._aliased += size
        if self._aliased > _MAX_ALIASED_VALUES:
            cause = f"the file expands to over {_MAX_ALIASED_VALUES:,} values through its aliases"
            raise YamlError(cause, line)
        return YamlNode(line, node.value, node.plain, node.tag)
