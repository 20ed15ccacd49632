"""The kinds that a rehearsal knows: built-in ones, classes, and those that its inputs name."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any, cast

from controllerkit.client import ApiResource
from controllerkit.errors import ConfigError, KindNotServed
from controllerkit.manager import Catalogue
from controllerkit.objects import GVK, Kind, gvk_of, kind_of, to_dict

CRD = GVK("apiextensions.k8s.io", "v1", "CustomResourceDefinition")
_VERBS = frozenset({"get", "list", "watch", "create", "update", "patch", "delete"})
# With these listed, a request for one reaches the store, which says that it needs a server.
_OTHER_SUBRESOURCES = frozenset({"scale", "eviction", "binding", "token", "approval", "resize"})


class Kinds:
    """`classes` has the class in which each kind was first given or asked for."""

    def __init__(self) -> None:
        self.classes: dict[GVK, type] = {}
        self._resources: dict[Kind, ApiResource] = {}
        self._by_path: dict[tuple[str, str], ApiResource] = {}
        self._schemas: dict[GVK, dict[str, Any]] = {}

    def declare(self, declared: Iterable[Kind], objects: list[Any]) -> None:
        """Learn the kinds that controllers name, and those of the given objects."""
        of_objects = [kind_of(obj) for obj in objects]
        for obj, kind in zip(objects, of_objects, strict=True):
            if gvk_of(kind) == CRD:
                self.define(to_dict(obj))
        # Classes first, since they know the plural and the scope that a string leaves open.
        for kind in sorted([*declared, *of_objects], key=lambda kind: not isinstance(kind, type)):
            self.resolve(kind, guess=True)

    def resolve(self, kind: Kind, *, guess: bool = False) -> ApiResource:
        """With `guess`, an unknown kind is taken to be namespaced, with the regular plural."""
        if (resource := self._resources.get(kind)) is None:
            gvk = gvk_of(kind)
            resource = self._resources.get(gvk or kind) or self._find(kind, guess)
            self._resources[kind] = resource
            self._add(resource)
            if isinstance(kind, type):
                self.classes.setdefault(resource.gvk, kind)
        return resource

    def at(self, group: str, plural: str) -> ApiResource | None:
        return self._by_path.get((group, plural))

    def define(self, definition: dict[str, Any]) -> None:
        """Learn the kind of a CustomResourceDefinition."""
        spec = definition["spec"]
        for version in spec["versions"]:
            gvk = GVK(spec["group"], version["name"], spec["names"]["kind"])
            has_status = "status" in (version.get("subresources") or ())
            namespaced = spec["scope"] == "Namespaced"
            self._add(_resource(gvk, spec["names"]["plural"], namespaced, has_status))
            self._schemas[gvk] = (version.get("schema") or {}).get("openAPIV3Schema") or {}

    def with_defaults(self, resource: ApiResource, obj: dict[str, Any]) -> dict[str, Any]:
        """The object with the defaults of its CRD, if that was given."""
        filled: dict[str, Any] = _with_defaults(obj, self._schemas.get(resource.gvk, {}))
        return filled

    def _add(self, resource: ApiResource) -> None:
        self._resources[resource.gvk] = self._by_path[resource.gvk.group, resource.plural] = (
            resource
        )

    def _find(self, kind: Kind, guess: bool) -> ApiResource:
        if (resource := _known_anywhere(cast(Hashable, kind))) is not None:
            return resource
        if (gvk := gvk_of(kind)) is None:
            for (group, plural), resource in self._by_path.items():
                names = (plural, resource.gvk.kind.lower())
                if str(kind).lower().removesuffix(f".{group}") in names:
                    return resource
        elif guess or isinstance(kind, type):
            return _resource(gvk, Catalogue([]).place(gvk).plural, True, True)
        error = ConfigError if guess else KindNotServed
        raise error(
            f'rehearse does not know the kind "{kind}"; use a class for it, or give its CRD'
        )


@functools.lru_cache(maxsize=1024)
def _known_anywhere(kind: Kind) -> ApiResource | None:
    catalogue = Catalogue([kind])
    if (info := catalogue.find(kind)) is None:
        return None
    return _resource(info.gvk, info.plural, info.namespaced, catalogue.place(kind).has_status)


def _resource(gvk: GVK, plural: str, namespaced: bool, has_status: bool) -> ApiResource:
    subresources = _OTHER_SUBRESOURCES | ({"status"} if has_status else set())
    return ApiResource(gvk, plural, namespaced, _VERBS, subresources)


def _with_defaults(value: Any, schema: dict[str, Any]) -> Any:
    """As on the server, defaults nest, and a null counts as missing unless it is `nullable`."""
    if value is None and not schema.get("nullable"):
        value = schema.get("default")
    if isinstance(value, list):
        return [_with_defaults(item, schema.get("items") or {}) for item in value]
    if not isinstance(value, dict):
        return value
    known, others = schema.get("properties") or {}, schema.get("additionalProperties")
    others = others if isinstance(others, dict) else {}
    defaults = {name: part["default"] for name, part in known.items() if "default" in part}
    members = (defaults | value).items()
    return {name: _with_defaults(each, known.get(name, others)) for name, each in members}
