"""Reads kinds from CustomResourceDefinitions in YAML or JSON. Other objects are passed over."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec

from controllerkit._names import SERVICE_NAME
from controllerkit.codegen.kind_source import KindSource, Source, checked
from controllerkit.codegen.selection import CrdNames, Selection
from controllerkit.codegen.spelling import pascal_case
from controllerkit.errors import DecodeError
from controllerkit.objects import GVK, Column, Scale, read_objects

_API_VERSION = "apiextensions.k8s.io/v1"


class _Names(msgspec.Struct, rename="camel"):
    kind: str
    plural: str
    short_names: list[str] | None = None
    categories: list[str] | None = None


class _Column(msgspec.Struct, rename="camel"):
    name: str
    json_path: str
    type: Literal["string", "integer", "number", "boolean", "date"]
    description: str | None = None
    priority: int = 0


class _Scale(msgspec.Struct, rename="camel"):
    spec_replicas_path: str
    status_replicas_path: str
    label_selector_path: str | None = None


class _Subresources(msgspec.Struct):
    scale: _Scale | None = None


class _Validation(msgspec.Struct):
    root: dict[str, Any] = msgspec.field(name="openAPIV3Schema")


class _Version(msgspec.Struct, rename="camel"):
    name: str
    schema: _Validation
    served: bool = False
    storage: bool = False
    subresources: _Subresources | None = None
    additional_printer_columns: list[_Column] | None = None


class _Spec(msgspec.Struct):
    group: str
    names: _Names
    scope: str
    versions: list[_Version]


class _Crd(msgspec.Struct):
    spec: _Spec


def _crds(data: bytes, name: str) -> Iterator[_Spec]:
    for document, _ in read_objects(data, name):
        if document["kind"] == "CustomResourceDefinition":
            if (found := document.get("apiVersion")) != _API_VERSION:
                raise DecodeError(
                    f"{name}: a CRD's apiVersion must be {_API_VERSION}, not {found!r}"
                )
            yield checked(document, _Crd, f"{name}: not a valid CRD").spec


def _names_of(spec: _Spec) -> CrdNames:
    names = spec.names.kind, spec.names.plural, *(spec.names.short_names or ())
    return CrdNames(spec.group, names, tuple(each.name for each in spec.versions))


def _lacks(spec: _Spec, wanted: Sequence[str]) -> str:
    has = ", ".join(each.name for each in spec.versions) or "none"
    which = f"no version {' or '.join(map(repr, wanted))}" if wanted else "no version"
    return f"{spec.names.kind} has {which}; it has {has}"


def _chosen(
    spec: _Spec, asked: list[str | None], versions: Sequence[str], notes: list[str]
) -> list[_Version]:
    """The versions to generate. A `None` in `asked` stands for `versions`, or the stored one."""
    by_name = {each.name: each for each in spec.versions}
    open_choice = [each for each in versions if each in by_name]
    if None in asked and not open_choice:
        open_choice = [max(spec.versions, key=lambda each: (each.served, each.storage)).name]
        if versions:
            notes.append(f"{_lacks(spec, versions)}. Its class is of {open_choice[0]}.")
    names = [name for each in asked for name in ([each] if each else open_choice)]
    return [by_name[name] for name in dict.fromkeys(reversed(names))][::-1]


def _kind(spec: _Spec, version: _Version, name: str) -> KindSource:
    gvk = GVK(spec.group, version.name, spec.names.kind)
    try:
        valid = bool(spec.group) and GVK.parse(str(gvk)) == gvk
    except ValueError:
        valid = False
    if not valid:
        raise DecodeError(f"{name}: {str(gvk)!r} is not a valid group, version and kind")
    for each in (
        spec.names.plural,
        *(spec.names.short_names or ()),
        *(spec.names.categories or ()),
    ):
        if not SERVICE_NAME.fullmatch(each):
            raise DecodeError(
                f"{name}: the name {each!r} must be lower-case letters and digits, up to 63"
            )
    if spec.scope not in ("Namespaced", "Cluster"):
        raise DecodeError(f'{name}: spec.scope is "Namespaced" or "Cluster", not {spec.scope!r}')
    scale = version.subresources.scale if version.subresources else None
    return KindSource(
        gvk,
        f"{name}: {gvk}",
        spec.names.plural,
        spec.scope == "Namespaced",
        tuple(spec.names.short_names or ()),
        tuple(spec.names.categories or ()),
        tuple(
            Column(c.name, c.json_path, c.type, description=c.description, priority=c.priority)
            for c in version.additional_printer_columns or ()
        ),
        Scale(*msgspec.structs.astuple(scale)) if scale else None,
    )


def read_crds(
    files: Mapping[str, bytes], *, versions: Sequence[str] = (), selection: Selection | None = None
) -> Source:
    """The kinds in these files, given by name and content.

    Each kind comes in those of `versions` that it has, or else in its storage version, if that is
    served. Raises `DecodeError`, and `ValueError` if `selection` names what the files lack.
    """
    selection = selection or Selection()
    crds = [(name, spec) for name, data in files.items() for spec in _crds(data, name)]
    if not crds:
        raise DecodeError(f"there is no CustomResourceDefinition in {', '.join(files)}")
    selection.check([_names_of(spec) for _, spec in crds])
    crds = [(name, spec) for name, spec in crds if selection.versions_of(_names_of(spec))]
    for version in versions:
        if not any(version in _names_of(spec).versions for _, spec in crds):
            raise DecodeError(f"{crds[0][0]}: {_lacks(crds[0][1], [version])}")

    source = Source()
    seen: dict[GVK, tuple[str, _Spec]] = {}
    for name, spec in crds:
        if not spec.versions:
            raise DecodeError(f"{name}: {_lacks(spec, ())}")
        chosen = _chosen(spec, selection.versions_of(_names_of(spec)), versions, source.notes)
        for version_spec in chosen:
            kind = _kind(spec, version_spec, name)
            if version_spec is not chosen[-1]:
                kind = dataclasses.replace(kind, name=kind.gvk.kind + pascal_case(kind.gvk.version))
            if kind.gvk not in seen:
                seen[kind.gvk] = name, spec
                source.kinds.append(kind)
                source.definitions[kind.definition] = version_spec.schema.root
            elif seen[kind.gvk][1] != spec:
                raise DecodeError(
                    f"{name}: {kind.gvk} is defined differently in {seen[kind.gvk][0]}"
                )
    return source
