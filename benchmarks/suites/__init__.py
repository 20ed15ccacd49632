"""Every benchmark, in the order of a full pass."""

from benchmarks.suites import (
    caching,
    fleet,
    memory,
    operating,
    planning,
    queues,
    scaling,
    sets,
    takeover,
    watching,
)

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        queues.QUEUE,
        operating.OPERATOR,
        caching.CACHE,
        caching.LARGE_CACHE,
        watching.CHURN,
        watching.LATENCY,
        scaling.MANY_NAMESPACES,
        fleet.FLEET,
        takeover.TAKEOVER,
        sets.APPLY_SET,
        scaling.GROWTH,
        scaling.MORE_NAMESPACES,
        scaling.MORE_OWNERS,
        planning.PLAN,
        memory.LONG_LIFE,
    )
}
