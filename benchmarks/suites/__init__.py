"""Every benchmark, in the order of a full pass. Those that leave the server heavier come last."""

from benchmarks.suites import (
    blocking,
    caching,
    developing,
    fleet,
    inventory,
    listing,
    local,
    operating,
    scaling,
    sets,
    watching,
)

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        local.QUEUE,
        local.IMPORT,
        developing.REHEARSE,
        developing.DEV,
        blocking.TASKS,
        blocking.BLOCKING,
        inventory.QUERY,
        operating.OPERATOR,
        caching.CACHE,
        listing.FIRST_LIST,
        listing.TAKEOVER,
        caching.STALL,
        caching.KINDS,
        inventory.MIRROR,
        watching.WRITES,
        watching.LATENCY,
        scaling.SHARDS,
        watching.CHURN,
        sets.APPLY_SET,
        sets.SET_GROWTH,
        scaling.GROWTH,
        scaling.MANY_NAMESPACES,
        fleet.FLEET,
        scaling.MANY_KINDS,
        caching.LARGE_CACHE,
    )
}
