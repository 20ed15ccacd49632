"""Reads from a cache that include our own writes, and never call an object missing wrongly."""

from controllerkit.client import Client, split_members
from controllerkit.objects import Key, as_key
from controllerkit.watch import Cache, Entry, EntryMaker, Pool


async def make_current(pool: Pool, cache: Cache) -> None:
    """Raise if the cache cannot be read, and settle writes whose outcome it has yet to learn."""
    cache.check()
    if (writer := pool.writer(cache)).unsure:
        await writer.confirm_all()


def scoped_key(cache: Cache, key: Key | str, namespace: str) -> Key:
    """Check `key`. A string is a name in `namespace`, if the kind has namespaces."""
    key = as_key(key, namespace)
    if cache.resource is None:
        return key
    if not cache.resource.namespaced:
        return Key("", key.name)
    if not key.namespace:
        raise ValueError(f'{cache.name} is namespaced, and the key "{key}" has no namespace')
    return key


def covers(cache: Cache, key: Key) -> bool:
    """Whether a miss in the cache proves that the object does not exist."""
    return cache.resource is None or (not cache.narrowed and cache.informer_for(key) is not None)


async def fetch(client: Client, cache: Cache, key: Key, manager: str) -> Entry | None:
    """Read the whole object from the server, as an entry that no cache holds."""
    assert cache.resource is not None
    data = await client.raw.get(cache.resource, key)
    return None if data is None else loose_entry(data, manager)


def loose_entry(data: bytes, manager: str) -> Entry:
    return EntryMaker(manager=manager, compress=False).make(split_members(data))


def is_whole(cache: Cache) -> bool:
    """Whether the cache keeps objects as they are stored."""
    return not cache.spec.metadata_only and cache.spec.transform is None
