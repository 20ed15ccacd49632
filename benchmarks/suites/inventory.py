"""The benchmarks of the inventory: mirroring Pods, restarting, and a query by label."""

import contextlib
import sqlite3
from functools import partial

from benchmarks import pods
from benchmarks.contenders import probe
from benchmarks.model import CPU, WALL, Benchmark, Contender, Figures, Target, require
from benchmarks.rig import Rig
from benchmarks.suites.caching import CACHING, PODS

REWRITTEN, QUERYING = "rows written by a restart", "median query (ms)"

_ADDRESSES = "SELECT name, json_extract(body, '$.status.podIP') FROM objects"
_COUNT_WRITES = "CREATE TABLE written (row);" + "".join(
    f"CREATE TRIGGER on_{verb} AFTER {verb} ON objects BEGIN INSERT INTO written VALUES (1); END;"
    for verb in ("insert", "update", "delete")
)


async def mirror(rig: Rig) -> Figures:
    count, path = rig.settings["pods"], rig.folder / "pods.db"
    await pods.fill(rig.cluster, count)

    async def reach_parity() -> Figures:
        process = rig.start("ck_inventory", workload="mirror", path=str(path))
        parity = await process.report("parity")
        await process.report("done")
        return process.figures(parity)

    first = await reach_parity()
    with contextlib.closing(sqlite3.connect(path)) as db:
        found = sum(probe.checksum(*row) for row in db.execute(_ADDRESSES))
        require(found == pods.checksum(range(count)), "the file does not hold every Pod")
        db.executescript(_COUNT_WRITES)
    again = await reach_parity()
    with contextlib.closing(sqlite3.connect(path)) as db:
        (written,) = db.execute("SELECT count(*) FROM written").fetchone()
    return {**first, "restart (s)": again[WALL], REWRITTEN: written}


MIRROR = Benchmark(
    "mirror",
    "Mirroring {pods:,} Pods into SQLite",
    {"inventory": Contender(mirror), "cache": CACHING},
    (
        Target("CPU / that of caching them", ("inventory", CPU), ("cache", CPU), 2.5),
        Target("object rows written by a restart", ("inventory", REWRITTEN), limit=0),
    ),
    PODS,
)


async def query(size: str, rig: Rig) -> Figures:
    count = max(20, rig.settings[size])
    path = rig.shared / f"rows-{count}.db"
    if not path.exists():
        filling = rig.start("ck_inventory", workload="fill", path=str(path), count=count)
        await filling.report("done")
    process = rig.start("ck_inventory", workload="query", path=str(path))
    done = await process.report("done")
    require(done["rows"] == count, f"the file has {done['rows']} rows, not {count}")
    require(done["right"], "a query did not find the rows that match")
    return {QUERYING: done["median"] * 1000, **process.figures(done)}


QUERY = Benchmark(
    "query",
    "A label query that finds 20 of {small:,} or of {large:,} rows",
    {size: Contender(partial(query, size)) for size in ("small", "large")},
    (Target("time, large / small", ("large", QUERYING), ("small", QUERYING), 2),),
    {"small": 20_000, "large": 200_000},
    needs_cluster=False,
)
