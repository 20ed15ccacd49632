"""An object as it should be, and the terms on which it is applied."""

import hashlib
import importlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, get_args

import msgspec

from controllerkit._text import printable
from controllerkit.apply._fields import Json
from controllerkit.apply._initial import Path, check_path, parse_path
from controllerkit.apply._ownership import HOLDS_DATA
from controllerkit.client import ApiResource
from controllerkit.errors import PermanentError
from controllerkit.kinds import lookup
from controllerkit.objects import GVK, Key, Resource, apply_body, to_json

Recreate = Literal["Orphan", "Background", "Foreground"]

_encode = msgspec.json.Encoder(enc_hook=to_json).encode


class BadArgument(PermanentError, ValueError):
    """A mistake in the call, which would fail again on a retry."""


class Desired:
    """`obj`, in any of its forms, as it should be stored under `key`.

    `owner` is an owner reference to add. The body is made only when it is needed, since most
    applies find by the fingerprint that there is nothing to do.
    """

    def __init__(
        self,
        obj: Any,
        resource: ApiResource,
        key: Key,
        *,
        owner: Json | None = None,
        initial: Iterable[str] = (),
        recreate: Recreate | None = None,
        take_over: Iterable[str] = (),
    ) -> None:
        self.obj = obj
        self.resource = resource
        self.key = key
        self.owner = owner
        self.recreate = recreate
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
    def fingerprint(self) -> bytes:
        """Equal for equal bodies and terms. It is made without a walk through `obj` in Python."""
        if self._fingerprint is None:
            terms = (id(type(self.obj)), self.owner, self._initial, self.take_over)
            try:
                data = _encode((terms, self.obj))
            except (TypeError, ValueError, RecursionError):
                data = _encode((terms, self.body))  # Making the body converts it or raises.
            self._fingerprint = hashlib.sha256(data).digest()[:16]
        return self._fingerprint

    @cached_property
    def body(self) -> Json:
        """The body of the apply that creates the object. Callers share it, and must not edit it."""
        body = apply_body(self.obj, self.resource.gvk)
        metadata = body["metadata"]
        # An object that was read has these two, and they would act as preconditions.
        for name in ("uid", "resourceVersion", "namespace"):
            metadata.pop(name, None)
        if self.key.namespace:
            metadata["namespace"] = self.key.namespace
        if "status" in self.resource.subresources:
            body.pop("status", None)  # The server ignores it, so it would never look applied.
        if (owner := self.owner) is not None:
            given = metadata.get("ownerReferences") or ()
            others = [each for each in given if each.get("uid") != owner["uid"]]
            metadata["ownerReferences"] = [*others, owner]
        return body

    @cached_property
    def initial(self) -> list[Path]:
        """The parsed paths of `initial`. Raises `BadArgument` for one that names no field."""
        paths = []
        for text in self._initial:
            try:
                paths.append(path := parse_path(text))
                try:
                    check_path(path, self.body, None)
                except ValueError:
                    check_path(path, self.body, self._declaring_class())
            except ValueError as error:
                message = f"the initial path {text!r} of {self} leads nowhere: {error}"
                raise BadArgument(printable(message)) from None
        return paths

    def _declaring_class(self) -> type[Any] | None:
        if isinstance(self.obj, Resource):
            return type(self.obj)
        return _built_in_class(self.resource.gvk)


def checked_names(keyword: str, given: Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        names = tuple(given)
        if all(isinstance(name, str) and name for name in names):
            return names
    raise BadArgument(f"{keyword} takes a list of strings that are not empty, not {given!r}")


def _built_in_class(gvk: GVK) -> type[Any] | None:
    if lookup(gvk) is None:
        return None
    package = gvk.group.partition(".")[0] or "core"
    module = importlib.import_module(f"controllerkit.kinds.{package}.{gvk.version}")
    return getattr(module, gvk.kind, None)
