"""The settings `Lease` and `Shards`, the names and labels of their Leases, and the shard hash.

Replicas of different releases meet in every rolling update, so nothing here may ever change.
"""

import hashlib
import re
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from controllerkit._checks import check_positive
from controllerkit.objects import Key, as_key

GROUP_LABEL = "controllerkit.dev/shards"
SHARD_LABEL = "controllerkit.dev/shard"
COUNT_LABEL = "controllerkit.dev/shard-count"
LEAVING_LABEL = "controllerkit.dev/leaving"

_MOST_SHARDS = 1024
_LONGEST_DURATION = 2**31 - 1
_PART = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME = re.compile(rf"{_PART}(\.{_PART})*")


@dataclass(frozen=True)
class Lease:
    """Elect one leader through the Lease `name`, by default in the client's namespace.

    The leader renews every `retry_period` seconds, and stops once it has not managed to for
    `renew_deadline`. Another replica takes over when the Lease has not changed for `duration`.
    A leader that loses the Lease stands by again. With `on_loss="stop"`, its manager ends instead.

    Deleting the Lease does not shorten a standby's wait.
    """

    name: str
    namespace: str | None = None
    _: KW_ONLY
    duration: float = 15
    renew_deadline: float = 10
    retry_period: float = 2
    on_loss: Literal["standby", "stop"] = "standby"

    def __post_init__(self) -> None:
        _check(self, longest_name=253)


@dataclass(frozen=True)
class Shards:
    """Split the keys of controllers into `count` shards, which the replicas share out.

    All replicas with this `name` must have the same `count`. The timings and `on_loss` are those
    of `Lease`, and apply to the Lease by which each replica shows that it is alive.
    """

    name: str
    count: int = 32
    namespace: str | None = None
    _: KW_ONLY
    duration: float = 15
    renew_deadline: float = 10
    retry_period: float = 2
    on_loss: Literal["standby", "stop"] = "standby"

    def __post_init__(self) -> None:
        _check(self, longest_name=63)  # It is also the value of a label.
        if type(self.count) is not int:
            raise TypeError(f"count must be a whole number, not {type(self.count).__name__}")
        if not 1 <= self.count <= _MOST_SHARDS:
            raise ValueError(f"count must be from 1 to {_MOST_SHARDS}, got {self.count}")

    def shard_of(self, key: Key) -> int:
        """The shard of `key`, which is the same in every process and every release."""
        digest = hashlib.sha256(str(key).encode(errors="surrogatepass")).digest()
        return int.from_bytes(digest[:8], "big") % self.count


def shard_lease_name(shards: Shards, shard: int) -> str:
    return f"{shards.name}-shard-{shard}"


def member_lease_name(shards: Shards, identity: str) -> str:
    return f"{shards.name}-member-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _check(settings: Lease | Shards, longest_name: int) -> None:
    what, name = type(settings).__name__, settings.name
    if not isinstance(name, str):
        raise TypeError(f"the name of {what} is a string, not {type(name).__name__}")
    if len(name) > longest_name or not _NAME.fullmatch(name):
        raise ValueError(
            f"the name of {what} is up to {longest_name} lower-case letters, digits and inner "
            f"hyphens or dots, got {name!r}"
        )
    if settings.namespace == "":
        raise ValueError(f"the namespace of {what} is empty; for the client's, leave it out")
    if settings.namespace is not None:
        as_key(name, settings.namespace)
    if settings.on_loss not in ("standby", "stop"):
        raise ValueError(f'on_loss must be "standby" or "stop", got {settings.on_loss!r}')
    for timing in ("duration", "renew_deadline", "retry_period"):
        check_positive(timing, getattr(settings, timing))
    if settings.duration > _LONGEST_DURATION:
        raise ValueError(f"duration must be at most {_LONGEST_DURATION} s, got {settings.duration}")
    if not settings.retry_period < settings.renew_deadline < settings.duration:
        raise ValueError(
            "a holder must renew before it gives up, and give up before it is replaced: "
            f"retry_period ({settings.retry_period:g}) < renew_deadline "
            f"({settings.renew_deadline:g}) < duration ({settings.duration:g}) does not hold"
        )
