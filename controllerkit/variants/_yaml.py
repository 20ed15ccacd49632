"""YAML as a tree of nodes that know their line and keep each scalar as it was typed.

The tree is built from the parser's events, so size and depth are checked as it grows, and an alias
costs its expanded size without being expanded.
"""

import codecs
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from controllerkit._text import printable, suggestion
from controllerkit.variants._errors import VariantError

MAX_BYTES = 2**20
_MAX_DEPTH = 32
_TAG = "tag:yaml.org,2002:"
_CORE_TAGS = ("str", "int", "float", "bool", "null", "map", "seq")
_KNOWN_TAGS = {None, "!", *(_TAG + name for name in _CORE_TAGS)}
# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)

# Mistakes that are hard to see, and that the parser describes in its own terms only.
_SLIPS = (
    (r" *\t\s*[^#\s]", "indent with spaces, not tabs"),
    (r" *\xa0|[^#\"']*:\xa0", "this line has a no-break space; retype it as a plain one"),
    (r"```", "remove the Markdown fence around the file"),
)


@dataclass(frozen=True, slots=True)
class Node:
    """A value in a file. One reached through `fields` has the line of its key, and a path."""

    file: str
    line: int
    value: "str | list[Node] | dict[str, Node]" = field(repr=False)
    plain: bool = False
    size: int = 1
    path: str = ""

    def error(self, cause: str) -> VariantError:
        """An error that names the file, the line, the field and the cause."""
        return _error(self.file, self.line, f"{self.path}: {cause}" if self.path else cause)

    @property
    def is_blank(self) -> bool:
        """Whether nothing at all was written."""
        return self.plain and self.value == ""

    @property
    def is_null(self) -> bool:
        """Whether it is a spelt-out null."""
        return self.plain and self.value in ("null", "Null", "NULL", "~")

    def text(self) -> str:
        """The scalar as typed."""
        if not isinstance(self.value, str) or self.is_blank or self.is_null:
            raise self.error(f"expected text, found {self._sort}")
        return self.value

    def items(self) -> "list[Node]":
        """The entries of a list."""
        if not isinstance(self.value, list):
            raise self.error(f"expected a list, found {self._sort}")
        return [replace(item, path=f"{self.path}[{i}]") for i, item in enumerate(self.value)]

    def fields(
        self, known: Collection[str] | None = None, required: Collection[str] = ()
    ) -> "dict[str, Node]":
        """The entries of a mapping. A key with nothing under it counts as an empty mapping."""
        entries = {} if self.is_blank or self.is_null else self.value
        if not isinstance(entries, dict):
            raise self.error(f"expected a mapping, found {self._sort}")
        for key, entry in entries.items():
            if known is not None and key not in known:
                hint = suggestion(key[:80], known) or f"; the keys are {', '.join(known)}"
                raise replace(self, line=entry.line).error(f"unknown key {quoted(key)}{hint}")
        for key in required:
            if key not in entries:
                raise self.error(f'the key "{key}" is missing')
        prefix = f"{self.path}." if self.path else ""
        return {key: replace(entry, path=prefix + key[:80]) for key, entry in entries.items()}

    @property
    def _sort(self) -> str:
        if self.is_blank or self.is_null:
            return "nothing"
        if isinstance(self.value, str) and ":\xa0" in self.value:
            return "text with a no-break space after its colon"
        return {str: "text", list: "a list", dict: "a mapping"}[type(self.value)]


def quoted(text: str) -> str:
    """A user's text for a message, cut to a readable length."""
    return f'"{text[:77]}..."' if len(text) > 80 else f'"{text}"'


def load(source: str | bytes, file: str) -> Node:
    """Read the one document of a file, or raise `VariantError`."""
    data = _as_utf8(source, file)
    try:
        events = yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        documents = _Builder(events, file).documents()
        if (document := next(documents, None)) is None:
            raise _error(file, 1, "the file is empty; it needs experiment, variant and target")
        if (second := next(documents, None)) is not None:
            raise second.error("a second document starts here; a file describes one variant")
    except yaml.MarkedYAMLError as error:
        # Not str(error), which quotes the line, and the line may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            cause += f" ({error.context} from line {error.context_mark.line + 1})"
        raise _error(file, *(_slip(data, line) or (line, cause))) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise _error(file, line, f"not valid YAML: {error.reason}") from None
    return document


def _slip(data: bytes, failed_at: int) -> tuple[int, str] | None:
    """A known slip on the line where parsing failed, or on the one before."""
    lines = data.splitlines()[:failed_at]
    for number in range(max(len(lines) - 1, 1), len(lines) + 1):
        for pattern, cause in _SLIPS:
            if re.match(pattern, lines[number - 1].decode()):
                return number, f"not valid YAML: {cause}"
    return None


def _as_utf8(source: str | bytes, file: str) -> bytes:
    if not isinstance(source, str | bytes):
        raise TypeError(f"expected a variant file's text or bytes, not {type(source).__name__}")
    data = source[: MAX_BYTES + 1]
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    if len(data) > MAX_BYTES:
        raise _error(file, 1, "the file is over 1 MB")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        return data.decode(encoding).removeprefix("\ufeff").encode()
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise _error(file, line, f"not valid {encoding.upper()}; save it as UTF-8") from None


def _error(file: str, line: int, cause: str) -> VariantError:
    return VariantError(printable(f"{file}:{line}: {cause}"))


class _Builder:
    def __init__(self, events: Iterator[Any], file: str) -> None:
        self._events = events
        self._file = file
        self._anchors: dict[str, Node] = {}
        self._size = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), 0)
                if not (node.is_blank or node.is_null):
                    yield node

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _error(self._file, line, f"*{event.anchor} names no anchor that ends above")
            node = replace(self._anchors[event.anchor], line=line)
            self._grow(node.size, line)
            return node
        if event.tag not in _KNOWN_TAGS:
            raise _error(self._file, line, f"the tag {quoted(event.tag)} is not supported")
        if depth > _MAX_DEPTH:
            raise _error(self._file, line, f"nested more than {_MAX_DEPTH} levels deep")
        start = self._size
        self._grow(1, line)
        value: str | list[Node] | dict[str, Node]
        plain = False
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
            plain = not event.style and event.tag not in ("!", _TAG + "str")
            self._grow(len(event.value.encode(errors="replace")), line)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = list(self._children(depth))
        else:
            value = self._mapping(self._children(depth))
        node = Node(self._file, line, value, plain, self._size - start)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, children: Iterator[Node]) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key in children:
            value = replace(next(children), line=key.line)
            if not isinstance(key.value, str):
                raise key.error("a key must be text")
            if key.plain and key.value == "<<":
                for other in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(other.value, dict):
                        raise key.error("<< merges a mapping, or a list of mappings")
                    for name, entry in other.value.items():
                        merged.setdefault(name, entry)
            elif key.value in own:
                first = own[key.value].line
                raise key.error(f"duplicate key {quoted(key.value)}, first on line {first}")
            else:
                own[key.value] = value
        return merged | own

    def _grow(self, size: int, line: int) -> None:
        self._size += size
        if self._size > MAX_BYTES:
            raise _error(self._file, line, "the file expands to over 1 MB through its aliases")
