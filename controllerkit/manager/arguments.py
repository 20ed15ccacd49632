"""Checks of a manager's settings, so that a mistake shows where it is made."""

import os
from collections.abc import Iterable
from typing import Any

from controllerkit._checks import check_positive
from controllerkit._names import LABEL_VALUE
from controllerkit.controller import check_arguments
from controllerkit.errors import ConfigError
from controllerkit.manager.installed_names import NAMESPACES_VARIABLE
from controllerkit.objects import (
    GVK,
    AllNamespaces,
    Kind,
    ListOptions,
    Resource,
    as_key,
    gvk_of,
    kind_info,
)
from controllerkit.watch import CacheOptions

_NO_NAMESPACE = "namespaces must name at least one; for all of them, leave it out"


def check_name(name: str | None) -> None:
    if name is not None and not (isinstance(name, str) and LABEL_VALUE.fullmatch(name)):
        raise ValueError(f"a manager's name is up to 63 letters, digits and -_., got {name!r}")


def check_timeouts(sync: float, block: float, drain: float) -> None:
    check_positive("sync_timeout", sync)
    check_positive("block_timeout", block)
    if not (isinstance(drain, int | float) and drain >= 0):
        raise ValueError(f"drain_timeout must be 0 or more seconds, got {drain!r}")


def check_callbacks(builder: Any, initial_sync: Any) -> None:
    if builder is not None:
        check_arguments(builder, "builder", "manager", "gvks")
    if initial_sync is not None:
        check_arguments(initial_sync, "initial_sync", "manager")


def check_addresses(*addresses: str | None) -> None:
    for address in addresses:
        if address is not None:
            from controllerkit.manager.observability.address import parse_address

            parse_address(address)


def check_type(what: str, given: object, wanted: type, example: str = "") -> None:
    """The error names the given value's module, to tell the kind `Lease` from `ck.Lease`."""
    if not isinstance(given, wanted):
        found = f"{type(given).__module__}.{type(given).__name__}".removeprefix("builtins.")
        raise TypeError(f"{what} takes controllerkit.{wanted.__name__}{example}, not {found}")


def check_optional(what: str, given: object, wanted: type, example: str = "") -> None:
    if given is not None:
        check_type(what, given, wanted, example)


def checked_kinds(kinds: Iterable[Kind]) -> list[Kind]:
    if isinstance(kinds, str | GVK | type):
        raise TypeError("restart takes a collection of kinds: write restart([kind])")
    found = list(kinds)
    for kind in found:
        gvk_of(kind)
    return found


def checked_caches(caches: Iterable[CacheOptions]) -> tuple[CacheOptions, ...]:
    if not isinstance(caches, Iterable):
        raise TypeError("caches is a list of CacheOptions: write caches=[...]")
    found = tuple(caches)
    for each in found:
        check_type("caches", each, CacheOptions)
    return found


def checked_crds(crds: Iterable[type[Resource]] | None) -> tuple[type[Resource], ...] | None:
    if crds is None:
        return None
    if isinstance(crds, str) or not isinstance(crds, Iterable):
        raise TypeError("crds is a list of Resource classes: write crds=[...]")
    found = tuple(crds)
    for cls in found:
        if not (isinstance(cls, type) and issubclass(cls, Resource) and (info := kind_info(cls))):
            what = cls.__name__ if isinstance(cls, type) else f"a {type(cls).__name__}"
            raise TypeError(f"crds takes the Resource classes of this operator's kinds, not {what}")
        from controllerkit.kinds import lookup

        if lookup(cls):
            raise ValueError(f"{info.gvk} is built into Kubernetes, so it cannot be in crds")
    return tuple(dict.fromkeys(found))


def checked_namespaces(namespaces: Iterable[str] | AllNamespaces | None) -> tuple[str, ...] | None:
    if namespaces is None or isinstance(namespaces, AllNamespaces):
        return None
    names = tuple(dict.fromkeys([namespaces] if isinstance(namespaces, str) else namespaces))
    for name in names:
        if not name:
            raise ValueError(_NO_NAMESPACE)
        as_key("any", name)
    return names


def checked_scope(
    namespaces: Iterable[str] | ListOptions | AllNamespaces | None,
) -> tuple[str, ...] | ListOptions | None:
    if not isinstance(namespaces, ListOptions):
        if (names := checked_namespaces(namespaces)) == ():
            raise ValueError(_NO_NAMESPACE)
        return names
    if namespaces != ListOptions(
        labels=namespaces.label_selector, fields=namespaces.field_selector
    ):
        raise ValueError("a selector of namespaces takes only labels and fields")
    return namespaces


def installed_scope(
    scope: tuple[str, ...] | ListOptions | None,
) -> tuple[str, ...] | ListOptions | None:
    """The namespaces that the installer chose, or else those of the code."""
    if (text := os.environ.get(NAMESPACES_VARIABLE)) is None:
        return scope
    try:
        return None if text == "*" else checked_namespaces(map(str.strip, text.split(",")))
    except ValueError:
        raise ConfigError(
            f'{NAMESPACES_VARIABLE} is {text!r}; give names of namespaces, as in "shop,blog", '
            'or "*" for all'
        ) from None
