"""Every fault that a `FaultProxy` has, each with random settings, for a short while.

None of them lies about what is stored. A client cannot see through a 404 for an object that
exists, nor through a lost event that others follow on the same watch.
"""

import asyncio
import math
import random

from controllerkit.testing import FaultProxy
from tests.chaos.world import Report
from tests.support import eventually

FAULTS = (
    "answer",
    "answer_reads",
    "cut_connections",
    "cut_replies",
    "delay_events",
    "delay_replies",
    "delay_requests",
    "drop_events",
    "end_watches",
    "fail_watches",
    "go_silent",
    "lose_reply",
    "refuse_connections",
)
_RESOURCES = ("configmaps", "secrets", "serviceaccounts", "widgets", "gadgets")
_TEXT = "upstream connect error"


async def inflict(name: str, proxy: FaultProxy, rng: random.Random, report: Report) -> None:
    report.faults[name] += 1
    seconds = rng.uniform(0.1, 1.5)
    match = {"resource": rng.sample(_RESOURCES, 2)} if rng.random() < 0.6 else {}
    match name:
        case "cut_connections":
            proxy.cut_connections(**match)
            return
        case "drop_events":
            await _drop_last_events(proxy, proxy.open_watches(**match), seconds, rng)
            return
        case "answer":
            status = rng.choice([401, 403, 429, 500, 502, 503, 504])
            headers = {"Retry-After": "1"} if rng.random() < 0.3 else {}
            fault = proxy.answer(status, rng.choice([None, _TEXT]), headers=headers, **match)
        case "answer_reads":
            status, body = rng.choice([(404, "404 page not found"), (410, None), (200, "<html>\n")])
            proxy.cut_connections(verb="watch", **match)
            fault = proxy.answer(status, body, verb=("list", "watch"), **match)
        case "cut_replies":
            fault = proxy.cut_replies(int(10 ** rng.uniform(0, 4)) - 1, **match)
        case "delay_events" | "delay_replies" | "delay_requests":
            fault = getattr(proxy, name)(rng.choice([0.1, 0.5, math.inf]), **match)
        case "fail_watches":
            fault = proxy.fail_watches(rng.choice([410, 410, 500, 504]), **match)
        case "refuse_connections":
            fault = proxy.refuse_connections()
        case _:
            fault = getattr(proxy, name)(**match)
    with fault:
        await asyncio.sleep(seconds)


async def _drop_last_events(
    proxy: FaultProxy, watches: list, seconds: float, rng: random.Random
) -> None:
    """These watches lose all that they have left, and then are cut or told that they expired."""
    among = watches.__contains__
    with proxy.drop_events(where=among):
        await asyncio.sleep(seconds)
        if rng.random() < 0.7:
            with proxy.fail_watches(410, where=among):
                await asyncio.sleep(0.1)
        proxy.cut_connections(where=among)
        await eventually(lambda: not proxy.open_watches(where=among))
