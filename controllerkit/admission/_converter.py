"""Converters, and converting one object between any two versions of its kind.

A conversion loses nothing, or it fails. Its result has been read by the target's class and
converted back, and whatever that round trip loses travels in the object's annotation.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from controllerkit._json import Json, canonical
from controllerkit._log import log
from controllerkit.admission import _drafts
from controllerkit.admission._preserved import ANNOTATION, difference, parse, render, restore
from controllerkit.errors import DecodeError, Error
from controllerkit.objects import Key, Resource, Shape, check_versions, decoder, shape_of, to_dict

Other = TypeVar("Other", bound=Resource)
Hub = TypeVar("Hub", bound=Resource)

MAX_ANNOTATIONS = 256 * 1024  # The server's limit for all annotations of an object.

_HEAD = ("apiVersion", "kind", "metadata")


class Converter:
    """Converts between a version of a kind and its `hub`, the version that is stored.

    `up` takes an instance of `version` and returns one of `hub`, and `down` does the reverse. They
    are plain functions of their argument alone, and run in a thread. Metadata is carried over for
    them, and what a version cannot express is kept in an annotation. All converters of a kind have
    the same hub.

    Labels and annotations on a result are added to the object's. To remove some, a function passes
    `metadata=old.metadata` on without them.
    """

    def __init__(
        self,
        version: type[Other],
        hub: type[Hub],
        *,
        up: Callable[[Other], Hub],
        down: Callable[[Hub], Other],
    ) -> None:
        for cls in (version, hub):
            if not (isinstance(cls, type) and issubclass(cls, Resource)):
                raise TypeError(f"a Converter takes two Resource classes, not {cls!r}")
        if version is hub:
            raise TypeError(f"a Converter takes two versions, not {hub.__name__} twice")
        check_versions([version, hub])
        for name, fn in (("up", up), ("down", down)):
            if not callable(fn) or inspect.iscoroutinefunction(fn):
                raise TypeError(f"a Converter's {name} is a plain `def` that takes one object")
        self.version: type[Resource] = version
        self.hub: type[Resource] = hub
        self.up: Callable[[Any], Any] = up
        self.down: Callable[[Any], Any] = down


class Unconvertible(Error):
    """Why an object has no form in another version. The text holds none of the object's values."""


class Versions:
    """The converters of one kind. `classes` are its versions, with the hub first."""

    def __init__(self, converters: Iterable[Converter]) -> None:
        converters = list(converters)
        hub = converters[0].hub
        self.classes = [hub]
        self._directions: dict[str, tuple[_Direction, _Direction]] = {}
        for each in converters:
            if each.hub is not hub:
                raise ValueError(
                    f"{each.version.__name__} converts to {each.hub.__name__}, but "
                    f"{converters[0].version.__name__} to {hub.__name__}; all converters of a kind "
                    "need the same second class, or some versions cannot reach each other"
                )
            if each.version.api_version in self._directions:
                raise ValueError(f"two converters are for {each.version.api_version}/{hub.kind}")
            self.classes.append(each.version)
            self._directions[each.version.api_version] = (
                _Direction("up", each.version, hub, each.up),
                _Direction("down", hub, each.version, each.down),
            )

    def convert(self, obj: Json, api_version: str) -> Json:
        """The object in that version, or `Unconvertible`."""
        hub, source = self.classes[0].api_version, obj["apiVersion"]
        for version in (source, api_version):
            if version != hub and version not in self._directions:
                raise Unconvertible(f"there is no Converter for {version}")
        if source == api_version:
            return obj
        draft = _drafts.is_draft(obj.get("metadata") or {})
        if source != hub:
            up, down = self._directions[source]
            obj = _step(obj, up, down, draft)
        if api_version != hub:
            up, down = self._directions[api_version]
            obj = _step(obj, down, up, draft)
        annotations = obj["metadata"].get("annotations", {})
        size = sum(len(text.encode()) for pair in annotations.items() for text in pair)
        if size > MAX_ANNOTATIONS:
            raise Unconvertible(
                f"with what {api_version} cannot express, its annotations take {size} bytes, "
                f"and the server allows {MAX_ANNOTATIONS}"
            )
        return obj


class _Direction:
    """One of a converter's two functions, from JSON to JSON."""

    def __init__(
        self, name: str, source: type[Resource], target: type[Resource], fn: Callable[[Any], Any]
    ) -> None:
        self.source = source
        self.target = target
        self.version = source.api_version.rpartition("/")[2]
        self._name = f"{name}, from {source.__name__} to {target.__name__},"
        self._fn = fn
        self._model: Json | None = None

    @functools.cached_property
    def shape(self) -> Shape:
        return shape_of(self.source)

    def __call__(self, obj: Json, draft: bool) -> Json:
        whole = _drafts.filled(obj, self.shape) if draft else obj
        try:
            result = self._call(whole)
        except Unconvertible:
            if whole == obj or self._model is None:
                raise
            # The user's function may reject the empty values that filled the draft. So fill it from
            # the last whole object, which the server converts just before its draft. Wrong values
            # do no harm, since the server keeps none of a draft's.
            return self._call(_drafts.filled(obj, self.shape, self._model))
        if whole == obj:
            self._model = obj
        return result

    def normal(self, obj: Json, draft: bool) -> Json:
        """The object with its class's defaults added, and otherwise unchanged."""
        whole = _drafts.filled(obj, self.shape) if draft else obj
        result: Json = _with_defaults(obj, whole, to_dict(self._read(whole)))
        return result

    def _read(self, obj: Json) -> Any:
        # The server sorts the keys of maps, so a function must never see them in another order.
        try:
            return decoder(self.source)(canonical(obj))
        except DecodeError as error:
            raise Unconvertible(str(error)) from None

    def _call(self, obj: Json) -> Json:
        given = self._read(obj)
        try:
            made = self._fn(given)
            result = to_dict(made) if isinstance(made, self.target) else {}
        except Exception as error:
            # The text of a foreign exception may hold the object's values. The log has it.
            detail = f": {error}" if isinstance(error, Error) else ""
            raise Unconvertible(f"{self._name} raised {type(error).__name__}{detail}") from error
        if (result.get("apiVersion"), result.get("kind")) != (self.target.api_version, obj["kind"]):
            raise Unconvertible(f"{self._name} returned an instance of {type(made).__name__}")
        # The server lets a conversion change only labels and annotations. A function that passes
        # the metadata on decides what they are, and any other can only add some.
        metadata = dict(obj["metadata"])
        for name in ("labels", "annotations"):
            carried = {} if made.metadata is given.metadata else metadata.get(name) or {}
            metadata[name] = carried | result["metadata"].get(name, {})
        return result | {"metadata": metadata}


def _step(obj: Json, forth: _Direction, back: _Direction, draft: bool) -> Json:
    """Convert to or from the hub. Put back what the target had lost, and keep what is lost now."""
    received = obj.get("metadata") or {}
    annotations = dict(received.get("annotations") or {})
    if (changes := parse(annotations.pop(ANNOTATION, "{}"))) is None:
        log.warning("ignoring a garbled annotation", annotation=ANNOTATION, key=str(Key.of(obj)))
        changes = {}
    prefixes = _drafts.mark_prefix(forth.version), _drafts.mark_prefix(back.version)
    own = {name: text for name, text in annotations.items() if not name.startswith(prefixes)}
    metadata = {name: value for name, value in received.items() if name != "managedFields"}
    obj = obj | {"metadata": metadata | {"annotations": own}}

    converted, original = forth(obj, draft), _body(forth.normal(obj, draft))
    head, plain = {name: converted[name] for name in _HEAD}, _body(converted)
    body, returned = plain, _body(back(converted, draft))

    def agrees(candidate: Any) -> bool:
        try:
            seen = _body(back(candidate | head, draft)) if isinstance(candidate, dict) else None
        except Unconvertible:
            return False
        return _is_either(seen, original, returned)

    if (change := changes.pop(back.version, None)) is not None:
        body = _body(restore(change, plain, agrees))
        if draft and change.marked:
            body = _drafts.only_marked(back.version, plain, body, annotations)
        returned = _body(back(body | head, draft))

    metadata = received | {name: head["metadata"][name] for name in ("labels", "annotations")}
    changes.pop(forth.version, None)
    if (lost := difference(returned, original)) is not None:
        changes[forth.version], lost.marked = lost, draft
        if draft:
            metadata["annotations"] |= _drafts.marks(forth.version, returned, original)
    if changes:
        metadata["annotations"][ANNOTATION] = render(changes)
    if draft:
        body = _drafts.without_defaults(body, back.shape, obj)
    return head | body | {"metadata": {k: value for k, value in metadata.items() if value != {}}}


def _body(obj: Json) -> Json:
    return {name: value for name, value in obj.items() if name not in _HEAD}


def _with_defaults(value: Any, read: Any, written: Any) -> Any:
    """`value`, plus the fields that the class added when it had `read` it and `written` it back."""
    sides = (value, read, written)
    if all(isinstance(side, dict) for side in sides):
        added = {name: each for name, each in written.items() if name not in read}
        return added | {
            name: _with_defaults(each, read[name], written.get(name))
            for name, each in value.items()
        }
    if all(isinstance(side, list) and len(side) == len(value) for side in sides):
        return list(map(_with_defaults, value, read, written))
    return value


def _is_either(value: Any, one: Any, other: Any) -> bool:
    """Whether each field of `value` is as in `one` or as in `other`."""
    if value in (one, other):
        return True
    sides = (value, one, other)
    if all(isinstance(side, dict) for side in sides):
        names = value.keys() | one.keys() | other.keys()
        return all(_is_either(*(side.get(name) for side in sides)) for name in names)
    if all(isinstance(side, list) and len(side) == len(value) for side in sides):
        return all(map(_is_either, value, one, other))
    return False
