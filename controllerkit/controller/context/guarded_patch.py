"""Merge patches that apply only to the state from which they were computed."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from controllerkit.client import ApiResource, Client, Write
from controllerkit.errors import Conflict, Forbidden, NotFound
from controllerkit.objects import Key

Stored = dict[str, Any]

_ATTEMPTS = 6


class _Stale(Conflict):
    """The server has a newer version than the one from which the patch was computed."""


def lacking(error: Forbidden, verb: str, resource: ApiResource, purpose: str) -> Forbidden:
    """The server's refusal, with the rule that would grant what `purpose` needs."""
    group, plural = resource.gvk.group, resource.plural
    rule = f'{{"apiGroups": ["{group}"], "resources": ["{plural}"], "verbs": ["{verb}"]}}'
    error.args = (f"{error}; {purpose} needs rbac=[{rule}]",)
    return error


async def patch_guarded(
    client: Client,
    resource: ApiResource,
    stored: Stored,
    compute: Callable[[Stored], Stored | None],
    subresource: str | None = None,
    *,
    source: Any = None,
    ours: tuple[str, ...] = (),
) -> bytes | None:
    """Send the patch `compute(stored)`, computing it anew from the server's state on a conflict.

    Return the reply, which is empty if there was nothing to send, or `None` if the object is gone.
    The guard is the resourceVersion, because `/status` ignores a UID in the body, and would let the
    write reach a successor of the same name. A `Conflict` that `compute` raises is final.
    `source` and `ours` are those of a `Write`.
    """
    key, uid = Key.of(stored), stored["metadata"].get("uid")

    async def attempt(state: Stored) -> bytes | None:
        if not (patch := compute(state)):
            return b""
        version = state["metadata"]["resourceVersion"]
        body = {**patch, "metadata": {**patch.get("metadata", {}), "resourceVersion": version}}
        write = Write("patch", resource, key, body, subresource, "merge", source=source, ours=ours)
        try:
            return await client.raw.write(write)
        except NotFound:
            return None
        except Conflict as error:
            raise _Stale(str(error), error.status, error.reason, error.details) from None

    async def attempt_live() -> bytes | None:
        data = await client.raw.get(resource, key)
        state = None if data is None else msgspec.json.decode(data)
        if state is None or (uid and state["metadata"].get("uid") != uid):
            return None
        return await attempt(state)

    if stored["metadata"].get("resourceVersion"):
        with suppress(_Stale):
            return await attempt(stored)
    import tenacity

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(_Stale),
        wait=tenacity.wait_random_exponential(0.01, max=0.5),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        reraise=True,
    )
    return await retrying(attempt_live)
