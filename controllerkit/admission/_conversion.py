"""One ConversionReview in, one out. A failure names its object, and nothing is converted by half.

One object that cannot be converted fails every list of its kind and stalls the watches, and the
API server then asks again every second. So failures are remembered by key: for `health()`, for the
metrics, and to log each only now and then.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import anyio.to_thread
import msgspec

from controllerkit._bounded import BoundedDict
from controllerkit._log import log
from controllerkit._text import printable
from controllerkit.admission._converter import Converter, Unconvertible, Versions
from controllerkit.admission._drafts import is_draft
from controllerkit.errors import DecodeError
from controllerkit.objects import CONVERSION_PATH, Key

Json = dict[str, Any]

_API_VERSION = "apiextensions.k8s.io/v1"
_REMEMBERED = 100
_QUIET_SECONDS = 60  # Between two log lines about one object.
_FORGET_SECONDS = 120  # An object that the server no longer asks about is gone, or was refused.


class _Metadata(msgspec.Struct):
    name: str = ""
    namespace: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _Head(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    metadata: _Metadata | None = None


class _Question(msgspec.Struct):
    uid: Annotated[str, msgspec.Meta(min_length=1)]
    desired: str = msgspec.field(name="desiredAPIVersion")
    objects: list[Json] = []


class _Review(msgspec.Struct, rename="camel"):
    api_version: Literal["apiextensions.k8s.io/v1"]
    kind: Literal["ConversionReview"]
    request: _Question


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

    def parse(self, body: bytes) -> _Question:
        try:
            question = msgspec.json.decode(body, type=_Review).request
            msgspec.convert(question.objects, list[_Head])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DecodeError(f"not an {_API_VERSION} ConversionReview: {error}") from None
        except RecursionError:
            raise DecodeError("the review is nested too deeply") from None
        return question

    async def answer(self, question: _Question) -> bytes:
        converted, error = await anyio.to_thread.run_sync(
            self._convert, question, limiter=self._threads, abandon_on_cancel=True
        )
        if self._failures:
            for obj in question.objects[: len(converted)]:
                self._failures.pop(_subject(obj, question.desired), None)
        response: Json = {"uid": question.uid}
        if error is None:
            response |= {"result": {"status": "Success"}, "convertedObjects": converted}
        else:
            message = self._report(question.objects[len(converted)], question.desired, error)
            response |= {"result": {"status": "Failure", "message": message}}
        review = {"apiVersion": _API_VERSION, "kind": "ConversionReview", "response": response}
        return msgspec.json.encode(review)

    def _convert(self, question: _Question) -> tuple[list[Json], Exception | None]:
        """The objects up to the first that fails, and its error."""
        converted: list[Json] = []
        for obj in question.objects:
            try:
                if (versions := self.kinds.get(_kind(obj["apiVersion"], obj["kind"]))) is None:
                    raise Unconvertible("there is no Converter for this kind")
                converted.append(versions.convert(obj, question.desired))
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
            # A draft that fails is one refused request, and no stored object.
            if not is_draft(obj.get("metadata") or {}):
                self._failures[subject] = Failure(kind, key, message, now, logged_at)
        return message


def _kind(api_version: str, kind: str) -> str:
    return f"{kind}.{api_version.rpartition('/')[0]}"


def _subject(obj: Json, desired: str) -> tuple[str, Key, str]:
    return _kind(obj["apiVersion"], obj["kind"]), Key.of(obj), desired
