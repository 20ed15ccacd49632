"""Checks of the arguments that controllers share with tasks, fleets and webhooks."""

from collections.abc import Iterable, Mapping
from typing import Any

from controllerkit.objects import Kind, gvk_of

_NAME_BYTES = 253


def check_printable_name(what: str, name: str) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _NAME_BYTES):
        raise ValueError(f"{what} is 1 to 253 bytes of printable characters, got {name!r:.300}")


def checked_kinds(what: str, kinds: Iterable[Kind]) -> tuple[Kind, ...]:
    if isinstance(kinds, str | type) or hasattr(kinds, "api_version"):
        raise TypeError(f"{what} is a list of kinds: write {what}=[...]")
    found = tuple(kinds)
    for kind in found:
        gvk_of(kind)
    return found


def policy_rule(rule: Mapping[str, Any]) -> dict[str, list[str]]:
    known = {"apiGroups", "resources", "resourceNames", "nonResourceURLs", "verbs"}
    if (
        not isinstance(rule, Mapping)
        or not known >= rule.keys() >= {"verbs"}
        or not all(isinstance(values, list | tuple) for values in rule.values())
    ):
        raise ValueError(
            'an rbac rule is like {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}, '
            f"got {rule!r}"
        )
    return {name: list(values) for name, values in rule.items()}
