"""Writes objects as a Helm template. Only `Action`, `When` and the marks below become code."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

# The objects are generated with these names in place of what the installer will choose.
HOME, WATCHED, SECRETS, CONFIG_MAPS = (f"ck{n}-4f1c9e7ab25d08c3e6b7" for n in range(4))

# Helm removes "<no value>" from what it has rendered, so "<" is written as an escape.
QUOTED = r'quote | replace "<" "\\x3c"'
_NAMES = r"{{ range $.Values.envFrom }}{{ with .%s }}\"{{ .name }}\",{{ end }}{{ end }}"
_MARKS = {
    HOME: "{{ $.Release.Namespace }}",
    WATCHED: "{{ $namespace }}",
    rf"\"{SECRETS}\"": _NAMES % "secretRef",
    rf"\"{CONFIG_MAPS}\"": _NAMES % "configMapRef",
}
_PLAIN = re.compile(r"[A-Za-z/][-A-Za-z0-9_./]*")
_NOT_TEXT = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


class Action(NamedTuple):
    """A pipeline whose output is one YAML value."""

    pipeline: str


class When(NamedTuple):
    """A field, item or object under `if`, `with` or `range`."""

    control: str
    value: Any


def documents(objects: list[Any]) -> str:
    return "".join(f"{line}\n" for each in objects for line in _entry("---", each, ""))


def _entry(head: str, value: Any, indent: str) -> Iterator[str]:
    """`head` is a field's name with its colon, an item's dash, or a document's three dashes."""
    if isinstance(value, When):
        yield f"{indent}{{{{- {value.control} }}}}"
        yield from _entry(head, value.value, indent)
        yield f"{indent}{{{{- end }}}}"
    elif isinstance(value, dict | list) and value and value != [WATCHED]:
        inner = indent if head == "---" else f"{indent}  "
        if isinstance(value, dict):
            entries = [(f"{_scalar(name)}:", each) for name, each in value.items()]
        else:
            entries = [("-", each) for each in value]
        lines = [line for entry in entries for line in _entry(*entry, inner)]
        if head == "-" and not isinstance(entries[0][1], When):
            yield f"{indent}- {lines.pop(0).lstrip()}"
        else:
            yield f"{indent}{head}"
        yield from lines
    else:
        yield f"{indent}{head} {_scalar(value)}"


def _scalar(value: Any) -> str:
    if value == [WATCHED]:
        value = Action("$.Values.watchNamespaces | uniq | toJson")
    if isinstance(value, Action):
        return f"{{{{ {value.pipeline} }}}}"
    if not isinstance(value, str):
        return yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]
    is_marked = HOME in value or WATCHED in value
    if _PLAIN.fullmatch(value) and value.lower() not in _NOT_TEXT and not is_marked:
        return value
    text = yaml.safe_dump(value, default_style='"', width=2**31).strip()
    text = text.replace("<no value>", r"\x3cno value>").replace("{{", '{{ "{{" }}')
    for mark, action in _MARKS.items():
        text = text.replace(mark, action)
    return text
