"""A variant's file as a tree of nodes that know their line and path, with each value as typed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from controllerkit._text import printable, suggestion
from controllerkit.objects import Quantity, YamlError, YamlNode, as_text, yaml_nodes
from controllerkit.variants._variant_errors import VariantError

MAX_BYTES = 2**20
_MAX_DEPTH = 32
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")


@dataclass(frozen=True, slots=True)
class Node:
    """A value in a file. One reached through `fields` has the line of its key, and a path."""

    file: str
    line: int
    value: "str | list[Node] | dict[str, Node]" = field(repr=False)
    plain: bool = False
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
            raise self.error(f"expected text, found {self._type_name}")
        return self.value

    def items(self) -> "list[Node]":
        """The entries of a list."""
        if not isinstance(self.value, list):
            raise self.error(f"expected a list, found {self._type_name}")
        return [replace(item, path=f"{self.path}[{i}]") for i, item in enumerate(self.value)]

    def fields(
        self, known: Collection[str] | None = None, required: Collection[str] = ()
    ) -> "dict[str, Node]":
        """The entries of a mapping. A key with nothing under it counts as an empty mapping."""
        entries = {} if self.is_blank or self.is_null else self.value
        if not isinstance(entries, dict):
            raise self.error(f"expected a mapping, found {self._type_name}")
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
    def _type_name(self) -> str:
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
    if not isinstance(source, str | bytes):
        raise TypeError(f"expected a variant file's text or bytes, not {type(source).__name__}")
    data = source[: MAX_BYTES + 1]
    if len(data.encode(errors="surrogatepass") if isinstance(data, str) else data) > MAX_BYTES:
        raise _error(file, 1, "the file is over 1 MB")
    try:
        parsed = yaml_nodes(as_text(data), max_depth=_MAX_DEPTH, any_tag=False)
        nodes = map(_Builder(file).node, parsed)
        documents = (node for node in nodes if not (node.is_blank or node.is_null))
        if (document := next(documents, None)) is None:
            raise _error(file, 1, "the file is empty; it needs experiment, variant and target")
        if (second := next(documents, None)) is not None:
            raise second.error("a second document starts here; a file describes one variant")
    except YamlError as error:
        raise _error(file, error.line, str(error)) from None
    except RecursionError:
        raise _error(file, 1, "the file is nested too deeply through its aliases") from None
    return document


def from_values(data: Mapping[str, object], name: str) -> Node:
    """The nodes of the file that would spell out `data`, with no lines. Raises `VariantError`."""
    if not isinstance(data, Mapping):
        raise TypeError(f"expected a variant as a dict, not {type(data).__name__}")
    size = 0

    def node(value: object, steps: tuple[str, ...]) -> Node:
        nonlocal size
        size += 1 + (len(value) if isinstance(value, str) else 0)
        if size > MAX_BYTES or len(steps) > _MAX_DEPTH:
            raise _error(name, 0, "the variant is over 1 MB, or nested too deeply")
        if isinstance(value, str):
            return Node(name, 0, str.__str__(value))
        if value is None or isinstance(value, bool):
            return Node(name, 0, "null" if value is None else str(value).lower(), plain=True)
        if isinstance(value, int | float | Quantity):
            return Node(name, 0, str(value), plain=True)
        if isinstance(value, list | tuple):
            return Node(name, 0, [node(item, (*steps, str(n))) for n, item in enumerate(value)])
        cause = f"expected text, a number, a list or a dict, not {type(value).__name__}"
        if isinstance(value, Mapping):
            if all(isinstance(key, str) for key in value):
                return Node(name, 0, {k: node(v, (*steps, k[:80])) for k, v in value.items()})
            cause = "a key must be text"
        raise Node(name, 0, "", path=".".join(steps)).error(cause)

    return node(data, ())


def _error(file: str, line: int, cause: str) -> VariantError:
    return VariantError(printable(f"{file}:{line}: {cause}" if line else f"{file}: {cause}"))


class _Builder:
    """Expands aliases and merges. Unlike in a manifest, a repeated key is a mistake."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._size = 0

    def node(self, parsed: YamlNode) -> Node:
        content, line = parsed.value, parsed.line
        self._size += 1 + (len(content.encode()) if isinstance(content, str) else 0)
        if self._size > MAX_BYTES:
            raise _error(self._file, line, "the file expands to over 1 MB through its aliases")
        if isinstance(content, str):
            return Node(self._file, line, content, parsed.plain and parsed.tag not in _TEXT_TAGS)
        if isinstance(content, list):
            return Node(self._file, line, [self.node(item) for item in content])
        return Node(self._file, line, self._mapping(content))

    def _mapping(self, pairs: tuple[tuple[YamlNode, YamlNode], ...]) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for parsed_key, parsed_value in pairs:
            key = self.node(parsed_key)
            value = replace(self.node(parsed_value), line=key.line)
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
