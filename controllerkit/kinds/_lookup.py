"""Finds a built-in kind without a cluster, importing a group only for its class."""

import importlib
from typing import Any

from controllerkit.kinds._index import KINDS
from controllerkit.objects import GVK, Kind, KindInfo, gvk_of


def lookup(kind: Kind) -> KindInfo | None:
    """The GVK, plural and scope of a stable built-in kind, or `None` for any other.

    Takes a GVK, a class, or what kubectl takes: `"deploy"`, `"Pod"`, `"events.events.k8s.io"`,
    `"horizontalpodautoscalers.v1.autoscaling"`. As with kubectl, the core group and then the
    newest version win.
    """
    wanted = gvk_of(kind)
    name, _, qualifier = str(kind).lower().partition(".")
    for group, version, title, plural, namespaced, short_names in KINDS:
        if wanted is not None:
            found = wanted == (group, version, title)
        else:
            found = name in (plural, title.lower(), *short_names) and (
                not qualifier
                or qualifier == f"{version}.{group}"
                or f"{group}.".startswith(f"{qualifier}.")
            )
        if found:
            return KindInfo(GVK(group, version, title), plural, namespaced)
    return None


def built_in_class(kind: Kind) -> type[Any] | None:
    """The class of a stable built-in kind, or `None` for any other. This imports its group."""
    if (info := lookup(kind)) is None:
        return None
    group, version, name = info.gvk
    module = importlib.import_module(f"{__package__}.{group.partition('.')[0] or 'core'}.{version}")
    return getattr(module, name, None)
