"""A source that a test edits by hand, and a plain view of an inventory's file."""

import asyncio
import contextlib
import sqlite3

from controllerkit.inventory import Collector, Record
from controllerkit.objects import ListOptions
from tests.support import eventually


class Manual(Collector):
    """Hands its writer to the test."""

    async def start(self):
        self._ready = asyncio.Event()
        await super().start()
        await self._ready.wait()

    async def collect(self, writer):
        self.writer = writer
        self.set_parity(True)
        self._ready.set()
        await asyncio.Event().wait()

    async def test(self):
        return None


def vm(name, namespace="", labels=None, **data):
    return Record("vm", name, {"id": name, **data}, namespace=namespace, labels=labels or {})


async def ids(db, options=None, **query):
    return [item["id"] for item in await db.list("vm", options, **query)]


def sql(path, statement, *values):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def assert_sound(path):
    """The file is whole, and its label index says exactly what its rows do."""
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]
    assert sql(path, "SELECT * FROM labels ORDER BY 1, 2, 3, 4") == sql(
        path,
        "SELECT kind, key, value, objects.id FROM objects, json_each(labels) ORDER BY 1, 2, 3, 4",
    )


def count_row_writes(path):
    """Make the file itself count writes to `objects`. Returns how to read the count."""
    sql(path, "CREATE TABLE writes (name)")
    for verb, row in (("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")):
        sql(
            path,
            f"CREATE TRIGGER count_{verb} AFTER {verb} ON objects"
            f" BEGIN INSERT INTO writes VALUES ({row}.name); END",
        )
    return lambda: [name for (name,) in sql(path, "SELECT name FROM writes")]


async def take(stream, count):
    async with asyncio.timeout(30):
        return [await anext(stream) for _ in range(count)]


def told(changes):
    return [(change.type, change.key.name) for change in changes]


def config_map(name, labels=None, **data):
    metadata = {"name": name, "labels": {"mirrored": "yes", **(labels or {})}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def ours(client):
    return ListOptions(client.namespace, labels="mirrored")


async def live(client, kind="v1/ConfigMap"):
    """What a mirror of the test's objects must hold."""
    objects = await client.list(kind, ours(client))
    for each in objects:
        each["metadata"].pop("managedFields", None)
    return objects


async def converges(collector, client, kind="v1/ConfigMap"):
    async def equal():
        assert collector.has_parity, collector.reason
        assert await collector.db.list(kind) == await live(client, kind)
        return True

    await eventually(equal)
