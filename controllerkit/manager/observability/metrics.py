"""A manager's metrics for Prometheus, read at each scrape from whatever runs at that moment.

Names and labels are controller-runtime's and client-go's where those have one. Anyone who can
reach the port may read them, so no label names an object or a source file. `explain` does that.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from time import monotonic
from weakref import WeakKeyDictionary, WeakSet

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import Metric

from controllerkit._measurements import SECONDS, Histogram
from controllerkit.cluster import Cluster
from controllerkit.controller import STUCK_SECONDS, Runner
from controllerkit.manager.observability.snapshot import Snapshot
from controllerkit.watch import State

_BOUNDS = (*(str(float(bound)) for bound in SECONDS), "+Inf")
_RESULTS = ("error", "requeue", "requeue_after", "waiting")
_FAMILIES = {
    "controller_runtime_reconcile_total": ("counter", "Reconciles, by their result."),
    "controller_runtime_reconcile_errors_total": ("counter", "Reconciles that failed."),
    "controller_runtime_terminal_reconcile_errors_total": ("counter", "Failures not retried."),
    "controller_runtime_reconcile_timeouts_total": ("counter", "Reconciles that timed out."),
    "controller_runtime_reconcile_time_seconds": ("histogram", "How long a reconcile takes."),
    "controller_runtime_max_concurrent_reconciles": ("gauge", "Workers."),
    "controller_runtime_active_workers": ("gauge", "Workers that hold a key."),
    "controller_runtime_webhook_requests_total": ("counter", "Webhook calls, by HTTP status."),
    "controller_runtime_webhook_requests_in_flight": ("gauge", "Webhook calls being served."),
    "controller_runtime_webhook_latency_seconds": ("histogram", "How long a webhook call takes."),
    "workqueue_depth": ("gauge", "Keys that wait for a worker."),
    "workqueue_adds_total": ("counter", "Keys that were queued."),
    "workqueue_retries_total": ("counter", "Keys that were queued for a retry."),
    "workqueue_queue_duration_seconds": ("histogram", "How long a key waits for a worker."),
    "workqueue_work_duration_seconds": ("histogram", "How long a worker holds a key."),
    "workqueue_unfinished_work_seconds": ("gauge", "The ages of running reconciles, summed."),
    "workqueue_longest_running_processor_seconds": ("gauge", "The age of the oldest of them."),
    "rest_client_requests_total": ("counter", "Requests to the API server."),
    "rest_client_request_duration_seconds": ("histogram", "How long a request takes."),
    "leader_election_master_status": ("gauge", "1 if this replica holds the lease."),
    "controllerkit_shards_held": ("gauge", "Shards that this replica holds."),
    "controllerkit_failing_keys": ("gauge", "Keys whose last reconcile failed."),
    "controllerkit_waiting_keys": ("gauge", "Keys whose last reconcile raised NotReady."),
    "controllerkit_tasks": ("gauge", "Tasks, by their state."),
    "controllerkit_task_errors_total": ("counter", "Attempts of tasks that failed."),
    "controllerkit_stuck_reconcile_seconds": ("gauge", "The age of the oldest, if very long."),
    "controllerkit_conversion_failures_total": ("counter", "Conversions that failed."),
    "controllerkit_unconvertible_object": ("gauge", "Objects that fail to convert."),
    "controllerkit_cluster_up": ("gauge", "1 if a cluster of the fleet answers."),
    "controllerkit_cache_objects": ("gauge", "Objects in the caches of a kind."),
    "controllerkit_watch_up": ("gauge", "1 if every watch of a kind is open and current."),
    "controllerkit_watch_silence_seconds": ("gauge", "Time since a watch heard from the server."),
    "controllerkit_event_loop_lag_seconds": ("histogram", "How late the event loop's timers are."),
}


class Samples:
    """A copy of the metrics at one moment, which another thread can render."""

    def __init__(self) -> None:
        self.cluster: str | None = None  # Labels what is added next. The hub's series have none.
        self._values: dict[str, list[tuple[dict[str, str], float | Histogram]]] = {}

    def add(self, name: str, labels: dict[str, str], value: float | Histogram) -> None:
        if isinstance(value, Histogram):
            live, value = value, Histogram()
            value.counts, value.total = list(live.counts), live.total
        if self.cluster is not None:
            labels = labels | {"cluster": self.cluster}
        self._values.setdefault(name, []).append((labels, value))

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Ours, then the default registry's: those of the process, and the user's own."""
        taken = set()
        for name, values in self._values.items():
            type_, description = _FAMILIES[name]
            family = Metric(name.removesuffix("_total"), description, type_)
            for labels, value in values:
                if not isinstance(value, Histogram):
                    family.add_sample(name, labels, value)
                    continue
                for bound, count in zip(_BOUNDS, accumulate(value.counts), strict=True):
                    family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
                family.add_sample(f"{name}_count", labels, sum(value.counts))
                family.add_sample(f"{name}_sum", labels, value.total)
            taken.add(family.name)
            yield family
        # Prometheus refuses a whole scrape that has one name twice.
        yield from (family for family in REGISTRY.collect() if family.name not in taken)


class Exposition:
    """Collects a manager's metrics in Prometheus' format."""

    def __init__(self, loop_lag: Histogram) -> None:
        self._lag = loop_lag
        self._successes: WeakKeyDictionary[Runner, int] = WeakKeyDictionary()
        self._with_tasks: WeakSet[Runner] = WeakSet()  # The others have no series for tasks.

    def collect(self, snapshot: Snapshot) -> Samples:
        samples, clusters = Samples(), snapshot.clusters
        # While a controller is being replaced, two have its name; the first is the one at work.
        runners = {(r.name, r.keys.cluster): r for r, *_ in snapshot.controllers[::-1]}
        for runner in runners.values():
            samples.cluster = runner.keys.cluster
            self._add_results(samples, runner)
            _add_work(samples, runner)
        for cluster in clusters.all():
            samples.cluster = cluster.name
            _add_caches(samples, cluster)
            _add_requests(samples, cluster)
        for name in clusters.names():
            samples.cluster, member = name, clusters.members.get(name)
            samples.add(
                "controllerkit_cluster_up", {}, bool(member and member.state is State.RUNNING)
            )
        samples.cluster = None
        # Two servers may both answer at one path. A series must not appear twice.
        served = (sample for server in snapshot.webhooks[::-1] for sample in server.samples())
        for sample in {(each[0], *each[1].values()): each for each in served}.values():
            samples.add(*sample)
        for name, leading in snapshot.leases.items():
            samples.add("leader_election_master_status", {"name": name}, leading)
        for name, held in snapshot.shards.items():
            samples.add("controllerkit_shards_held", {"name": name}, len(held))
        samples.add("controllerkit_event_loop_lag_seconds", {}, self._lag)
        return samples

    def _add_results(self, samples: Samples, runner: Runner) -> None:
        labels, results = {"controller": runner.name}, runner.outcomes.results
        # A failure is counted before its run ends, and a counter must never seem to fall.
        plain = sum(runner.workers.durations.counts) - sum(
            results[r] for r in (*_RESULTS, "cancelled")
        )
        successes = self._successes[runner] = max(plain, self._successes.get(runner, 0))
        for result, count in (("success", successes), *((r, results[r]) for r in _RESULTS)):
            samples.add("controller_runtime_reconcile_total", labels | {"result": result}, count)
        for name, value in (
            ("reconcile_errors_total", results["error"]),
            ("terminal_reconcile_errors_total", results["terminal"]),
            ("reconcile_timeouts_total", results["timeout"]),
            ("max_concurrent_reconciles", runner.reconciler.workers),
            ("active_workers", len(runner.runs())),
        ):
            samples.add(f"controller_runtime_{name}", labels, value)
        samples.add("controller_runtime_reconcile_time_seconds", labels, runner.workers.durations)
        samples.add("controllerkit_failing_keys", labels, len(runner.keys.failing))
        samples.add("controllerkit_waiting_keys", labels, len(runner.keys.waiting))
        states, errors = runner.tasks.counts()
        if errors or any(states.values()) or runner in self._with_tasks:
            self._with_tasks.add(runner)
            for state, count in states.items():
                samples.add("controllerkit_tasks", labels | {"state": str(state)}, count)
            samples.add("controllerkit_task_errors_total", labels, errors)


def _add_work(samples: Samples, runner: Runner) -> None:
    now, runs = monotonic(), runner.runs()
    ages = [now - run.started for run in runs]
    values: Iterable[tuple[str, float | Histogram]] = (
        ("depth", len(runner.queue)),
        ("adds_total", runner.queue.adds),
        ("retries_total", runner.queue.requeues),
        ("queue_duration_seconds", runner.waits),
        ("work_duration_seconds", runner.workers.durations),
        ("unfinished_work_seconds", sum(ages)),
        ("longest_running_processor_seconds", max(ages, default=0)),
    )
    for name, value in values:
        samples.add(f"workqueue_{name}", {"name": runner.name, "controller": runner.name}, value)
    if (age := max(ages, default=0)) > STUCK_SECONDS:
        samples.add("controllerkit_stuck_reconcile_seconds", {"controller": runner.name}, age)


def _add_requests(samples: Samples, cluster: Cluster) -> None:
    requests = cluster.client.metrics
    for (code, method, host), count in requests.requests.items():
        labels = {"code": code, "method": method, "host": host}
        samples.add("rest_client_requests_total", labels, count)
    for (verb, host), times in requests.durations.items():
        samples.add("rest_client_request_duration_seconds", {"verb": verb, "host": host}, times)


def _add_caches(samples: Samples, cluster: Cluster) -> None:
    now = asyncio.get_running_loop().time()
    objects: Counter[str] = Counter()
    down, silence = set(), dict[str, float]()
    for cache in cluster.caches:
        objects[cache.name] += len(cache.entries())
        if cache.troubled or cache.state is not State.RUNNING:
            down.add(cache.name)
        for informer in cache.informers.values():
            if heard_at := informer.reflector.heard_at:
                silence[cache.name] = max(now - heard_at, silence.get(cache.name, 0))
    for kind, count in objects.items():
        samples.add("controllerkit_cache_objects", {"kind": kind}, count)
        samples.add("controllerkit_watch_up", {"kind": kind}, kind not in down)
    for kind, seconds in silence.items():
        samples.add("controllerkit_watch_silence_seconds", {"kind": kind}, seconds)
