"""kopf's cheapest way to see every Pod: an event handler, which stores and writes nothing."""

import kopf

from benchmarks.contenders import probe

tally = probe.Tally(probe.settings()["count"])


@kopf.on.startup()
async def configure(settings, **_):
    settings.posting.enabled = False


@kopf.on.event("v1", "pods")
async def seen(name, status, **_):
    tally.add(name, status["podIP"])
