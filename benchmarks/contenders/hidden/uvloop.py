"""Comes first on each contender's path, so that all run on the same loop, whatever is installed."""

raise ModuleNotFoundError("the benchmarks run on asyncio's own loop", name="uvloop")
