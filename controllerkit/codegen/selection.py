"""Chooses kinds and versions from the CRDs of a bundle, by the names that kubectl takes."""

from collections.abc import Sequence
from typing import NamedTuple

from controllerkit._text import suggestion


class CrdNames(NamedTuple):
    """What a CRD can be selected by. `names` are its kind, plural and short names."""

    group: str
    names: tuple[str, ...]
    versions: tuple[str, ...]


class Selection(NamedTuple):
    """The values of `--kind` and `--group`. With neither, every CRD is chosen."""

    kinds: Sequence[str] = ()
    groups: Sequence[str] = ()

    def versions_of(self, crd: CrdNames) -> list[str | None]:
        """The versions that are asked of this CRD, in order. `None` leaves the choice open."""
        if not self.kinds and not self.groups:
            return [None]
        asked = [each for text in self.groups for each in _by_group(text, crd)]
        return asked + [each for text in self.kinds for each in _by_kind(text, crd)]

    def check(self, crds: Sequence[CrdNames]) -> None:
        """Raise `ValueError` for a name that chooses nothing."""
        for text in self.groups:
            if not any(_by_group(text, crd) for crd in crds):
                known = {f"{each.group}/{version}" for each in crds for version in each.versions}
                has = ", ".join(sorted(known))
                raise ValueError(f"the files have no group {text!r}; they have {has}")
        for text in self.kinds:
            if not any(_by_kind(text, crd) for crd in crds):
                spellings = {
                    spelling
                    for group, (kind, *_), versions in crds
                    for spelling in (kind, *(f"{group}/{version}/{kind}" for version in versions))
                }
                hint = suggestion(text, sorted(spellings))
                raise ValueError(f"the files have no kind {text!r}{hint}")


def _by_group(text: str, crd: CrdNames) -> list[str | None]:
    group, _, version = text.partition("/")
    return [version or None] if group == crd.group and version in ("", *crd.versions) else []


def _by_kind(text: str, crd: CrdNames) -> list[str | None]:
    """`Widget`, `wdg`, `widgets.example.com`, `widgets.v1.example.com`, `example.com/v1/Widget`."""
    if text.count("/") == 2:
        group, version, name = text.split("/")
        text = f"{name}.{version}.{group}"
    name, _, qualifier = text.lower().partition(".")
    if name not in map(str.lower, crd.names):
        return []
    if not qualifier or f"{crd.group}.".startswith(f"{qualifier}."):
        return [None]
    return [each for each in crd.versions if qualifier in (each, f"{each}.{crd.group}")]
