"""Quotas over objects that exist already."""

import controllerkit as ck
from tests.support import eventually


async def limit_count(client, name, resource, *, limit, used):
    """Create a quota on the number of `resource`, and wait until it has counted `used` of them.

    Kubernetes counts from a cache that may lack the newest object, and a creation does not make it
    count again. So a quota that has missed one is replaced.
    """
    counted = f"count/{resource}"
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}}

    async def has_counted_all():
        await client.create(quota | {"spec": {"hard": {counted: str(limit)}}})
        made = await ck.until(client, "quota", name, lambda each: each["status"].get("used"), 30)
        if made["status"]["used"] == {counted: str(used)}:
            return True
        await client.delete("quota", name)
        return False

    await eventually(has_counted_all)
