"""A cached object: its JSON bytes beside a small decoded header.

Entries are built from undecoded members, never from dicts, and never change afterwards.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from controllerkit._log import log
from controllerkit._masking import masking_objects
from controllerkit._opaque import Opaque
from controllerkit._text import describe
from controllerkit.client import Members, Reduction, split_members
from controllerkit.errors import DecodeError
from controllerkit.objects import GVK, Key, to_dict

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_NOTHING: Mapping[Any, Any] = {}
_Managers = tuple[Mapping[tuple[str, str], bytes], tuple[str, ...], tuple[str, ...]]
_UNMANAGED: _Managers = (_NOTHING, (), ())
_MANAGED = b',"managedFields":['
_PLAIN_ENTRIES = 200  # With fewer objects, the compressor would take more memory than it saves.
_PLAIN_BYTES = 400  # Smaller objects are not compressed, since they are little of their entry.
_LEVEL = -7  # Against level -1, this packs and reads about a third faster, into a sixth more bytes.
_SAMPLE_EVERY = 25
_DICTIONARY_BYTES = 16_384
_SHARED_VALUES = 4096
_SHARED_BY_AN_ENTRY, _SPARE_VALUES = 2, 32
_SHARED_BYTES = 2048


class Owner(msgspec.Struct, rename="camel", frozen=True, gc=False):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = None


class Header(msgspec.Struct, rename="camel", gc=False):
    """The part of `metadata` that is needed without decoding the object."""

    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    deletion_timestamp: str | None = None
    labels: dict[str, str] | None = None
    owner_references: tuple[Owner, ...] | None = None
    finalizers: tuple[str, ...] = ()


class _Versioned(msgspec.Struct, rename="camel", gc=False):
    resource_version: str = ""


class _Managed(msgspec.Struct, gc=False):
    manager: str = ""
    operation: str = ""
    subresource: str = ""
    api_version: str = msgspec.field(default="", name="apiVersion")
    fields: Raw = msgspec.field(default=Raw(b"{}"), name="fieldsV1")


class Entry(Opaque, gc=False):
    """`managed` maps (field manager, operation) to `fieldsV1`, for our own field managers only.

    `managers` names all field managers, bar those of subresources, if one of them is ours.
    `other_version` names those of ours whose last apply went through another `apiVersion`.
    """

    key: Key
    uid: str
    version: str
    generation: int
    terminating: bool
    labels: Mapping[str, str]
    owner: Owner | None
    managed: Mapping[tuple[str, str], bytes]
    packed: bytes
    unpack: Callable[[bytes], bytes] | None = None
    finalizers: tuple[str, ...] = ()
    managers: tuple[str, ...] = ()
    other_version: tuple[str, ...] = ()

    @property
    def data(self) -> bytes:
        """The object as JSON."""
        return self.packed if self.unpack is None else self.unpack(self.packed)


_decode_header = msgspec.json.Decoder(Header).decode
_decode_versioned = msgspec.json.Decoder(_Versioned).decode
_decode_managed = msgspec.json.Decoder(list[_Managed] | None).decode


def cut_managed_fields(members: Members) -> bytes | None:
    """Take `metadata.managedFields` out of `members`, and return it. No value is decoded."""
    data = bytes(members["metadata"])
    at = data.find(_MANAGED)
    # Built-in kinds have it last, which saves parsing it again. In valid JSON these bytes can only
    # be a member's name, and if one `]` follows, right before the last `}`, it ends that member.
    if at > 0 and data.find(b"]", at) == len(data) - 2:
        members["metadata"] = Raw(data[:at] + b"}")
        return data[at + len(_MANAGED) - 1 : -1]
    metadata = split_members(data)
    if (managed := metadata.pop("managedFields", None)) is None:
        return None
    members["metadata"] = Raw(_encode(metadata))
    return bytes(managed)


def header_of(members: Members) -> Header:
    return _from_metadata(_decode_header, members)


def version_of(members: Members) -> str:
    """The resourceVersion of an object, or of a bookmark, which has no name."""
    return _from_metadata(_decode_versioned, members).resource_version


def _from_metadata(decode: Callable[[Raw], T], members: Members) -> T:
    try:
        try:
            return decode(members["metadata"])
        except RecursionError:
            # `managedFields` is as deep as the object, and msgspec recurses into what it skips.
            shallow = dict(members)
            cut_managed_fields(shallow)
            return decode(shallow["metadata"])
    except (KeyError, RecursionError, msgspec.DecodeError) as error:
        raise DecodeError(f"an object has no valid metadata: {error}") from None


class EntryMaker:
    """Makes the entries of one cache, which share equal labels and a compression dictionary."""

    def __init__(
        self,
        *,
        manager: str | None = None,
        field_manager: str | None = None,
        transform: Callable[[bytes], Any] | None = None,
        reduction: Reduction | None = None,
        compress: bool = True,
    ) -> None:
        """`managedFields` are kept for the controllers of `manager`, or for `field_manager`.

        With `field_manager`, every entry lists its `managers`, whether or not that is among them.
        `reduction` marks the objects as partial.
        """
        self._ours = f"{manager}/" if manager else field_manager
        self._mention = f'"{manager}/'.encode() if manager else b""
        self._transform = transform
        self._reduction = reduction
        self._type: Members = {}
        self._api_version = ""
        self._shared: dict[Any, Any] = {}
        self._samples: list[bytes] | None = [] if compress else None
        self._plain = 0
        self._pack: Callable[[bytes], bytes] | None = None
        self._unpack: Callable[[bytes], bytes] | None = None

    def set_type(self, gvk: GVK) -> None:
        """Set the kind of entries. List items lack one, or have `PartialObjectMetadata`."""
        self._api_version = gvk.api_version
        self._type = {"apiVersion": Raw(_encode(gvk.api_version)), "kind": Raw(_encode(gvk.kind))}

    def make(self, members: Members, header: Header | None = None) -> Entry:
        """Changes `members`. Pass `header` only if it is at hand: it is cheaper to decode here."""
        try:
            managed = cut_managed_fields(members)
        except KeyError:
            managed = None  # It has no metadata, which the next line reports.
        header = header or header_of(members)
        if self._reduction is not None:
            self._reduction.mark(members, header.uid)
        data = _encode({**self._type, **members, **self._type})
        if self._transform is not None:
            data = self._transformed(self._transform, data, header)
        unpack = None
        if len(data) > _PLAIN_BYTES:
            if self._pack is not None:
                data, unpack = self._pack(data), self._unpack
            elif self._samples is not None:
                self._learn(self._samples, data)
        labels = header.labels
        owner = None
        for reference in header.owner_references or ():
            if reference.controller:
                owner = self._share(reference, reference)
                break
        ours, managers, other_version = (
            self._our_fields(managed, members) if self._ours and managed else _UNMANAGED
        )
        return Entry(
            Key(sys.intern(header.namespace), header.name),
            header.uid,
            header.resource_version,
            header.generation,
            header.deletion_timestamp is not None,
            self._share(tuple(labels.items()), labels) if labels else _NOTHING,
            owner,
            ours,
            bytes(memoryview(data)),  # Encoder and compressor both return oversized buffers.
            unpack,
            header.finalizers and self._share(header.finalizers, header.finalizers),
            managers,
            other_version,
        )

    def trim(self, entries: int) -> None:
        """Forget the shared values once they far outnumber the entries that could use them."""
        if len(self._shared) > _SHARED_BY_AN_ENTRY * entries + _SPARE_VALUES:
            self._shared.clear()

    def _transformed(self, transform: Callable[[bytes], Any], data: bytes, header: Header) -> bytes:
        """An object on which the user's transform fails is kept as it is, not lost."""
        try:
            obj = to_dict(transform(data))
            if self._reduction is not None:
                self._reduction.mark_transformed(obj, header.uid, header.resource_version)
            return _encode(obj)
        except Exception as error:
            key = Key(header.namespace, header.name)
            with masking_objects(data):
                log.warning("transform failed", key=str(key), error=describe(error))
            return data

    def _our_fields(self, managed: bytes, members: Members) -> _Managers:
        if self._mention not in managed:
            return _UNMANAGED
        assert self._ours is not None
        try:
            records = _decode_managed(managed) or []
        except RecursionError:
            return _UNMANAGED
        version = self._api_version or msgspec.json.decode(members.get("apiVersion", b'""'))
        names: tuple[str, ...] = ()
        other_version: tuple[str, ...] = ()
        ours = {}
        for record in records:
            if not record.subresource:
                names += (record.manager,)
                if record.manager.startswith(self._ours):
                    ours[record.manager, record.operation] = bytes(record.fields)
                    if record.operation == "Apply" and record.api_version != version:
                        other_version += (record.manager,)
        # The table of shared values outlives entries, so it must not hold large ones.
        if sum(map(len, ours.values())) <= _SHARED_BYTES:
            ours = self._share(tuple(ours.items()), ours)
        return ours, self._share(names, names), other_version

    def _share(self, identity: Any, value: Any) -> Any:
        if len(self._shared) >= _SHARED_VALUES:
            self._shared.clear()
        return self._shared.setdefault(identity, value)

    def _learn(self, samples: list[bytes], data: bytes) -> None:
        """Objects of one kind resemble each other, so a few of them make a good dictionary."""
        if self._plain % _SAMPLE_EVERY == 0:
            samples.append(data[: _DICTIONARY_BYTES // 2])
        self._plain += 1
        if self._plain < _PLAIN_ENTRIES:
            return
        import zstandard

        dictionary = zstandard.ZstdCompressionDict(
            b"".join(samples)[-_DICTIONARY_BYTES:], dict_type=zstandard.DICT_TYPE_RAWCONTENT
        )
        dictionary.precompute_compress(level=_LEVEL)
        decompress = zstandard.ZstdDecompressor(dict_data=dictionary).decompress
        lock = threading.Lock()

        def unpack(packed: bytes) -> bytes:
            # Synchronous reconciles read from threads, and a decompressor serves one at a time.
            with lock:
                return decompress(packed)

        self._pack = zstandard.ZstdCompressor(level=_LEVEL, dict_data=dictionary).compress
        self._unpack, self._samples = unpack, None
