"""Answers ConversionReviews. If one object fails, the whole review does, and names that object.

One object that cannot be converted fails every list of its kind and stalls the watches, and the
API server then asks again every second. So failures are remembered by key: for `health()`, for the
metrics, and to log each only now and then.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

import anyio.to_thread
import msgspec

from controllerkit._bounded import BoundedDict
from controllerkit._json import Json
from controllerkit._log import log
from controllerkit._text import printable
from controllerkit.admission._converter import Converter, Unconvertible, Versions
from controllerkit.admission._drafts import is_draft
from controllerkit.errors import DecodeError
from controllerkit.objects import CONVERSION_PATH, Key

_API_VERSION = "apiextensions.k8s.io/v1"
_REMEMBERED = 100
_QUIET_SECONDS = 60  # Between two log lines about one object.
_FORGET_SECONDS = 120  # If the server stops asking, the object is gone or was never stored.


class _Metadata(msgspec.Struct):
    name: str = ""
    namespace: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _Head(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    metadata: _Metadata | None = None


class _ConversionRequest(msgspec.Struct):
    uid: Annotated[str, msgspec.Meta(min_length=1)]
    desired: str = msgspec.field(name="desiredAPIVersion")
    objects: list[Json] = []


class _Review(msgspec.Struct, rename="camel"):
    api_version: Literal["apiextensions.k8s.io/v1"]
    kind: Literal["ConversionReview"]
    request: _ConversionRequest


class Failure(NamedTuple):
    """An object that could not be converted. `kind` is like `WebApp.example.com`."""

    kind: str
    key: Key
    message: str
    seen_at: float
    logged_at: float


class Conversion:
    """The endpoint for all converters of a server. `failed` counts failures by kind."""

    path = CONVERSION_PATH
    timeout = 30  # As long as the API server waits.

    def __init__(self, converters: Iterable[Converter]) -> None:
        by_kind: dict[str, list[Converter]] = {}
        for each in converters:
            by_kind.setdefault(_kind(each.hub.api_version, each.hub.kind), []).append(each)
        self.kinds = {kind: Versions(group) for kind, group in by_kind.items()}
        self.failed = Counter(dict.fromkeys(self.kinds, 0))
        self._failures: BoundedDict[tuple[str, Key, str], Failure] = BoundedDict(_REMEMBERED)
        # Converters only compute, so more threads would not be faster.
        self._threads = anyio.CapacityLimiter(4)

    def failures(self) -> list[Failure]:
        """The objects whose latest conversion to some version failed, not long ago."""
        if not self._failures:
            return []
        since = asyncio.get_running_loop().time() - _FORGET_SECONDS
        recent = [each for each in self._failures.values() if each.seen_at > since]
        return list({(each.kind, each.key): each for each in recent}.values())

    def parse(self, body: bytes) -> _ConversionRequest:
        try:
            request = msgspec.json.decode(body, type=_Review).request
            msgspec.convert(request.objects, list[_Head])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DecodeError(f"not an {_API_VERSION} ConversionReview: {error}") from None
        except RecursionError:
            raise DecodeError("the review is nested too deeply") from None
        return request

    async def answer(self, request: _ConversionRequest) -> bytes:
        converted, error = await anyio.to_thread.run_sync(
            self._convert, request, limiter=self._threads, abandon_on_cancel=True
        )
        if self._failures:
            for obj in request.objects[: len(converted)]:
                self._failures.pop(_subject(obj, request.desired), None)
        response: Json = {"uid": request.uid}
        if error is None:
            response |= {"result": {"status": "Success"}, "convertedObjects": converted}
        else:
            message = self._report(request.objects[len(converted)], request.desired, error)
            response |= {"result": {"status": "Failure", "message": message}}
        review = {"apiVersion": _API_VERSION, "kind": "ConversionReview", "response": response}
        return msgspec.json.encode(review)

    def _convert(self, request: _ConversionRequest) -> tuple[list[Json], Exception | None]:
        """The objects up to the first that fails, and its error."""
        converted: list[Json] = []
        for obj in request.objects:
            try:
                if (versions := self.kinds.get(_kind(obj["apiVersion"], obj["kind"]))) is None:
                    raise Unconvertible("there is no Converter for this kind")
                converted.append(versions.convert(obj, request.desired))
            except Exception as error:
                return converted, error
        return converted, None

    def _report(self, obj: Json, desired: str, error: Exception) -> str:
        subject = kind, key, _ = _subject(obj, desired)
        cause = error if isinstance(error, Unconvertible) else type(error).__name__
        message = printable(
            f'cannot convert {obj["kind"]} "{key}" from {obj["apiVersion"]} to {desired}: {cause}'
        )
        now, known = asyncio.get_running_loop().time(), self._failures.get(subject)
        logged_at = known.logged_at if known and known.message == message else -_QUIET_SECONDS
        if now - logged_at >= _QUIET_SECONDS:
            log.failure("conversion failed", error, kind=kind, key=str(key), reason=message)
            logged_at = now
        if kind in self.kinds:
            self.failed[kind] += 1
            # A draft is not a stored object. Its failure refuses one request, and is then over.
            if not is_draft(obj.get("metadata") or {}):
                self._failures[subject] = Failure(kind, key, message, now, logged_at)
        return message


def _kind(api_version: str, kind: str) -> str:
    return f"{kind}.{api_version.rpartition('/')[0]}"


def _subject(obj: Json, desired: str) -> tuple[str, Key, str]:
    return _kind(obj["apiVersion"], obj["kind"]), Key.of(obj), desired
