"""`Resource`: a class that says which kind it is. A wrong keyword fails the class statement."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from controllerkit.objects.model.annotations import Column, Scale, Schema
from controllerkit.objects.model.keys import GVK
from controllerkit.objects.model.memo import per_class
from controllerkit.objects.model.meta import ObjectMeta
from controllerkit.objects.model.shape import layout_of
from controllerkit.objects.model.struct import Struct, field


class Declaration(NamedTuple):
    """The class keywords of a `Resource`, with defaults filled in."""

    gvk: GVK
    plural: str
    scope: str = "Namespaced"
    short_names: Sequence[str] = ()
    categories: Sequence[str] = ()
    columns: Sequence[Column] = ()
    scale: Scale | None = None
    schema: Schema | None = None
    selectable_fields: Sequence[str] = ()
    deprecated: str | None = None
    served: bool = True


def guess_plural(kind: str) -> str:
    word = kind.lower()
    if word == "endpoints":
        return word
    if word.endswith(("s", "x", "z", "ch", "sh")):
        return word + "es"
    if word.endswith("y") and word[-2:-1] not in "aeiou":
        return word[:-1] + "ies"
    return word + "s"


class Resource(Struct):
    """The base of a typed kind: `class WebApp(Resource, api_version="example.com/v1")`.

    Class keywords: `api_version`; `kind` (the class's name); `plural` (the English one); `scope`
    (`"Namespaced"` or `"Cluster"`); and for the CRD `short_names`, `categories`, `columns`,
    `scale`, `schema`, `selectable_fields`, `deprecated` (a warning's text) and `served`. The last
    two are not inherited. A subclass that gives neither `api_version` nor `kind` is the same kind
    as its base. `api_version` and `kind` are attributes of the class, not fields.

    A class without `api_version` is only a base for others. `schema` is a `Schema` for the whole
    object. `selectable_fields` are up to eight paths for field selectors, such as `".spec.color"`,
    and need Kubernetes 1.31.
    """

    api_version: ClassVar[str]
    kind: ClassVar[str]
    __declaration__: ClassVar[Declaration | None] = None
    __keywords__ = ("api_version", "kind", *Declaration._fields[1:])

    metadata: ObjectMeta = field(default_factory=ObjectMeta)

    if TYPE_CHECKING:

        def __init_subclass__(
            cls,
            *,
            api_version: str = ...,
            kind: str = ...,
            plural: str = ...,
            scope: Literal["Namespaced", "Cluster"] = ...,
            short_names: Sequence[str] = ...,
            categories: Sequence[str] = ...,
            columns: Sequence[Column] = ...,
            scale: Scale | None = ...,
            schema: Schema | None = ...,
            selectable_fields: Sequence[str] = ...,
            deprecated: str | None = ...,
            served: bool = ...,
        ) -> None: ...

    @classmethod
    def __declare__(
        cls, api_version: str | None = None, kind: str | None = None, **keywords: Any
    ) -> None:
        name, declared = cls.__name__, cls.__declaration__
        if {"apiVersion", "kind"} & set(cls.__struct_encode_fields__):
            raise TypeError(f"class {name}: api_version and kind are class keywords, not fields")
        if declared is None and api_version is None:
            if kind or keywords:
                raise TypeError(f'class {name} needs api_version="group/version"')
            return
        if declared is None or api_version is not None or kind is not None:
            version = cls.api_version if api_version is None else api_version
            try:
                gvk = GVK.parse(f"{version}/{kind or name}")
            except ValueError:
                raise ValueError(
                    f"class {name}: api_version {version!r} must look like 'example.com/v1', "
                    f"and the kind {kind or name!r} must be letters and digits"
                ) from None
            if declared is not None and declared.gvk.kind == gvk.kind:
                declared = declared._replace(gvk=gvk)
            else:
                declared = Declaration(gvk, guess_plural(gvk.kind))
        # `deprecated` and `served` are not inherited, since a new version often subclasses the old
        # one.
        declared = declared._replace(deprecated=None, served=True)._replace(**keywords)
        if not isinstance(declared.deprecated, str | None):
            raise TypeError(f'class {name}: deprecated takes a warning\'s text, such as "use v2"')
        if not isinstance(declared.served, bool):
            raise TypeError(f"class {name}: served is True or False")
        if declared.scope not in ("Namespaced", "Cluster"):
            raise ValueError(
                f'class {name}: scope is "Namespaced" or "Cluster", not {declared.scope!r}'
            )
        for keyword in ("short_names", "categories", "columns", "selectable_fields"):
            if isinstance(getattr(declared, keyword), str | Column):
                raise TypeError(f"class {name}: {keyword} takes a list")
        cls.__declaration__ = declared
        cls.api_version, cls.kind = declared.gvk.api_version, declared.gvk.kind
        if declared.gvk == ("", "v1", "Secret"):
            public = {"metadata", "type", "immutable"}
            cls.__hidden__ = cls.__hidden__ | (set(cls.__struct_fields__) - public)


def declaration_of(cls: type[Resource]) -> Declaration:
    """A class's keywords; `TypeError` for a base class that is no kind."""
    if cls.__declaration__ is None:
        raise TypeError(f'{cls.__name__} is not a kind: give the class api_version="group/version"')
    return cls.__declaration__


@per_class
def status_class(cls: Any) -> type[Struct] | None:
    """The `Struct` that a kind's `status` holds, if it is one."""
    status = layout_of(cls).members.get("status")
    found = status.shape.type if status else None
    return found if isinstance(found, type) and issubclass(found, Struct) else None
