"""Field selectors, parsed, escaped and matched as the server does."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

_TERMS = re.compile(r"(?:\\.?|[^\\,])+", re.DOTALL)
_TERM = re.compile(r"([^=!,\\]+)(!=|==|=)((?:\\[\\,=]|[^\\,=])*)")
_PATH = re.compile(r"[^\s=!,\\]+")

# The server selects built-in kinds on Go structs, where a missing field has a zero value, and a few
# of their selectors are not JSON paths. Each entry has the kind, the paths to try, and the zero
# value.
SELECTABLE = {
    "spec.hostNetwork": ("Pod", ("spec.hostNetwork",), "false"),
    "spec.host": ("Pod", ("spec.nodeName",), ""),
    "spec.unschedulable": ("Node", ("spec.unschedulable",), "false"),
    "status.successful": ("Job", ("status.succeeded",), "0"),
    "source": ("Event", ("source.component", "reportingComponent"), ""),
}


def _text_at(obj: Any, path: str) -> str:
    for step in path.split("."):
        obj = obj.get(step) if isinstance(obj, Mapping) else None
    if isinstance(obj, bool):
        return "true" if obj else "false"
    return "" if obj is None else str(obj)


def selected_value(obj: Mapping[str, Any], path: str) -> str:
    if path in SELECTABLE:
        kind, paths, zero = SELECTABLE[path]
        # The items of a built-in kind's list carry no kind.
        if obj.get("kind", kind) == kind and "." not in obj.get("apiVersion", ""):
            return next(filter(None, (_text_at(obj, each) for each in paths)), zero)
    return _text_at(obj, path)


class FieldRequirement(NamedTuple):
    """One term: the field at `path` equals `value`, or with `equal` false, differs from it."""

    path: str
    equal: bool
    value: str

    def __str__(self) -> str:
        escaped = re.sub(r"[\\,=]", r"\\\g<0>", self.value)
        return f"{self.path}{'=' if self.equal else '!='}{escaped}"


def _term(text: str) -> FieldRequirement:
    found = _TERM.fullmatch(text)
    if found is None:
        raise ValueError(
            f'expected "path=value" or "path!=value", but found {text!r}; '
            'in a value, put a backslash before ",", "=" and a backslash'
        )
    return FieldRequirement(found[1], found[2] != "!=", re.sub(r"\\(.)", r"\1", found[3]))


def _pair(path: str, value: Any) -> FieldRequirement:
    if not isinstance(value, str | int):
        raise ValueError(f"the value of {path!r} must be a string, not {type(value).__name__}")
    return FieldRequirement(
        path, True, str(value).lower() if isinstance(value, bool) else f"{value}"
    )


@dataclass(frozen=True)
class FieldSelector:
    """A parsed field selector. Equal when the terms are; false when it selects everything."""

    requirements: tuple[FieldRequirement, ...] = ()

    @classmethod
    def parse(cls, source: "FieldSelector | Mapping[str, Any] | str | None") -> "FieldSelector":
        """Read text such as `status.phase!=Running`, or a mapping of paths to values."""
        if isinstance(source, FieldSelector):
            return source
        if source is not None and not isinstance(source, str | Mapping):
            raise TypeError(f"a field selector is text or a mapping, not {type(source).__name__}")
        try:
            if isinstance(source, str):
                terms = [_term(text) for text in _TERMS.findall(source)]
            else:
                terms = [_pair(path, value) for path, value in (source or {}).items()]
            for term in terms:
                if not isinstance(term.path, str) or not _PATH.fullmatch(term.path):
                    raise ValueError(f"{term.path!r} is not a field's path")
        except ValueError as error:
            raise ValueError(f"invalid field selector {source!r}: {error}") from None
        return cls(tuple(sorted(set(terms))))

    def matches(self, obj: Mapping[str, Any]) -> bool:
        """Whether this object, as a dict, is selected. A missing field reads as `""`."""
        return all(
            (selected_value(obj, path) == value) == equal
            for path, equal, value in self.requirements
        )

    def implies(self, other: "FieldSelector") -> bool:
        """Whether `other` selects every object that this one does."""
        fixed = {path: value for path, equal, value in self.requirements if equal}
        return all(
            term in self.requirements
            or (not term.equal and fixed.get(term.path, term.value) != term.value)
            for term in other.requirements
        )

    def __and__(self, other: "FieldSelector") -> "FieldSelector":
        return FieldSelector(tuple(sorted({*self.requirements, *other.requirements})))

    def __bool__(self) -> bool:
        return bool(self.requirements)

    def __str__(self) -> str:
        return ",".join(map(str, self.requirements))
