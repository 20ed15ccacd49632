"""`ListOptions`: which objects a list or a watch covers. Valid from construction on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from controllerkit.objects.model.keys import Key, check_namespace
from controllerkit.objects.model.meta import LabelSelector
from controllerkit.objects.selectors.field_selector import FieldSelector
from controllerkit.objects.selectors.label_selector import Selector

_PARAMETERS = {
    "labelSelector": "labels",
    "fieldSelector": "fields",
    "limit": "limit",
    "continue": "continue_token",
    "resourceVersion": "resource_version",
}


class AllNamespaces(Enum):
    """The type of `ALL_NAMESPACES`. It is no string, so no spec can spell it."""

    ALL_NAMESPACES = 0

    def __repr__(self) -> str:
        return "ALL_NAMESPACES"


ALL_NAMESPACES = AllNamespaces.ALL_NAMESPACES
"""In place of a namespace in `ListOptions`: all of the manager's, or for a client all there are."""


class _Omitted(Enum):
    OMITTED = 0

    def __repr__(self) -> str:
        return "..."


_OMITTED: Any = _Omitted.OMITTED
_NO_LABELS, _NO_FIELDS = Selector(), FieldSelector()


def _is_unset(selector: object) -> bool:
    """Whether this is what a spec's field holds when nobody has filled it in."""
    if isinstance(selector, str):
        return not selector.strip()
    return selector is None or (isinstance(selector, Mapping) and not selector)


@dataclass(frozen=True, init=False, repr=False)
class ListOptions:
    """Narrows a list or a watch. Frozen and hashable; equal when they mean the same.

    `namespace` is a name, or `ALL_NAMESPACES`. A client takes none for all, but the reconcile of a
    namespaced object must say which, and a list refuses `None` and `""`. Selectors are text in
    Kubernetes' syntax, a mapping, or for labels a `LabelSelector`. `raw` holds any other query
    parameters.

    A selector that is `None`, `""` or `{}` raises `ValueError`, so that a field which is not set
    never selects everything. `LabelSelector()` does, as in Kubernetes.

    The values of a `fields` mapping are escaped for you. A malformed selector raises `ValueError`
    at construction. As on the server, `!=` and `notin` also select objects without the label.
    """

    namespace: str | None
    label_selector: Selector
    field_selector: FieldSelector
    limit: int | None
    continue_token: str | None
    resource_version: str | None
    _raw: tuple[tuple[str, str], ...]
    _where: str | AllNamespaces | None = field(compare=False)  # The namespace as it was given.

    def __init__(
        self,
        namespace: str | AllNamespaces | None = _OMITTED,
        *,
        labels: str | Mapping[str, Any] | LabelSelector | Selector = _NO_LABELS,
        fields: str | Mapping[str, Any] | FieldSelector = _NO_FIELDS,
        limit: int | None = None,
        continue_token: str | None = None,
        resource_version: str | None = None,
        raw: Mapping[str, str] | None = None,
    ) -> None:
        name = None if namespace is _OMITTED or namespace is ALL_NAMESPACES else namespace
        if name is not None:
            check_namespace(name)
        if labels is not _NO_LABELS and _is_unset(labels):
            raise ValueError(
                f"labels={labels!r} would select every object; if you mean that, leave it out or "
                "write labels=selector or ck.LabelSelector(); to select nothing, skip the call"
            )
        if fields is not _NO_FIELDS and _is_unset(fields):
            raise ValueError(
                f"fields={fields!r} would select every object; if you mean that, leave it out; "
                "to select nothing, skip the call"
            )
        if limit is not None and (type(limit) is not int or limit < 0):
            raise ValueError(f"limit must be a whole number that is not negative, not {limit!r}")
        if not isinstance(raw, Mapping | None):
            raise TypeError(f"raw must be a mapping, not {type(raw).__name__}")
        texts = {"continue_token": continue_token, "resource_version": resource_version}
        for key, value in (texts | dict(raw or {})).items():
            if key in _PARAMETERS:
                raise ValueError(f"pass {_PARAMETERS[key]}= instead of raw[{key!r}]")
            if not isinstance(value, str) and (value is not None or key not in texts):
                raise TypeError(f"{key} must be a string, not {type(value).__name__}")
        vars(self).update(
            namespace=name or None,
            _where=namespace,
            label_selector=Selector.parse(labels),
            field_selector=FieldSelector.parse(fields),
            limit=limit or None,
            continue_token=continue_token or None,
            resource_version=resource_version or None,
            _raw=tuple(sorted((raw or {}).items())),
        )

    @property
    def all_namespaces(self) -> bool:
        """Whether the namespace was given as `ALL_NAMESPACES`."""
        return self._where is ALL_NAMESPACES

    @property
    def labels(self) -> str | None:
        """The label selector as text."""
        return str(self.label_selector) or None

    @property
    def fields(self) -> str | None:
        """The field selector as text."""
        return str(self.field_selector) or None

    @property
    def raw(self) -> dict[str, str]:
        """A copy of the other query parameters."""
        return dict(self._raw)

    @classmethod
    def single(cls, obj: Any) -> "ListOptions":
        """The options that select only this object, or this `Key`."""
        key = obj if isinstance(obj, Key) else Key.of(obj)
        if not key.name:
            raise ValueError("cannot select an object that has no name")
        return cls(key.namespace, fields={"metadata.name": key.name})

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> "ListOptions":
        """The inverse of `to_query`."""
        raw = dict(query)
        known: dict[str, Any] = {name: raw.pop(key, None) for key, name in _PARAMETERS.items()}
        if isinstance(known["limit"], str) and known["limit"].isdecimal():
            known["limit"] = int(known["limit"])
        return cls(**{name: value for name, value in known.items() if value}, raw=raw)

    def to_query(self) -> dict[str, str]:
        """The query parameters. The namespace is not one: it belongs in the path."""
        values = ((key, getattr(self, name)) for key, name in _PARAMETERS.items())
        return {key: str(value) for key, value in values if value} | self.raw

    def replace(self, **changes: Any) -> "ListOptions":
        """A copy with some of the constructor's arguments changed. `namespace=None` drops it."""
        if changes.get("namespace", _OMITTED) is None:
            changes["namespace"] = _OMITTED
        arguments: dict[str, Any] = {"namespace": self._where, **self._arguments(), **changes}
        return ListOptions(**arguments)

    def merge(self, other: "ListOptions | None") -> "ListOptions":
        """Both sets of options at once: selectors are ANDed.

        `raw` may be set on one side only, and any other field on one side or equally on both.
        Anything else is a `ValueError`.
        """
        if other is None:
            return self
        if not isinstance(other, ListOptions):
            raise TypeError(f"options must be a ListOptions, not {type(other).__name__}")
        if self._raw and other._raw:
            raise ValueError("cannot merge list options that both set raw")
        merged = self._arguments()
        for name, value in other._arguments().items():
            if name not in merged:
                merged[name] = value
            elif name in ("labels", "fields"):
                merged[name] &= value
            elif merged[name] != value:
                raise ValueError(
                    f"cannot merge list options whose {name} differs: "
                    f"{merged[name]!r} and {value!r}"
                )
        # A name is narrower than all namespaces, and either says more than a blank.
        given = [each._where for each in (self, other) if each._where is not _OMITTED]
        if given and "namespace" not in merged:
            merged["namespace"] = ALL_NAMESPACES if ALL_NAMESPACES in given else None
        return ListOptions(**merged)

    def _arguments(self) -> dict[str, Any]:
        arguments = {
            "namespace": self.namespace,
            "labels": self.label_selector,
            "fields": self.field_selector,
            "limit": self.limit,
            "continue_token": self.continue_token,
            "resource_version": self.resource_version,
            "raw": self.raw,
        }
        return {name: value for name, value in arguments.items() if value}

    def __repr__(self) -> str:
        shown = [f"{name}={getattr(self, name)!r}" for name in self._arguments()]
        return f"ListOptions({', '.join([repr(ALL_NAMESPACES)] * self.all_namespaces + shown)})"


def has_blank_namespace(options: ListOptions) -> bool:
    """Whether the namespace was given, and as `None` or `""`."""
    return options._where in (None, "")


def refuse_blank_namespace(options: ListOptions, what: str) -> None:
    if has_blank_namespace(options):
        raise ValueError(
            f"{what} was given the namespace {options._where!r}, as from a field that is not set; "
            "if you mean all, write ck.ListOptions(name or ck.ALL_NAMESPACES)"
        )
