"""A controller that sets each Widget's status."""

import os

import controllerkit as ck
from benchmarks.contenders import probe


class Size(ck.Struct):
    size: int = 0


class Widget(ck.Resource, api_version="benchmarks.example.com/v1"):
    spec: Size
    status: Size | None = None


async def reconcile(key, ctx):
    widget = await ctx.get(Widget, key)
    if widget is not None:
        async with ctx.status(widget) as status:
            status.size = widget.spec.size


if __name__ == "__main__":
    given = probe.settings()
    if given.get("http1"):
        os.environ["DISABLE_HTTP2"] = "1"
    if given.get("uvloop"):
        import uvloop  # noqa: F401  # Fail if it is missing: `ck.run` would go on without it.
    ck.run(ck.Manager(ck.Controller(Widget, reconcile), namespaces=[given["namespace"]]))
