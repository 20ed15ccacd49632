"""Every benchmark, in the order of a full pass."""

from benchmarks.suites import caching, fleet, operating, queues, scaling, sets, takeover, watching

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
    )
}
