"""Turns the server's refusals into errors that name the request, the cause and no secret."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from controllerkit._masking import mask
from controllerkit._text import printable
from controllerkit.client.http import Reply
from controllerkit.errors import (
    AlreadyExists,
    ApiError,
    Conflict,
    FieldConflict,
    Forbidden,
    Invalid,
    NotFound,
)

_MAX_MESSAGE = 2000
_CLASSES: dict[int, type[ApiError]] = {
    400: Invalid,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    413: Invalid,
    415: Invalid,
    422: Invalid,
}
# The ways in which the server quotes a value, or the whole of a patched object.
_QUOTED_VALUE = re.compile(
    r'(Invalid value: )"(?:[^"\\]|\\.){64,}"|(, got |error decoding |unrecognized type: ).*', re.S
)


class Status(msgspec.Struct):
    """A `Status` object, as far as errors need it."""

    kind: str = ""
    code: int = 0
    reason: str = ""
    message: str = ""
    details: dict[str, Any] | None = None


def parse_status(body: bytes) -> Status:
    """Read a `Status`, or make one of the plain text that some layers answer with."""
    try:
        status = msgspec.json.decode(body, type=Status)
        if status.kind == "Status" or status.message:
            return status
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    return Status(message=" ".join(mask(body[:9000].decode(errors="replace"))[:300].split()))


def refusal(doing: str, reply: Reply, secret: Any = None) -> ApiError:
    """The error for a reply. `secret` is the body that was sent, if it was a Secret's."""
    status = parse_status(reply.body)
    status.code, original = reply.status, status.message
    if secret is not None:
        _hide(status, secret)
    return api_error(doing, status, reply.retry_after, original)


def api_error(
    doing: str, status: Status, retry_after: float | None = None, original: str | None = None
) -> ApiError:
    details, original = status.details or {}, original or status.message
    cls = _CLASSES.get(status.code, ApiError)
    if status.code == 409:
        if status.reason == "AlreadyExists":
            cls = AlreadyExists
        elif any(cause.get("reason") == "FieldManagerConflict" for cause in _causes(status)):
            cls = FieldConflict
    # The server calls an apply that does not fit the schema an internal error.
    elif status.code == 500 and "failed to create typed patch object" in original:
        cls = Invalid

    message = mask(status.message)
    if len(message) > _MAX_MESSAGE:
        message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}"
    if status.code == 401:
        message = "the server does not accept the credentials (401); they may have expired"
    elif cls is ApiError or status.kind != "Status" or not message:
        message = f"the server answered {status.code} {message}".rstrip()
    seconds = details.get("retryAfterSeconds")
    if retry_after is None and isinstance(seconds, int) and seconds > 0:
        retry_after = float(min(seconds, 86400))
    return cls(
        printable(f"cannot {doing}: {message}"),
        status.code,
        status.reason,
        details,
        retry_after,
        original=original,
    )


def _causes(status: Status) -> list[dict[str, Any]]:
    causes = (status.details or {}).get("causes")
    return [one for one in causes if isinstance(one, dict)] if isinstance(causes, list) else []


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    elif value is not None:
        yield str(value)


def _hide(status: Status, sent: Any) -> None:
    if isinstance(sent, dict):
        parts = [sent.get("data"), sent.get("stringData")]
    else:
        parts = [step.get("value") for step in sent if isinstance(step, dict)]
    values = sorted({value for value in _leaves(parts) if len(value) >= 4}, key=len, reverse=True)

    def hidden(text: str) -> str:
        text = _QUOTED_VALUE.sub(lambda found: f"{found[1] or found[2]}(hidden)", text)
        for value in values:
            text = text.replace(value, "(hidden)")
        return text

    status.message = hidden(status.message)
    for cause in _causes(status):
        if cause.get("reason") != "FieldManagerConflict":  # That names a manager, and no value.
            cause["message"] = hidden(str(cause.get("message", "")))
