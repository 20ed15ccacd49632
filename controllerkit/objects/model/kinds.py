"""Telling the kind of a class, a string or an object, without a cluster."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from controllerkit.objects.model.generated_models import is_model, model_gvk
from controllerkit.objects.model.keys import GVK, not_an_object
from controllerkit.objects.model.resource import Resource, declaration_of

Kind: TypeAlias = type[Any] | GVK | str


class KindInfo(NamedTuple):
    """What it takes to address a kind's objects."""

    gvk: GVK
    plural: str
    namespaced: bool


def kind_info(kind: Kind) -> KindInfo | None:
    """What a `Resource` class declares; `None` for any other form of kind."""
    if isinstance(kind, type) and issubclass(kind, Resource):
        declared = declaration_of(kind)
        return KindInfo(declared.gvk, declared.plural, declared.scope == "Namespaced")
    return None


def gvk_of(kind: Kind) -> GVK | None:
    """A kind's GVK; `None` for a name such as `"pods"`, which takes discovery to resolve."""
    if isinstance(kind, type):
        if issubclass(kind, Resource):
            return declaration_of(kind).gvk
        if is_model(kind):
            return model_gvk(kind)
    elif isinstance(kind, GVK):
        return kind
    elif isinstance(kind, str):
        return GVK.parse(kind) if "/" in kind or not kind else None
    what = kind.__name__ if isinstance(kind, type) else f"an instance of {type(kind).__name__}"
    raise TypeError(
        f"{what} is not a kind: pass a Resource class, a kubernetes_asyncio model class, a GVK or "
        'a string such as "apps/v1/Deployment"'
    )


def kind_of(obj: Any) -> Kind:
    """An object's class, or the GVK of a dict."""
    if isinstance(obj, Resource) or is_model(type(obj)):
        return type(obj)
    if not isinstance(obj, Mapping):
        raise not_an_object(obj)
    if not obj.get("apiVersion") or not obj.get("kind"):
        raise ValueError('an object given as a dict needs "apiVersion" and "kind"')
    return GVK.parse(f"{obj['apiVersion']}/{obj['kind']}")
