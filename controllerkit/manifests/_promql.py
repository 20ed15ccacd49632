"""The alert rules and the dashboard, for the features that a manager uses.

`scraped` is the label matcher that picks one installation's series.
"""

from collections.abc import Iterator

from controllerkit._json import Json
from controllerkit.manager import Manager, webhook_servers

_BY_CONTROLLER = "controller, cluster"


def alerts(manager: Manager, scraped: str, title: str) -> list[Json]:
    return [
        {
            "alert": name,
            "expr": query.replace("@", scraped),
            "for": lasting,
            "labels": {"severity": severity},
            "annotations": {"summary": f"{title}: {summary}", "description": step},
        }
        for name, query, lasting, severity, summary, step in _alerts(manager)
    ]


def _alerts(manager: Manager) -> Iterator[tuple[str, str, str, str, str, str]]:
    def most(metric: str, by: str = _BY_CONTROLLER) -> str:
        return f"max by (namespace, job, {by}) ({metric}{{@}})"

    controller = "{{ $labels.controller }}"
    explain = f"Forward the leader's probe port, and run: controllerkit explain {controller}"
    logs = "Read the operator's log with kubectl logs."
    pods = "Look at its Pods with kubectl describe, and at kubectl logs --previous."
    yield "OperatorDown", "absent(up{@} == 1)", "5m", "critical", "no replica answers", pods
    for name, metric, lasting, summary in (
        ("OperatorKeysFailing", "failing_keys", "15m", "fails for some objects"),
        ("OperatorKeysWaiting", "waiting_keys", "1h", "has objects that are not ready"),
        ("OperatorReconcileStuck", "stuck_reconcile_seconds", "5m", "has a stuck reconcile"),
    ):
        query = f"{most(f'controllerkit_{metric}')} > 0"
        yield name, query, lasting, "warning", f"{controller} {summary}", explain
    waits = "workqueue_queue_duration_seconds"
    query = f"rate({waits}_sum{{@}}[5m]) / rate({waits}_count{{@}}[5m]) > 60"
    yield "OperatorBacklog", query, "15m", "warning", f"{controller} falls behind", explain
    query, summary = "controllerkit_watch_up{@} == 0", "it cannot watch {{ $labels.kind }}"
    yield "OperatorWatchDown", query, "10m", "warning", summary, logs
    query = "rate(controllerkit_event_loop_lag_seconds_sum{@}[15m]) > 0.05"
    yield "OperatorLoopBlocked", query, "5m", "warning", "code blocks its event loop", logs
    leases = "See who holds its Leases with kubectl get leases."
    if manager.lease is not None:
        query = f"{most('leader_election_master_status', 'name')} == 0"
        yield "OperatorHasNoLeader", query, "5m", "critical", "no replica leads", leases
    if manager.shards is not None:
        query = f"sum by (namespace, job) (controllerkit_shards_held{{@}}) < {manager.shards.count}"
        yield "OperatorShardsUnheld", query, "5m", "critical", "some shards have no replica", leases
    if manager.fleet is not None:
        query, summary = "controllerkit_cluster_up{@} == 0", "{{ $labels.cluster }} does not answer"
        yield "OperatorClusterDown", query, "10m", "warning", summary, logs
    if webhook_servers(manager.runnables):
        query = 'rate(controller_runtime_webhook_requests_total{@,code=~"5.."}[5m]) > 0'
        summary = "{{ $labels.webhook }} fails or times out"
        yield "OperatorWebhookFailing", query, "10m", "critical", summary, logs
        query = f"{most('controllerkit_unconvertible_object', 'kind')} > 0"
        summary = "some {{ $labels.kind }} cannot be converted"
        yield "OperatorConversionFailing", query, "5m", "critical", summary, logs


def dashboard(manager: Manager, scraped: str, title: str) -> Json:
    source = {"type": "prometheus", "uid": "${datasource}"}
    panels = [
        {
            "id": number + 1,
            "type": "timeseries",
            "title": heading,
            "datasource": source,
            "gridPos": {"x": number % 3 * 8, "y": number // 3 * 8, "w": 8, "h": 8},
            "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
            "targets": [{"refId": "A", "expr": query.replace("@", scraped)}],
        }
        for number, (heading, unit, query) in enumerate(_panels(manager))
    ]
    return {
        "title": title,
        "tags": ["controllerkit"],
        "schemaVersion": 39,
        "refresh": "30s",
        "time": {"from": "now-3h", "to": "now"},
        "templating": {
            "list": [{"name": "datasource", "type": "datasource", "query": "prometheus"}]
        },
        "panels": panels,
    }


def _panels(manager: Manager) -> Iterator[tuple[str, str, str]]:
    def total(metric: str, by: str = _BY_CONTROLLER) -> str:
        return f"sum by ({by}) ({metric}{{@}})"

    def rate(metric: str, by: str) -> str:
        return f"sum by ({by}) (rate({metric}{{@}}[5m]))"

    def slowest(metric: str, by: str = _BY_CONTROLLER) -> str:
        return f"histogram_quantile(0.99, {rate(f'{metric}_bucket', f'le, {by}')})"

    runtime = "controller_runtime"
    yield "Replicas that answer", "short", total("up", "job")
    yield "Failing keys", "short", total("controllerkit_failing_keys")
    yield "Keys that are not ready", "short", total("controllerkit_waiting_keys")
    yield "Reconciles", "ops", rate(f"{runtime}_reconcile_total", "controller, result")
    yield "Reconcile time, p99", "s", slowest(f"{runtime}_reconcile_time_seconds")
    yield "Busy workers", "short", total(f"{runtime}_active_workers")
    yield "Queued keys", "short", total("workqueue_depth")
    yield "Time in the queue, p99", "s", slowest("workqueue_queue_duration_seconds")
    yield "Event loop lag, p99", "s", slowest("controllerkit_event_loop_lag_seconds", "pod")
    yield "API requests", "reqps", rate("rest_client_requests_total", "method, code")
    yield "Watches that are up", "short", "min by (kind, cluster) (controllerkit_watch_up{@})"
    yield "Cached objects", "short", total("controllerkit_cache_objects", "kind, pod")
    yield "CPU", "short", rate("process_cpu_seconds_total", "pod")
    yield "Memory", "bytes", total("process_resident_memory_bytes", "pod")
    if manager.lease is not None:
        yield "Leader", "short", total("leader_election_master_status", "pod")
    if manager.shards is not None:
        yield "Shards", "short", total("controllerkit_shards_held", "pod")
    if webhook_servers(manager.runnables):
        yield "Webhook time, p99", "s", slowest(f"{runtime}_webhook_latency_seconds", "webhook")
