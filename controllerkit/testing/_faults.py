"""The faults of a proxy: what each does, to which requests, and how often."""

import enum
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.client import responses
from typing import Any, Self

from controllerkit.testing._proxy_http1 import Head
from controllerkit.testing._requests import Request


class Action(enum.Enum):
    ANSWER = enum.auto()
    LOSE_REPLY = enum.auto()
    SILENCE = enum.auto()
    CUT = enum.auto()
    END_WATCH = enum.auto()
    DELAY_REQUEST = enum.auto()
    DELAY_REPLY = enum.auto()
    DELAY_EVENT = enum.auto()
    DROP_EVENT = enum.auto()
    REFUSE = enum.auto()


REACH_OPEN_WATCHES = (Action.SILENCE, Action.CUT, Action.END_WATCH)
ENDINGS = (Action.ANSWER, Action.LOSE_REPLY, *REACH_OPEN_WATCHES)
"""The actions that decide how a request ends. A request meets at most one."""


@dataclass(eq=False)
class Rule:
    """An action, with its seconds or bytes in `amount`. It sends `head` and `payload`."""

    action: Action
    matches: Callable[[Request], bool]
    times: int | None = None
    amount: float = 0
    head: Head | None = None
    payload: bytes = b""
    hits: int = 0
    cleared: bool = False

    def __post_init__(self) -> None:
        if self.times is not None and not (isinstance(self.times, int) and self.times > 0):
            raise ValueError(f"times must be a whole number above 0, not {self.times!r}")
        if not (isinstance(self.amount, int | float) and self.amount >= 0):
            unit = "after_bytes" if self.action is Action.CUT else "seconds"
            raise ValueError(f"{unit} must be a number, 0 or more, not {self.amount!r}")

    def applies(self, request: Request) -> bool:
        return not self.cleared and self.hits != self.times and self.matches(request)


class Fault:
    """A fault in force. It ends with `clear()`, with its `with` block, or after its `times`."""

    def __init__(self, rule: Rule, on_clear: Callable[[Rule], None]) -> None:
        self._rule = rule
        self._on_clear = on_clear

    @property
    def hits(self) -> int:
        """How many requests it has met, or events for a fault of events."""
        return self._rule.hits

    def clear(self) -> None:
        """End the fault. What it still delays goes on at once."""
        if not self._rule.cleared:
            self._rule.cleared = True
            self._on_clear(self._rule)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.clear()

    def __repr__(self) -> str:
        return f"<Fault {self._rule.action.name.lower()}, {self.hits} hits>"


_REASONS = {
    410: "Expired",
    422: "Invalid",
    500: "InternalError",
    504: "Timeout",
}


def status_object(code: int, message: str | None = None) -> dict[str, Any]:
    """A failure as the API server words it."""
    if not (isinstance(code, int) and 200 <= code <= 599):
        raise ValueError(f"status must be from 200 to 599, not {code!r}")
    phrase = responses.get(code, "")
    return {
        "apiVersion": "v1",
        "kind": "Status",
        "metadata": {},
        "status": "Failure" if code >= 300 else "Success",
        "code": code,
        "reason": _REASONS.get(code, phrase.replace(" ", "")),
        "message": f"{phrase or code} (from FaultProxy)" if message is None else message,
    }


def canned_reply(
    status: int, body: str | bytes | Mapping[str, Any] | None, headers: Mapping[str, str]
) -> tuple[Head, bytes]:
    """The head and the body of a reply."""
    default = status_object(status)
    content_type = "text/plain; charset=utf-8" if isinstance(body, str) else "application/json"
    if isinstance(body, str):
        body = body.encode()
    elif not isinstance(body, bytes):
        body = json.dumps(default if body is None else dict(body)).encode()
    if status in (204, 304):
        body = b""
    fields = [(name, str(value)) for name, value in headers.items()]
    for name, value in fields:
        if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and re.fullmatch("[ -~\t]*", value)):
            raise ValueError(f"the header {name!r} must be one line of ASCII")
    head = Head(f"HTTP/1.1 {status} {responses.get(status, 'Unknown')}", fields)
    if not head.get("content-type"):
        head.fields.append(("Content-Type", content_type))
    return head.sized(len(body)), body
