"""Merge patches that apply only to the state from which they were computed."""

from collections.abc import Callable
from typing import Any

import msgspec

from controllerkit.client import ApiResource, Client, Write
from controllerkit.errors import Conflict, NotFound
from controllerkit.objects import Key

Stored = dict[str, Any]

_ATTEMPTS = 6


async def patch_guarded(
    client: Client,
    resource: ApiResource,
    stored: Stored,
    compute: Callable[[Stored], Stored | None],
    subresource: str | None = None,
) -> bool:
    """Send the patch `compute(stored)`, computing it anew from the server's state on a conflict.

    Return false if the object is gone. The guard is the resourceVersion, because `/status` ignores
    a UID in the body, and would let the write reach a successor of the same name.
    """
    key, uid = Key.of(stored), stored["metadata"].get("uid")

    async def attempt(state: Stored) -> bool:
        if patch := compute(state):
            version = state["metadata"]["resourceVersion"]
            body = {**patch, "metadata": {**patch.get("metadata", {}), "resourceVersion": version}}
            try:
                await client.raw.write(Write("patch", resource, key, body, subresource, "merge"))
            except NotFound:
                return False
        return True

    async def attempt_live() -> bool:
        data = await client.raw.get(resource, key)
        state = None if data is None else msgspec.json.decode(data)
        if state is None or (uid and state["metadata"].get("uid") != uid):
            return False
        return await attempt(state)

    if stored["metadata"].get("resourceVersion"):
        try:
            return await attempt(stored)
        except Conflict:
            pass
    import tenacity

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Conflict),
        wait=tenacity.wait_random_exponential(0.01, max=0.5),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        reraise=True,
    )
    return await retrying(attempt_live)
