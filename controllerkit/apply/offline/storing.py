"""What the server does to the result of any write before it stores that."""

from controllerkit._json import Json

_FIXED = ("name", "namespace", "uid", "creationTimestamp", "deletionTimestamp", "generation")


def completed(old: Json, new: Json, *, has_status: bool, to_status: bool) -> Json:
    """Put back what this write cannot change, and count a generation.

    For a creation, `old` has the first metadata and no kind.
    """
    if to_status:
        return without(old, "status") | only(new, "status")
    if has_status:
        new = without(new, "status") | only(old, "status")
    metadata = without(new["metadata"], *_FIXED) | only(old["metadata"], *_FIXED, "resourceVersion")
    if "kind" in old and "generation" in metadata:
        metadata["generation"] += without(old, "metadata") != without(new, "metadata")
    return new | {"metadata": metadata}


def only(obj: Json, *names: str) -> Json:
    return {name: obj[name] for name in names if name in obj}


def without(obj: Json, *names: str) -> Json:
    return {name: value for name, value in obj.items() if name not in names}
