"""The one place where tests reach for the product's private delays and sizes."""

import pytest

# Each name that a test may use, and the constant behind it.
_CONSTANTS = {
    # controller
    "cancel_grace": "controller.loop.workers.CANCEL_GRACE_SECONDS",
    "collector_patience": "controller.context.pruning._COLLECTOR_PATIENCE",
    "queued_deletes": "controller.loop.sources._QUEUED_DELETES",
    "recreate_patience": "controller.context.children._RECREATE_PATIENCE",
    "remembered_absent": "controller.loop.key_table._REMEMBERED_ABSENT",
    "stuck": "controller.loop.workers.STUCK_SECONDS",
    "unwatched": "controller.loop.outcomes.UNWATCHED_SECONDS",
    # apply
    "record_part_bytes": "apply.sets.record._PART_BYTES",
    "set_patience": "apply.sets.direct._Direct.patience",
    # cluster
    "cluster_silent": "cluster.reachability.SILENT_SECONDS",
    "cluster_slow": "cluster.reachability.SLOW_SECONDS",
    # watch
    "busy_kind": "watch.cache.namespace_informer._BUSY_SECONDS",
    "largest_page": "watch.listing._LARGEST_PAGE",
    "most_states": "watch.waits._MOST_STATES",
    "recheck_spread": "watch.reflector._SPREAD",
    "soonest_recheck": "watch.reflector._SOONEST_RECHECK",
    "stream_silence": "watch.listing._STREAM_SILENCE",
    "worth_a_probe": "watch.cache.relisting._WORTH_A_PROBE",
    "page_size": "watch.listing.PAGE_SIZE",
    # client
    "connect": "client.http.sockets.CONNECT_SECONDS",
    "connection_window": "client.http.http2._CONNECTION_WINDOW",
    "handshake": "client.http.sockets.HANDSHAKE_SECONDS",
    "idle_connection": "client.http.http2.IDLE_SECONDS",
    "late_head": "client.http.gateway.LATE_SECONDS",
    "log_backoff": "client.pod_logs._BACKOFF",
    "max_event_bytes": "client.limits.MAX_EVENT_BYTES",
    "piece_bytes": "client.list_reply.PIECE_BYTES",
    "pings": "client.http.http2_pool.PINGS",
    "streams_in_a_lifetime": "client.http.http2.STREAMS_IN_A_LIFETIME",
    "suspect_connection": "client.http.http2_pool._SUSPECT_SECONDS",
    "max_page_bytes": "client.limits.MAX_PAGE_BYTES",
    # admission and inventory
    "authority_lifetime": "admission.certificates._authority.LIFETIME",
    "heartbeat": "inventory._feed.HEARTBEAT_SECONDS",
    "parity_renewal": "inventory._parity.RENEW_SECONDS",
    "stalled_reader": "inventory._feed.STALL_SECONDS",
    "statement_bytes": "inventory._kubernetes._BYTES_TO_A_STATEMENT",
    # manager
    "idle_probe": "manager.observability.probe_server.IDLE_SECONDS",
    "wedged": "manager.observability.probes.WEDGED_SECONDS",
    "stuck_in_metrics": "manager.observability.metrics.STUCK_SECONDS",
}


@pytest.fixture
def timings(monkeypatch):
    """`timings(stuck=0.02)` shortens a delay, or shrinks a size, until the test ends."""

    def change(**values):
        for name, value in values.items():
            monkeypatch.setattr(f"controllerkit.{_CONSTANTS[name]}", value)

    return change
