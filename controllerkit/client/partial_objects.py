"""Writing back an object that was read: only what the code changed is changed.

A cache may keep less than the server has, and a class may know less. A cache that does marks each
object in `metadata.selfLink`, which every form of an object has and the server ignores. At the
write, the mark tells how to reduce the stored object in the same way. What differs between that
and the code's object is the edit.
"""

import secrets
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from controllerkit._json import Json
from controllerkit._text import printable
from controllerkit.client.raw_json import Members
from controllerkit.errors import Conflict, NotFound, PermanentError
from controllerkit.objects import (
    Key,
    classes_of,
    decoder,
    gvk_of,
    keep_unknown,
    kind_of,
    overlay,
    to_dict,
)

_MARK = "partial:"
_METADATA = "metadata"
_GUARDS = ("uid", "resourceVersion")
_encode = msgspec.json.encode
_transforms: "weakref.WeakValueDictionary[str, Reduction]" = weakref.WeakValueDictionary()
# An object may be written after the informer that it came from has gone.
_recent: "deque[Reduction]" = deque(maxlen=64)


class Reduction:
    """How one cache reduces the objects of a server.

    `transform` takes an object's JSON. `cached(key, version)` gives the JSON that the cache holds
    of that version, if it does. It must be a method, and does not keep its cache alive.
    """

    def __init__(
        self,
        metadata_only: bool,
        transform: Callable[[bytes], Any] | None = None,
        cached: Callable[[Key, str], bytes | None] | None = None,
    ) -> None:
        self._metadata_only, self._transform = metadata_only, transform
        self._cached = cached and weakref.WeakMethod(cached)
        self._name = _METADATA
        if transform is not None:
            self._name = secrets.token_hex(6)
            _transforms[self._name] = self
            _recent.append(self)

    def mark(self, members: Members, uid: str) -> None:
        """Mark an object that has only its metadata, without decoding it."""
        if self._metadata_only:
            mark = f',"selfLink":"{_MARK}{_METADATA}:{_tag(uid)}"}}'.encode()
            members["metadata"] = msgspec.Raw(bytes(members["metadata"])[:-1] + mark)

    def mark_transformed(self, obj: Json, uid: str, version: str) -> None:
        """Mark what the transform returned, and give it back the guards of a later write."""
        metadata = obj["metadata"] = obj.get("metadata") or {}
        metadata["selfLink"] = f"{_MARK}{self._name}:{_tag(uid)}"
        if uid:
            metadata["uid"] = uid
        if version:
            metadata["resourceVersion"] = version

    def reduce(self, stored: Json) -> Json:
        """What a read from this cache gives for `stored`, bar the mark."""
        metadata = {name: v for name, v in stored["metadata"].items() if name != "managedFields"}
        parts = ("apiVersion", "kind") if self._metadata_only else stored
        seen = {name: stored[name] for name in parts if name in stored} | {"metadata": metadata}
        if self._transform is None:
            return seen
        # The cache's own copy is right even if the transform gives another result each time.
        cached = self._cached and self._cached()
        if cached and (data := cached(Key.of(stored), metadata.get("resourceVersion", ""))):
            seen = msgspec.json.decode(data)
        else:
            seen = to_dict(self._transform(_encode(seen)))
        self.mark_transformed(seen, metadata.get("uid", ""), metadata.get("resourceVersion", ""))
        return seen


def was_read(obj: Any) -> bool:
    """Whether an object, in any form, came from a server and was not written by hand."""
    metadata = obj.get("metadata") if isinstance(obj, dict) else getattr(obj, "metadata", None)
    if isinstance(metadata, dict):
        uid, link = metadata.get("uid"), metadata.get("selfLink")
        dated = metadata.get("resourceVersion") or metadata.get("creationTimestamp")
    elif hasattr(metadata, "self_link"):
        assert metadata is not None
        uid, link = metadata.uid, metadata.self_link
        dated = metadata.resource_version or metadata.creation_timestamp
    else:
        return False
    return bool(uid and dated) or _is_mark(link)


def may_be_partial(body: Json) -> bool:
    """Whether `body`, from `to_dict`, went through a cache or a class that leaves things out."""
    return _is_mark((body.get("metadata") or {}).get("selfLink")) or bool(classes_of(body))


def is_reduced(link: object, uid: str) -> bool:
    """Whether this `selfLink` marks a cache's partial form of the object with this UID."""
    return _is_mark(link) and str(link).endswith(f":{_tag(uid)}")


def is_metadata_only(link: object) -> bool:
    """Whether this `selfLink` marks an object of which a cache kept only the metadata."""
    return isinstance(link, str) and link.startswith(f"{_MARK}{_METADATA}:")


def take_mark(body: Json) -> str | None:
    """Remove a cache's mark from `body`, and return it."""
    metadata = body.get("metadata") or {}
    return metadata.pop("selfLink") if _is_mark(metadata.get("selfLink")) else None


def whole_object(stored: Json | None, obj: Any) -> Json:
    """The JSON to store for `obj`, given the whole object as the server has it, if it does.

    Raises `NotFound` or `Conflict` unless `stored` has the `uid` and the version that `obj` names,
    and `PermanentError` if it is no longer known what `obj` was read without.
    """
    body = to_dict(obj)
    mark = take_mark(body)
    _check_current(stored, body)
    if stored is None:
        return body
    gvk = gvk_of(kind_of(obj))
    classes = [each for each in classes_of(body) if gvk_of(each) == gvk]
    if isinstance(kind := kind_of(obj), type) and kind not in classes:
        classes.append(kind)
    name, _, tag = (mark or "").removeprefix(_MARK).partition(":")
    # With another tag this is a copy, under a new name or for another cluster.
    if tag == _tag(stored["metadata"].get("uid", "")):
        seen = _reduction(name, body).reduce(stored)
        for each in classes:
            seen = _through(each, seen)
        seen["metadata"].pop("selfLink", None)
        try:
            whole: Json = overlay(stored, seen, body)
        except PermanentError as error:
            raise PermanentError(f"cannot write {_named(body)}: {error}") from None
        # Even if the code cleared these, what it never saw must not overwrite a newer version.
        whole["metadata"] |= {name: stored["metadata"].get(name) for name in _GUARDS}
        return whole
    forms = [stored]
    for each in classes[:-1]:
        forms.append(_through(each, forms[-1]))
    for each, form in reversed(list(zip(classes, forms, strict=False))):
        body = keep_unknown(each, form, body)
    return body


def _check_current(stored: Json | None, body: Json) -> None:
    """The server would revive the object, in an apply or for a kind that an update creates."""
    metadata = body.get("metadata") or {}
    guards = {name: metadata[name] for name in _GUARDS if metadata.get(name)}
    if stored is None:
        if guards:
            raise NotFound(f"cannot write {_named(body)}: it no longer exists", 404, "NotFound")
    elif any(stored["metadata"].get(name) != value for name, value in guards.items()):
        cause = "the object has been modified since it was read; read it again"
        raise Conflict(f"cannot write {_named(body)}: {cause}", 409, "Conflict")


def _reduction(name: str, body: Json) -> Reduction:
    if name == _METADATA:
        return Reduction(metadata_only=True)
    if (found := _transforms.get(name)) is None:
        raise PermanentError(
            f"cannot write {_named(body)}: it comes from a cache with a transform that this "
            "process no longer has, so what it lacks is unknown; read it again with client.get"
        )
    return found


def _through(cls: type[Any], data: Json) -> Json:
    return to_dict(decoder(cls)(_encode(data)))


def _is_mark(link: object) -> bool:
    return isinstance(link, str) and link.startswith(_MARK)


def _tag(uid: str) -> str:
    """Stands for the `uid`, which the code may clear."""
    return f"{zlib.crc32(uid.encode()):08x}"


def _named(body: Json) -> str:
    return printable(f'{body.get("kind")} "{Key.of(body)}"')
