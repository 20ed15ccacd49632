"""Lets several sets list one Namespace or CRD. One has it as a member, and the others borrow it.

A borrower changes nothing in the object, but for a label of its own. No set deletes an object with
such a label, and each delete carries the version at which there was none.
"""

from typing import Any

import msgspec

from controllerkit.apply.desired import Desired
from controllerkit.apply.sets.marks import BORROWED_BY, SetName
from controllerkit.client import ApiResource, Client, Write
from controllerkit.watch import Entry

NAMESPACE = ("", "Namespace")
CRD = ("apiextensions.k8s.io", "CustomResourceDefinition")
BORROWABLE = (NAMESPACE, CRD)


def labels_of_borrower(name: SetName, record_namespace: str, live: Entry) -> list[str]:
    """The labels by which this set borrows the object, under any of its identities."""
    labels = (BORROWED_BY + each for each in name.by_id)
    return [label for label in labels if live.labels.get(label) == record_namespace]


async def set_labels(
    client: Client, resource: ApiResource, live: Entry, labels: dict[str, Any], dry_run: bool
) -> bytes:
    """A merge patch, since an apply would replace the fields of a set with our field manager."""
    patch = {"metadata": {"resourceVersion": live.version, "labels": labels}}
    write = Write("patch", resource, live.key, patch, None, "merge", dry_run=dry_run)
    return await client.raw.write(write)


def needed_change(desired: Desired, live: Entry) -> str | None:
    """The path of a value that the manifest has and the object lacks. Our marks do not count."""
    metadata = dict(desired.body["metadata"])
    for part in ("labels", "annotations"):
        given = metadata.get(part) or {}
        metadata[part] = {k: v for k, v in given.items() if "controllerkit.dev/" not in k}
    path = _difference(desired.body | {"metadata": metadata}, msgspec.json.decode(live.data))
    return path and path.removeprefix(".")


def _difference(wanted: Any, live: Any) -> str | None:
    """The server adds defaults, also inside lists, and drops empty values."""
    if isinstance(wanted, dict) and isinstance(live, dict | None):
        parts = [(f".{name}", value, (live or {}).get(name)) for name, value in wanted.items()]
    elif isinstance(wanted, list) and isinstance(live, list) and len(wanted) == len(live):
        parts = [(f"[{at}]", value, live[at]) for at, value in enumerate(wanted)]
    else:
        return None if wanted is None or wanted == live or (live is None and not wanted) else ""
    for step, value, stored in parts:
        if (rest := _difference(value, stored)) is not None:
            return step + rest
    return None
