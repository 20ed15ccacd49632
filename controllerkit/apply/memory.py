"""What a long-lived caller remembers between applies.

Losing it costs requests, and the `initial` values of an object that is just being recreated.
"""

import msgspec

from controllerkit._bounded import BoundedDict
from controllerkit._json import Json
from controllerkit.apply.desired import Desired
from controllerkit.apply.fights import Fights
from controllerkit.apply.unchanged import looks_applied, state_digest
from controllerkit.objects import Key
from controllerkit.watch import Entry

_MOST_RECREATIONS = 1024


class _Settled(msgspec.Struct, gc=False):
    """An apply with this fingerprint changes nothing in the object as it was at this version."""

    fingerprint: bytes
    uid: str
    version: str
    # The same holds for any later version with this `state_digest`, such as after a status write.
    digest: bytes | None


class Memory:
    """Belongs to one field manager and one kind. Call `forget` when an object is gone."""

    def __init__(self, manager: str) -> None:
        self.fights = Fights(manager)
        # Objects that we deleted to create them again, for the live values of `initial`.
        self.replaced: BoundedDict[Key, Json] = BoundedDict(_MOST_RECREATIONS)
        # Children that `prune` left alone, with the UID and version at which it last looked.
        self.spared: dict[Key, tuple[str, str]] = {}
        # Children of a deleted owner whose names are needed, with their UID and since when.
        self.in_the_way: BoundedDict[Key, tuple[str, float]] = BoundedDict(_MOST_RECREATIONS)
        self._manager = manager
        self._settled: dict[Key, _Settled] = {}

    def is_settled(self, desired: Desired, live: Entry) -> bool:
        """Whether this very apply is known to change nothing in this very version."""
        known = self._settled.get(desired.key)
        return (
            known is not None
            and known.version == live.version
            and known.uid == live.uid
            and known.fingerprint == desired.fingerprint
        )

    def is_current(self, desired: Desired, live: Entry) -> bool:
        """Whether applying would change nothing. It tries the cheapest proof first."""
        fingerprint, known, digest = desired.fingerprint, self._settled.get(desired.key), None
        if known is not None and known.fingerprint == fingerprint and known.uid == live.uid:
            if known.version == live.version:
                return True
            if known.digest == (digest := state_digest(desired, live, self._manager)):
                known.version = live.version
                return True
        if not looks_applied(desired, live, self._manager):
            return False
        self._settled[desired.key] = _Settled(fingerprint, live.uid, live.version, digest)
        return True

    def has_applied(self, desired: Desired, live: Entry) -> bool:
        """Whether this very object has had this very apply, so that any difference is drift."""
        known = self._settled.get(live.key)
        return known is not None and (known.uid, known.fingerprint) == (
            live.uid,
            desired.fingerprint,
        )

    def note_applied(self, desired: Desired, result: Entry) -> None:
        """Remember the result of an apply as the right state.

        The server may store our fields in a form of its own, so that they never look applied.
        """
        digest = state_digest(desired, result, self._manager)
        settled = _Settled(desired.fingerprint, result.uid, result.version, digest)
        self._settled[desired.key] = settled
        self.replaced.pop(desired.key, None)

    def note_replacing(self, key: Key, old: Json) -> None:
        """Call this before the delete is sent, since its reply may be lost."""
        self.replaced[key] = old
        self._settled.pop(key, None)

    def note_standing(self, key: Key, live: Entry, is_current: bool) -> None:
        """A recreation is over once a successor exists, or the old object is wanted as it is."""
        if (old := self.replaced.get(key)) is not None and (
            live.uid != old["metadata"]["uid"] or (is_current and not live.terminating)
        ):
            del self.replaced[key]

    def replaced_by(self, desired: Desired) -> Json | None:
        """A new owner of an old name inherits nothing from its predecessor's child."""
        old = self.replaced.get(desired.key)
        if old is None or desired.owner is None:
            return old
        owners = old["metadata"].get("ownerReferences") or ()
        uids = {each["uid"] for each in owners if each.get("controller")}
        return old if uids <= {desired.owner["uid"]} else None

    def forget(self, key: Key) -> None:
        self._settled.pop(key, None)
        self.spared.pop(key, None)

    def forget_unless_needed(self, desired: Desired, live: Entry) -> None:
        """Drop what only saves time, and keep what saves a request."""
        if looks_applied(desired, live, self._manager):
            self.forget(desired.key)
