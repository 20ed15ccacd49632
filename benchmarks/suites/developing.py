"""How long an operator's author waits: for a test, and for an edit to take effect."""

from functools import partial

from benchmarks.model import Benchmark, Contender, Figures, Target
from benchmarks.rig import Rig

TEST, START = "one test (ms)", "to the first reconcile (ms)"


async def wait_for(way: str, figure: str, rig: Rig) -> Figures:
    """Each process starts a control plane of its own, from the programs of the harness's."""
    places = {"assets": rig.cluster.address.assets, "folder": str(rig.folder)}
    process = rig.start("ck_developer", way, **places, **rig.settings)
    return {figure: (await process.report("done"))["seconds"] * 1000}


REHEARSE = Benchmark(
    "rehearse",
    "A test of a WebApp, {count} times",
    {
        "rehearse": Contender(partial(wait_for, "rehearse", TEST)),
        "control-plane": Contender(partial(wait_for, "live", TEST), ours=False),
    },
    (
        Target(
            "time / the same test's on a running control plane",
            ("rehearse", TEST),
            ("control-plane", TEST),
            1 / 50,
            "under",
        ),
    ),
    {"count": 10},
)

DEV = Benchmark(
    "dev",
    "A new version of an operator, {count} times",
    {
        "dev": Contender(partial(wait_for, "dev", START)),
        "run": Contender(partial(wait_for, "run", START), ours=False),
    },
    (Target("time from a save / a cold run's", ("dev", START), ("run", START), 2),),
    {"count": 3},
)
