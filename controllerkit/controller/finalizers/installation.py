"""The annotation that says which installation of an operator put a finalizer on an object.

Several installations may split a kind between them, by labels or by namespaces, with one finalizer
name. An object that a controller no longer selects may thus be its own to clean up, or another's.
The annotation is a stored format.
"""

import hashlib

import msgspec

from controllerkit.apply import CLAIM
from controllerkit.objects import ListOptions
from controllerkit.watch import Entry, Pool


class Installation:
    """`namespace` is the operator's own, and `objects` are the options of the controller's cache.

    A selector of the pool's namespaces is part of the identity. A list of them is not, so that it
    can shrink.
    """

    def __init__(
        self, finalizer: str, field_manager: str, namespace: str, objects: ListOptions, pool: Pool
    ) -> None:
        namespaces = pool.selector and pool.selector.options
        named = {
            "labels": objects.labels,
            "fields": objects.fields,
            "namespace labels": namespaces and namespaces.labels,
            "namespace fields": namespaces and namespaces.fields,
        }
        selectors = "".join(f"; {name} {text}" for name, text in named.items() if text)
        description = f"{finalizer} of {field_manager} in {namespace}{selectors}"
        self.annotation = CLAIM + _digest(finalizer)
        self.value = f"{_digest(description)} {description}"
        # Servers escape some characters and not others, so only the digest is looked for.
        self._as_stored = f'"{self.annotation}":"{_digest(description)} '.encode()

    def has_claimed(self, entry: Entry) -> bool:
        return self._as_stored in entry.data

    def may_own(self, entry: Entry) -> bool:
        """Whether no other installation has claimed the object. Older releases left no claim."""
        annotations = msgspec.json.decode(entry.data)["metadata"].get("annotations") or {}
        return bool(annotations.get(self.annotation, self.value) == self.value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
