"""A manager's Roles and bindings, made without a cluster."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from controllerkit._json import Json
from controllerkit._text import describe
from controllerkit.controller import Reconciler, checked_kinds
from controllerkit.errors import ConfigError
from controllerkit.kinds import built_in_class, lookup
from controllerkit.manager.dynamic_kinds import call_builder
from controllerkit.manager.manager import Manager
from controllerkit.manager.rbac.rules import (
    Permission,
    Rules,
    Served,
    declared_kinds,
    runnables_of,
)
from controllerkit.objects import Kind, KindInfo, guess_plural, gvk_of, kind_info

_RBAC = "rbac.authorization.k8s.io"
_VERBS = ("get", "list", "watch", "create", "update", "patch", "delete")
_QUALIFIED = re.compile(r"([a-z][-a-z0-9]*)(?:\.v\d+(?:(?:alpha|beta)\d+)?)?\.([-a-z0-9.]+)")


class Catalogue:
    """What is known of kinds offline: the built-in ones, and the classes among `kinds`."""

    def __init__(self, kinds: Iterable[Kind]) -> None:
        self.classes = {
            kind: info for kind in kinds if isinstance(kind, type) and (info := kind_info(kind))
        }
        self.guessed: dict[Kind, Served] = {}

    def find(self, kind: Kind) -> KindInfo | None:
        if (info := lookup(kind) or kind_info(kind)) is not None:
            return info
        wanted, text = gvk_of(kind), str(kind).lower()
        for info in self.classes.values():
            group, version, title = info.gvk
            names = (info.plural, title.lower())
            spellings = [
                n + tail for n in names for tail in ("", f".{group}", f".{version}.{group}")
            ]
            if info.gvk == wanted or (wanted is None and text in spellings):
                return info
        return None

    def place(self, kind: Kind) -> Served:
        """A kind that is unknown but names its group is taken to be regular, and is `guessed`."""
        if (info := self.find(kind)) is not None:
            return Served(
                info.gvk.group, info.plural, info.namespaced, self._has_status(kind, info)
            )
        if (gvk := gvk_of(kind)) is not None:
            group, plural = gvk.group, guess_plural(gvk.kind)
        elif named := _QUALIFIED.fullmatch(str(kind).lower()):
            plural, group = named.groups()
        else:
            raise ConfigError(
                f'only a cluster can tell what "{kind}" is; give the kind as a class, '
                'or with its group, as in "widgets.example.com"'
            )
        return self.guessed.setdefault(kind, Served(group, plural, True, True))

    def _has_status(self, kind: Kind, info: KindInfo) -> bool:
        classes: list[Any] = [cls for cls, known in self.classes.items() if known.gvk == info.gvk]
        if not classes and (built_in := built_in_class(kind)):
            classes = [built_in]
        return any("status" in cls.__struct_fields__ for cls in classes)


@dataclass(frozen=True)
class Roles:
    """The `permissions` of a manager that runs in `namespace`, and the `runnables` behind them."""

    namespace: str
    runnables: list[Any]
    permissions: Collection[Permission]
    catalogue: Catalogue
    # Whether they are for the members of the fleet, and not for the hub.
    members: bool
    # Whether they cover controllers that the builder made.
    built: bool

    @classmethod
    async def of(
        cls,
        manager: Manager,
        namespace: str,
        kinds: Iterable[Kind] = (),
        *,
        members: bool = False,
        name: str | None = None,
        watched: tuple[str, ...] | None = None,
    ) -> "Roles":
        """The manager's builder is asked about `kinds`. The keywords are those of `Rules`."""
        kinds = checked_kinds("kinds", kinds)
        built = await built_for(manager, kinds) if kinds else []
        runnables = runnables_of([*manager.runnables, *built], members=members)
        used = [*declared_kinds(runnables), *(cache.kind for cache in manager.caches)]
        catalogue = Catalogue([*used, *(manager.crds or ())])
        places = {kind: catalogue.place(kind) for kind in used}
        rules = Rules(
            manager,
            runnables,
            places,
            lambda: namespace,
            members=members,
            name=name,
            watched=watched,
        )
        return cls(namespace, runnables, rules.permissions, catalogue, members, bool(built))

    def objects(self, account: str) -> list[Json]:
        """Roles, a ClusterRole if it takes one, and their bindings to this service account."""
        by_namespace: dict[str | None, list[Permission]] = {}
        for each in self.permissions:
            if each.namespace is None or each._replace(namespace=None) not in self.permissions:
                by_namespace.setdefault(each.namespace, []).append(each)
        # Two installations may meet in the cluster scope, or in a namespace that both watch.
        name = f"{self.namespace}:{account}"
        subject = {"kind": "ServiceAccount", "name": account, "namespace": self.namespace}
        objects: list[Json] = []
        for namespace in sorted(by_namespace, key=lambda namespace: namespace or ""):
            kind = "Role" if namespace else "ClusterRole"
            metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
            role = {"apiVersion": f"{_RBAC}/v1", "kind": kind, "metadata": metadata}
            binding = role | {"kind": f"{kind}Binding", "metadata": dict(metadata)}
            reference = {"apiGroup": _RBAC, "kind": kind, "name": name}
            objects.append(role | {"rules": _rules(by_namespace[namespace])})
            objects.append(binding | {"roleRef": reference, "subjects": [dict(subject)]})
        return objects


async def built_for(manager: Manager, kinds: Iterable[Kind]) -> list[Reconciler[Any]]:
    if manager.builder is None:
        raise ConfigError("kinds are given to the manager's builder, and it has none")
    catalogue = Catalogue([*declared_kinds(manager.runnables), *(manager.crds or ())])
    gvks = set()
    for kind in kinds:
        info = catalogue.find(kind)
        if (gvk := info.gvk if info else gvk_of(kind)) is None:
            raise ConfigError(f'only a cluster can tell what "{kind}" is; write group/version/Kind')
        gvks.add(gvk)
    try:
        return await call_builder(manager.builder, manager, frozenset(gvks))
    except Exception as error:
        raise ConfigError(f"the builder failed: {describe(error)}") from error


def _rules(permissions: list[Permission]) -> list[Json]:
    """One rule for the resources of a group that have the same verbs."""
    verbs: dict[tuple[str | None, str, str], list[str]] = {}
    for each in sorted(permissions, key=_order):
        verbs.setdefault((each.group, each.resource, each.name), []).append(each.verb)
    rules: dict[object, Json] = {}
    for (group, resource, name), allowed in verbs.items():
        field = "nonResourceURLs" if group is None else "resources"
        rule: Json = {} if group is None else {"apiGroups": [group]}
        rule |= {field: []} | ({"resourceNames": [name]} if name else {}) | {"verbs": allowed}
        rules.setdefault((group, name, *allowed), rule)[field].append(resource)
    return list(rules.values())


def _order(each: Permission) -> tuple[object, ...]:
    rank = _VERBS.index(each.verb) if each.verb in _VERBS else len(_VERBS)
    return each.group is None, each.group, each.resource, each.name, rank, each.verb
