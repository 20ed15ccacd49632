"""Digests of the parts of a body, by which `recreate` knows what we changed, also after a restart.

The live object cannot tell: a mutating webhook may have rewritten a field that is now immutable, so
that the very body which made the object is refused. A part is a member of `spec`, or a member of
the object other than its type, `metadata`, `spec` and `status`.
"""

import hashlib
from collections.abc import Iterator

import msgspec

from controllerkit._json import Json, canonical
from controllerkit.apply.field_sets import Steps, path_text, value_at

_NO_CONTENT = ("apiVersion", "kind", "metadata", "status")
_decode = msgspec.json.Decoder(dict[str, str]).decode


def _parts(body: Json) -> Iterator[Steps]:
    for name, value in body.items():
        if name == "spec" and isinstance(value, dict):
            yield from (("f:spec", f"f:{inner}") for inner in value)
        elif name not in _NO_CONTENT:
            yield (f"f:{name}",)


def part_of(steps: Steps) -> str:
    """The path of the part in which a field lies, or nothing for one that is no content."""
    if steps[0][2:] in _NO_CONTENT:
        return ""
    return path_text(steps[: 2 if steps[0] == "f:spec" else 1])


def digests_of(body: Json) -> str:
    """The value of the annotation: a JSON object with a digest for each part's path."""
    digests = {
        path_text(part): hashlib.sha256(canonical(value_at(body, part))).hexdigest()[:16]
        for part in _parts(body)
    }
    return canonical(digests).decode()


def changed_parts(now: str, before: str) -> set[str] | None:
    """The paths whose digests differ, or `None` if `before` is no such annotation."""
    try:
        return {path for path, _ in _decode(now).items() ^ _decode(before).items()}
    except msgspec.DecodeError:
        return None
