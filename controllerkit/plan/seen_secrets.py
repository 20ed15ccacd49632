"""The Secrets that a plan has seen, whose values it must not show in any other object."""

import re
from collections import defaultdict

import msgspec

from controllerkit._masking import Secrets
from controllerkit.plan.calls import Collection, decode, key_of

SECRETS = Collection("", "secrets")
_REFERENCE = re.compile(rb'"secret(?:Key)?Ref":\{[^{}]*?"name":"([^"]+)"|"secretName":"([^"]+)"')


class _Page(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


class SeenSecrets:
    """One that was read or written by name is masked everywhere.

    One that was only listed, as for a cache, is masked in its own namespace. Otherwise any short
    word in any Secret of the cluster would vanish from the whole plan.
    """

    def __init__(self) -> None:
        self._named = Secrets()
        self._pages: list[bytes] = []
        self._listed: defaultdict[str, Secrets] = defaultdict(Secrets)

    def note(self, secret: bytes | None) -> None:
        if secret:
            self._named.note(secret)

    def note_list(self, page: bytes) -> None:
        self._pages.append(page)  # It is split only if the plan has something to show.

    def for_objects_in(self, namespace: str) -> tuple[Secrets, Secrets]:
        while self._pages:
            for item in decode(self._pages.pop(), type=_Page).items or ():
                self._listed[key_of(item).namespace].note(bytes(item))
        return self._named, self._listed[namespace]


def newly_named(old: bytes | None, new: bytes | None) -> set[str]:
    """The Secrets to which an object begins to refer. They may hold what it had in the clear."""
    if old is None or new is None:
        return set()
    was, now = ({(a or b).decode() for a, b in _REFERENCE.findall(side)} for side in (old, new))
    return now - was
