"""A kopf creation handler that sets a status. It posts no Events, since the others post none."""

import kopf


@kopf.on.startup()
async def configure(settings, **_):
    settings.posting.enabled = False


@kopf.on.create("benchmarks.example.com", "v1", "widgets")
async def created(spec, patch, **_):
    patch.status["size"] = spec["size"]
