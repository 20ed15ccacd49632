"""An object as it should be, and the terms on which it is applied."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, get_args

import msgspec

from controllerkit._json import Json
from controllerkit._text import printable
from controllerkit.apply.additions import annotation_for, listed
from controllerkit.apply.digests import digests_of
from controllerkit.apply.field_sets import FieldSet, annotation_steps, subset_at
from controllerkit.apply.initial import Path, check_path, parse_path, with_live_values
from controllerkit.apply.ownership import (
    DIGESTS,
    HOLDS_DATA,
    MADE_BY,
    PRUNE,
    SET_LABEL,
    check_annotations,
    mentions_mark,
    without_marks,
)
from controllerkit.client import ApiResource, is_metadata_only, is_reduced, was_read
from controllerkit.errors import PermanentError
from controllerkit.kinds import built_in_class
from controllerkit.objects import Key, Resource, apply_body, metadata_of, to_json
from controllerkit.watch import Entry

Recreate = Literal["Orphan", "Background", "Foreground"]

_encode = msgspec.json.Encoder(enc_hook=to_json).encode
_MADE_BY = annotation_steps(MADE_BY)


class BadArgument(PermanentError, ValueError):
    """A mistake in the call, which would fail again on a retry."""


class Desired:
    """`obj`, in any of its forms, as it should be stored under `key`.

    `owner` is an owner reference to add, and `made_by` a field manager to name on an object that is
    created. `former` is our earlier field manager, whose applies of this child become ours. The
    body is made only when it is needed, since most applies find by the fingerprint that there is
    nothing to do.
    """

    def __init__(
        self,
        obj: Any,
        resource: ApiResource,
        key: Key,
        *,
        owner: Json | None = None,
        made_by: str | None = None,
        former: str | None = None,
        initial: Iterable[str] = (),
        recreate: Recreate | None = None,
        take_over: Iterable[str] = (),
        in_set: bool = False,
    ) -> None:
        self.obj = obj
        self.resource = resource
        self.key = key
        self.owner = owner
        self.recreate = recreate
        self.former = former
        self.made_by = made_by
        self._in_set = in_set
        self._fingerprint: bytes | None = None
        self.take_over = () if take_over == () else checked_names("take_over", take_over)
        self._initial = () if initial == () else checked_names("initial", initial)
        if recreate is None:
            return
        if recreate not in get_args(Recreate):
            raise BadArgument(
                f'recreate must be "Orphan", "Background" or "Foreground", not {recreate!r}'
            )
        if (resource.gvk.group, resource.gvk.kind) in HOLDS_DATA:
            raise BadArgument(f"recreate is refused for {self}: deleting it would destroy data")

    def __str__(self) -> str:
        return printable(f'{self.resource.gvk.kind} "{self.key}"')

    def __repr__(self) -> str:
        return f"<Desired {self}>"

    @property
    def has_initial(self) -> bool:
        return bool(self._initial)

    @property
    def _is_secret(self) -> bool:
        return self.resource.gvk[::2] == ("", "Secret")

    @property
    def fingerprint(self) -> bytes:
        """Equal for equal bodies and terms. It is made without a walk through `obj` in Python."""
        if self._fingerprint is None:
            terms = (id(type(self.obj)), self.owner, self._initial, self.take_over, self.recreate)
            try:
                data = _encode((terms, self.obj))
            except (TypeError, ValueError, RecursionError):
                data = _encode((terms, self.body))  # Making the body converts it or raises.
            self._fingerprint = hashlib.sha256(data).digest()[:16]
        return self._fingerprint

    @cached_property
    def body(self) -> Json:
        """The body of the apply that creates the object. Callers share it, and must not edit it."""
        _ = self.initial  # A wrong path must fail before the object exists.
        return self._marked(self._given, made_here=True)

    def uid_as_read(self, live: Entry | None) -> str | None:
        """The UID of the object that `obj` was read as, or `None` if it stands for itself.

        Clearing the UID makes a whole object do that, but not a cache's partial form of `live`.
        """
        if not was_read(self.obj):
            return None
        read = metadata_of(self.obj)
        return read.uid or (live.uid if live and is_reduced(read.self_link, live.uid) else None)

    def check_is_whole(self, live: Entry | None) -> None:
        """Raise if applying `obj` as it is would lose what a cache left out of it."""
        link = metadata_of(self.obj).self_link if was_read(self.obj) else None
        if is_metadata_only(link) or (live is not None and is_reduced(link, live.uid)):
            raise BadArgument(
                f"cannot apply {self} as a whole, since it comes from a cache that leaves parts "
                "out; read it with live=True"
            )

    def body_for(self, stored: Json, owned: FieldSet | None) -> Json:
        """The body of an apply to `stored`, of which our earlier applies own `owned`."""
        body = self._given
        if self._initial:
            body = with_live_values(body, self.initial, stored, owned or None)
        made_here = subset_at(owned or {}, _MADE_BY) is not None
        added = None
        if self.made_by and not made_here and has_content(body):
            added = listed(stored, owned, self.made_by)
        return self._marked(body, made_here=made_here, added=added)

    def body_after(self, replaced: Json) -> Json:
        """The body that creates the object again, with the values that `initial` had in the old."""
        return self._marked(
            with_live_values(self._given, self.initial, replaced, {}), made_here=True
        )

    @cached_property
    def digests(self) -> str:
        return digests_of(with_live_values(self._given, self.initial, {}, None))

    @property
    def has_initial_secret(self) -> bool:
        """Whether it is a Secret with a value that is set only once."""
        return self._is_secret and any(path[0] == "data" for path in self.initial)

    def _marked(self, body: Json, *, made_here: bool, added: str | None = None) -> Json:
        marks = {MADE_BY: self.made_by} if made_here and self.made_by else {}
        if added is not None and self.made_by:
            marks[annotation_for(self.made_by)] = added
        if self.recreate is not None:
            marks[DIGESTS] = self.digests
        if self.owner and self.has_initial_secret:
            marks[PRUNE] = "disabled"  # A value that is set only once cannot be made again.
        if not marks:
            return body
        annotations = marks | (body["metadata"].get("annotations") or {})
        return body | {"metadata": body["metadata"] | {"annotations": annotations}}

    @cached_property
    def initial(self) -> list[Path]:
        """The parsed paths of `initial`. Raises `BadArgument` for one that names no field."""
        paths: list[Path] = []
        for text in self._initial:
            try:
                path = parse_path(text)
                if self._is_secret and path[0] == "stringData":
                    path = ("data", *path[1:])  # That is how it is sent and stored.
                paths.append(path)
                try:
                    check_path(path, self._given, None)
                except ValueError:
                    check_path(path, self._given, self._declaring_class())
            except ValueError as error:
                message = f"the initial path {text!r} of {self} leads nowhere: {error}"
                raise BadArgument(printable(message)) from None
        return paths

    @cached_property
    def _given(self) -> Json:
        """The body without our marks."""
        body = apply_body(self.obj, self.resource.gvk)
        metadata = body["metadata"]
        # A copy of another object has these two, and they would act as preconditions.
        for name in ("uid", "resourceVersion", "namespace"):
            metadata.pop(name, None)
        if self.key.namespace:
            metadata["namespace"] = self.key.namespace
        if "status" in self.resource.subresources:
            body.pop("status", None)  # The server ignores it, so it would never look applied.
        if isinstance(annotations := metadata.get("annotations"), dict) and annotations:
            try:
                check_annotations(annotations)
            except ValueError as error:
                raise BadArgument(f"cannot write {self}: {error}") from None
        labels = metadata.get("labels")
        if isinstance(labels, dict) and SET_LABEL in labels and not self._in_set:
            read = metadata_of(self.obj)
            if read.uid or read.creation_timestamp:
                del labels[SET_LABEL]  # A copy of a member is no member.
        if (owner := self.owner) is not None:
            given = metadata.get("ownerReferences") or ()
            others = [each for each in given if each.get("uid") != owner["uid"]]
            metadata["ownerReferences"] = [*others, owner]
        return without_marks(body) if mentions_mark(_encode(body)) else body

    def _declaring_class(self) -> type[Any] | None:
        if isinstance(self.obj, Resource):
            return type(self.obj)
        return built_in_class(self.resource.gvk)


def has_content(body: Json) -> bool:
    return any(v for name, v in body.items() if name not in ("apiVersion", "kind", "metadata"))


def checked_names(keyword: str, given: Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        names = tuple(given)
        if all(isinstance(name, str) and name for name in names):
            return names
    raise BadArgument(f"{keyword} takes a list of strings that are not empty, not {given!r}")
