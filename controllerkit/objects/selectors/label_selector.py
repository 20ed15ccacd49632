"""Label selectors in Kubernetes' full syntax, accepting and matching what the server does."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from controllerkit._names import DNS_SUBDOMAIN, LABEL_VALUE
from controllerkit.objects.model.encode import to_dict
from controllerkit.objects.model.generated_models import is_model
from controllerkit.objects.model.meta import LabelSelector

Operator: TypeAlias = Literal["in", "notin", "exists", "!", ">", "<"]

_TOKEN = re.compile(r"!=|==|[=!(),<>]|[^=!(),<> \t\r\n]+")
_INTEGER = re.compile(r"[+-]?[0-9]{1,63}")
_NAME_RULE = 'up to 63 letters, digits, "-", "_" and ".", with a letter or digit at each end'
_COMPARISONS: dict[str, Operator] = {"=": "in", "==": "in", "!=": "notin", ">": ">", "<": "<"}
_EXPRESSIONS: dict[str, Operator] = {
    "In": "in",
    "NotIn": "notin",
    "Exists": "exists",
    "DoesNotExist": "!",
}


def _int64(text: str) -> int | None:
    return int(text) if _INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63 else None


class Requirement(NamedTuple):
    """One term of a selector. `values` is sorted; `=` reads as `in`, and `!=` as `notin`."""

    key: str
    op: Operator
    values: tuple[str, ...] = ()

    def __str__(self) -> str:
        key, op, values = self
        if not values:
            return key if op == "exists" else f"!{key}"
        if len(values) > 1:
            return f"{key} {op} ({','.join(values)})"
        return key + {"in": "=", "notin": "!="}.get(op, op) + values[0]

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Whether these labels satisfy the term."""
        key, op, values = self
        value = labels.get(key)
        if op == "in":
            return value in values
        if op == "notin":
            return value not in values
        if value is None:
            return op == "!"
        if not values:
            return op == "exists"
        number = _int64(value)
        if number is None:
            return False
        return number > int(values[0]) if op == ">" else number < int(values[0])


def _requirement(key: Any, op: Operator, values: Iterable[Any] = ()) -> Requirement:
    prefix, slash, name = str(key).rpartition("/")
    if not isinstance(key, str) or not LABEL_VALUE.fullmatch(name):
        raise ValueError(f"{key!r} is not a label key: use {_NAME_RULE}")
    if slash and (len(prefix) > 253 or not DNS_SUBDOMAIN.fullmatch(prefix)):
        raise ValueError(f"the prefix of {key!r} is not a lower-case DNS name")
    values = tuple(values)
    for value in values:
        if not isinstance(value, str):
            raise ValueError(f"the value of {key!r} must be a string, not {type(value).__name__}")
        if value and not LABEL_VALUE.fullmatch(value):
            raise ValueError(f"{value!r} is not a label value: use {_NAME_RULE}")
        if op in (">", "<") and _int64(value) is None:
            raise ValueError(f'"{op}" needs an integer, not {value!r}')
    if bool(values) == (op in ("exists", "!")):
        raise ValueError(f"the expression for {key!r} {'takes no' if values else 'needs'} values")
    return Requirement(key, op, tuple(sorted(set(values))))


def _term(tokens: list[str]) -> Requirement:
    match tokens:
        case [key]:
            return _requirement(key, "exists")
        case ["!", key]:
            return _requirement(key, "!")
        case [key, sign, *value] if sign in _COMPARISONS and len(value) <= 1:
            return _requirement(key, _COMPARISONS[sign], value or [""])
        case [key, "in" | "notin" as word, "(", *inner, ")"]:
            values = [value.strip() for value in " ".join(inner).split(",")]
            return _requirement(key, "in" if word == "in" else "notin", values)
    found = repr(" ".join(tokens)) if tokens else "nothing"
    raise ValueError(
        f'expected a term such as "a=b", "a!=b", "a in (b,c)", "a" or "!a", but found {found}'
    )


def _from_text(text: str) -> list[Requirement]:
    terms: list[list[str]] = [[]]
    in_parentheses = False
    for token in _TOKEN.findall(text):
        if token == "," and not in_parentheses:
            terms.append([])
            continue
        if token != token.strip():
            raise ValueError(f"{token!r} contains an unusual space")
        if token in ("(", ")"):
            in_parentheses = token == "("
        terms[-1].append(token)
    return [] if terms == [[]] else [_term(tokens) for tokens in terms]


def _from_mapping(labels: Mapping[str, Any]) -> list[Requirement]:
    structured = labels.keys() <= {"matchLabels", "matchExpressions"}
    if not structured or any(isinstance(value, str) for value in labels.values()):
        return [_requirement(key, "in", [value]) for key, value in labels.items()]
    pairs, expressions = labels.get("matchLabels") or {}, labels.get("matchExpressions") or []
    if not isinstance(pairs, Mapping) or not isinstance(expressions, list):
        raise ValueError("matchLabels must be a mapping, and matchExpressions a list")
    requirements = [_requirement(key, "in", [value]) for key, value in pairs.items()]
    for each in expressions:
        if not isinstance(each, Mapping) or str(each.get("operator")) not in _EXPRESSIONS:
            raise ValueError(f"each expression needs an operator: {', '.join(_EXPRESSIONS)}")
        values = each.get("values") or []
        if not isinstance(values, list | tuple):
            raise ValueError("an expression's values must be a list")
        requirements.append(_requirement(each.get("key"), _EXPRESSIONS[each["operator"]], values))
    return requirements


def _samples(key: str, terms: list[Requirement]) -> list[dict[str, str]]:
    """One set of labels for each case that these terms about `key` can tell apart."""
    values = [value for term in terms for value in term.values]
    bounds = [int(term.values[0]) for term in terms if term.op in (">", "<")]
    # No term can name "?" or a number with a sign, so these stand for all that none names.
    values += ["?", *(f"{bound + step:+d}" for bound in bounds for step in (-1, 0, 1))]
    return [{}, *({key: value} for value in values)]


@dataclass(frozen=True)
class Selector:
    """A parsed label selector. Equal when the terms are; false when it selects everything."""

    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def parse(
        cls, source: "Selector | LabelSelector | Mapping[str, Any] | str | None"
    ) -> "Selector":
        """Read text, a mapping of labels, or a `LabelSelector` as a struct, model or dict."""
        if isinstance(source, Selector):
            return source
        if isinstance(source, LabelSelector) or is_model(type(source)):
            source = to_dict(source)
        if source is not None and not isinstance(source, str | Mapping):
            raise TypeError(
                "a label selector is text, a mapping or a LabelSelector, "
                f"not {type(source).__name__}"
            )
        try:
            terms = _from_text(source) if isinstance(source, str) else _from_mapping(source or {})
        except ValueError as error:
            raise ValueError(f"invalid label selector {source!r}: {error}") from None
        return cls(tuple(sorted(set(terms))))

    def matches(self, labels: Mapping[str, str] | None) -> bool:
        """Whether an object with these labels is selected."""
        labels = labels or {}
        for requirement in self.requirements:  # noqa: SIM110 (twice as fast as a generator)
            if not requirement.matches(labels):
                return False
        return True

    def implies(self, other: "Selector") -> bool:
        """Whether `other` selects every object that this one does."""
        for wanted in other.requirements:
            if wanted not in self.requirements:
                given = [each for each in self.requirements if each.key == wanted.key]
                for labels in _samples(wanted.key, [wanted, *given]):
                    if all(each.matches(labels) for each in given) and not wanted.matches(labels):
                        return False
        return True

    def __and__(self, other: "Selector") -> "Selector":
        return Selector(tuple(sorted({*self.requirements, *other.requirements})))

    def __bool__(self) -> bool:
        return bool(self.requirements)

    def __str__(self) -> str:
        return ",".join(map(str, self.requirements))
