"""Names for an owner's children. Clusters store them, so the same input must give the same name."""

import hashlib
import re
from typing import Any

from controllerkit._names import SERVICE_NAME
from controllerkit.objects.model.decode import metadata_of
from controllerkit.objects.model.keys import Key

_LONGEST = 63
_DIGITS = 10


def child_name(owner: Any, suffix: str) -> str:
    """A name for a child of `owner`, which is an object, a key or a name. It never changes.

    It is `<owner's name>-<suffix>` if that is valid for a Service: at most 63 lower-case letters,
    digits and hyphens, with a letter first. Otherwise it is made valid and shortened, and ends in a
    hash of both parts.
    """
    if not isinstance(suffix, str):
        raise TypeError(f"a suffix is text, not {type(suffix).__name__}")
    if isinstance(owner, str):
        name: str | None = owner
    else:
        name = owner.name if isinstance(owner, Key) else metadata_of(owner).name
    if not name or not suffix:
        raise ValueError("child_name needs an owner that has a name, and a suffix")
    plain = f"{name}-{suffix}"
    if SERVICE_NAME.fullmatch(plain):
        return plain
    digest = hashlib.sha256(f"{name}/{suffix}".encode()).hexdigest()[:_DIGITS]
    stem = re.sub(r"[^a-z0-9]+", "-", plain.encode("ascii", "replace").decode().lower()).strip("-")
    if not stem[:1].isalpha():
        stem = f"x{stem}"
    return f"{stem[: _LONGEST - _DIGITS - 1].rstrip('-')}-{digest}"
