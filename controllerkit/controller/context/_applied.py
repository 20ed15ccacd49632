"""Whether a server-side apply would change nothing.

It would not if we own exactly the desired fields, and they have the desired values. A subset
test is not enough, since an apply also removes what we owned and no longer want. In doubt the
answer is no: an apply too many is harmless.
"""

import hashlib
from typing import Any

import msgspec

from controllerkit.objects import Quantity
from controllerkit.watch import Entry

_canonical = msgspec.json.Encoder(order="sorted").encode
_QUANTITY_MAPS = {"limits", "requests", "hard", "capacity", "overhead"}
_IDENTITY = ("name", "namespace")


def digest(value: Any) -> bytes:
    return hashlib.blake2b(_canonical(value), digest_size=16).digest()


def live_digest(entry: Entry, live: dict[str, Any], desired: dict[str, Any]) -> bytes:
    """Changes when the object does, bar its version and a status that we do not write."""
    metadata = {**live["metadata"], "resourceVersion": None}
    status = live.get("status") if "status" in desired else None
    return digest([{**live, "metadata": metadata, "status": status}, list(entry.managed.values())])


def already_applied(owned: bytes | None, desired: dict[str, Any], live: dict[str, Any]) -> bool:
    """`owned` is the `fieldsV1` of our last apply."""
    if owned is None:
        return False
    wanted = {name: value for name, value in desired.items() if name not in ("apiVersion", "kind")}
    wanted["metadata"] = {k: v for k, v in desired["metadata"].items() if k not in _IDENTITY}
    if not wanted["metadata"]:
        del wanted["metadata"]
    group = desired["apiVersion"].rpartition("/")[0]
    # Only built-in kinds rewrite quantities; elsewhere "0.5" and "500m" are different text.
    comparison = _Comparison(normalises="." not in group)
    return comparison.same(msgspec.json.decode(owned), wanted, live, ("", ""))


class _Comparison:
    def __init__(self, normalises: bool) -> None:
        self._normalises = normalises

    def same(self, owned: dict[str, Any], wanted: Any, live: Any, names: tuple[str, str]) -> bool:
        """`names` are those of the value's parent and of the value."""
        parts = {name: part for name, part in owned.items() if name != "."}
        if not parts:
            return _canonical(wanted) == _canonical(live) or self._same_amount(wanted, live, names)
        if isinstance(wanted, dict) and isinstance(live, dict):
            return parts.keys() == {f"f:{name}" for name in wanted} and all(
                name in live and self.same(parts[f"f:{name}"], value, live[name], (names[1], name))
                for name, value in wanted.items()
            )
        if isinstance(wanted, list) and isinstance(live, list) and len(parts) == len(wanted):
            return self._same_items(parts, wanted, live, names)
        return False

    def _same_items(
        self, parts: dict[str, Any], wanted: list[Any], live: list[Any], names: tuple[str, str]
    ) -> bool:
        """Others' items may lie between ours, but ours must keep their order."""
        ours = []
        identities = [(name[0], msgspec.json.decode(name[2:]), parts[name]) for name in parts]
        for item in live:
            for type_, identity, part in identities:
                if (type_ == "v" and item == identity) or (type_ == "k" and _has(item, identity)):
                    ours.append((part, item))
                    break
        return len(ours) == len(wanted) and all(
            self.same(part, want, item, names)
            for (part, item), want in zip(ours, wanted, strict=True)
        )

    def _same_amount(self, wanted: Any, live: Any, names: tuple[str, str]) -> bool:
        is_quantity = names[0] in _QUANTITY_MAPS or names == ("emptyDir", "sizeLimit")
        if not (self._normalises and is_quantity):
            return False
        try:
            return Quantity(wanted) == Quantity(live)
        except (TypeError, ValueError):
            return False


def _has(item: Any, identity: dict[str, Any]) -> bool:
    return isinstance(item, dict) and all(item.get(k) == v for k, v in identity.items())
