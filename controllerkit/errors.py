"""Every error that controllerkit raises, named for what the caller does next."""

import math
import re
from typing import Any

from controllerkit._masking import mask, mask_value


class Error(Exception):
    """The base of all of controllerkit's errors. Its text shows no Secret that the run knows."""

    def __init__(self, *args: object) -> None:
        super().__init__(*map(mask_value, args))


class _Unshown:
    """Text that may hold a Secret's value. Neither `repr` nor pickling gives it away."""

    __slots__ = ("text",)

    def __init__(self, text: str = "") -> None:
        self.text = text

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Unshown, ()


class ApiError(Error):
    """The API server refused a request.

    `status` is the HTTP status, `reason` the server's one-word reason, `details` the `details` of
    its Status, and `retry_after` the seconds that it asked us to wait, if it did.
    `original` is the server's message before anything in it was masked or cut.
    """

    def __init__(
        self,
        message: str,
        status: int = 0,
        reason: str = "",
        details: dict[str, Any] | None = None,
        retry_after: float | None = None,
        *,
        original: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        # Code acts on these, so they are masked only once the error has ended its run.
        self.details = details or {}
        self.retry_after = retry_after
        self._original = _Unshown(message if original is None else original)
        causes = self.details.get("causes")
        self._causes = frozenset(
            str(each.get("reason"))
            for each in (causes if isinstance(causes, list) else ())
            if isinstance(each, dict)
        )

    def search(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        """Find a regular expression in the server's message, of which `str` may mask words."""
        return re.search(pattern, self._original.text)

    def has_cause(self, reason: str) -> bool:
        """Whether one of the `causes` in `details` has this reason."""
        return reason in self._causes


class NotFound(ApiError):
    """The object, or its namespace, does not exist."""


class Conflict(ApiError):
    """The object changed since it was read. Read it again and retry."""


class FieldConflict(ApiError):
    """Another field manager owns a field of an apply. Leave the field out, or force."""


class AlreadyExists(ApiError):
    """The name is taken."""


class Forbidden(ApiError):
    """The caller lacks a permission, or a policy of the cluster refused the request."""


class Invalid(ApiError):
    """The server rejected the content of the request. Retrying will not help."""


class KindNotServed(Error):
    """The cluster does not serve this kind, or not yet."""


class Unreachable(Error):
    """No answer came from the server. A write that ends so may still have happened."""


class ConfigError(Error):
    """A kubeconfig, a credential or another setting is wrong."""


class DecodeError(Error):
    """Data does not fit its class, is malformed, or is past a stated limit."""


class LeadershipLost(Error):
    """This process can no longer be sure that it holds the lease."""


class WaitTimeout(Error, TimeoutError):
    """A wait ran out of time. `last` is the last state seen, or `None`."""

    def __init__(self, message: str, last: Any = None) -> None:
        super().__init__(message)
        self.last = last


class PermanentError(Error):
    """Raise this from a reconcile to skip retries until the next change."""


class NotReady(Exception):
    """Raise this from a reconcile that must wait. It is neither a failure nor a success.

    The key runs again when something that it read changes, or in `after` seconds. It is no `Error`,
    so code that handles errors lets it pass.
    """

    def __init__(self, reason: str, message: str = "", after: float | None = None) -> None:
        if not (isinstance(reason, str) and reason):
            raise ValueError(f'a reason is text such as "WaitingForDatabase", got {reason!r}')
        if after is not None and not (isinstance(after, int | float) and 0 <= after < math.inf):
            raise ValueError(f"after must be a number of seconds, 0 or more, got {after!r}")
        reason, message = mask(reason), mask_value(message)
        super().__init__(reason, message, after)
        self.reason = reason
        self.message = message
        self.after = after

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}" if self.message else self.reason
