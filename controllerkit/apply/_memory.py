"""What a long-lived caller remembers between applies. Losing it costs requests, never safety."""

from typing import NamedTuple

from controllerkit._bounded import BoundedDict
from controllerkit.apply._desired import Desired
from controllerkit.apply._fields import Json
from controllerkit.apply._fights import Fights
from controllerkit.objects import Key

_MOST_RECREATIONS = 1024


class Settled(NamedTuple):
    """An apply with this fingerprint changes nothing in the object as it was at this version."""

    fingerprint: bytes
    uid: str
    version: str
    # The server may store our fields in a form of its own, so that they never look applied. One
    # apply has then shown that the state with this digest is the right one.
    digest: bytes | None


class Memory:
    """Belongs to one field manager and one kind. Call `forget` when an object is gone."""

    def __init__(self, manager: str) -> None:
        self.settled: dict[Key, Settled] = {}
        self.fights = Fights(manager)
        # Objects that we deleted to create them again, for the live values of `initial`.
        self.replaced: BoundedDict[Key, Json] = BoundedDict(_MOST_RECREATIONS)

    def replaced_by(self, desired: Desired) -> Json | None:
        """A new owner of an old name inherits nothing from its predecessor's child."""
        old = self.replaced.get(desired.key)
        if old is None or desired.owner is None:
            return old
        owners = old["metadata"].get("ownerReferences") or ()
        uids = {each["uid"] for each in owners if each.get("controller")}
        return old if uids <= {desired.owner["uid"]} else None

    def forget(self, key: Key) -> None:
        self.settled.pop(key, None)

    def forget_version(self, key: Key) -> None:
        """Drop what only saves time, and keep what saves a request."""
        if (settled := self.settled.get(key)) is not None and settled.digest is None:
            del self.settled[key]
