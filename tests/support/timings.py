"""The one place where tests reach for the product's private delays and sizes."""

import pytest

# Each name that a test may use, and the constant behind it.
_CONSTANTS = {
    # controller
    "cancel_grace": "controller._workers.CANCEL_GRACE_SECONDS",
    "collector_patience": "controller.context._pruning._COLLECTOR_PATIENCE",
    "queued_deletes": "controller._sources._QUEUED_DELETES",
    "recreate_patience": "controller.context._children._RECREATE_PATIENCE",
    "remembered_absent": "controller._keys._REMEMBERED_ABSENT",
    "stuck": "controller._workers.STUCK_SECONDS",
    "unwatched": "controller._outcomes.UNWATCHED_SECONDS",
    # apply
    "record_part_bytes": "apply.sets._record._PART_BYTES",
    "set_patience": "apply.sets._direct._Direct.patience",
    # cluster
    "cluster_silent": "cluster._reachability.SILENT_SECONDS",
    "cluster_slow": "cluster._reachability.SLOW_SECONDS",
    # watch
    "busy_kind": "watch._namespace._BUSY_SECONDS",
    "largest_page": "watch._listing._LARGEST_PAGE",
    "most_states": "watch._waits._MOST_STATES",
    "recheck_spread": "watch._reflector._SPREAD",
    "soonest_recheck": "watch._reflector._SOONEST_RECHECK",
    "stream_silence": "watch._listing._STREAM_SILENCE",
    "worth_a_probe": "watch._relisting._WORTH_A_PROBE",
    "page_size": "watch._listing.PAGE_SIZE",
    # client
    "connect": "client.transport._sockets.CONNECT_SECONDS",
    "connection_window": "client.transport._http2._CONNECTION_WINDOW",
    "handshake": "client.transport._sockets.HANDSHAKE_SECONDS",
    "idle_connection": "client.transport._http2.IDLE_SECONDS",
    "late_head": "client.transport._gateway.LATE_SECONDS",
    "log_backoff": "client._logs._BACKOFF",
    "max_event_bytes": "client._limits.MAX_EVENT_BYTES",
    "piece_bytes": "client._lists.PIECE_BYTES",
    "pings": "client.transport._pool.PINGS",
    "streams_in_a_lifetime": "client.transport._http2.STREAMS_IN_A_LIFETIME",
    "suspect_connection": "client.transport._pool._SUSPECT_SECONDS",
    "max_page_bytes": "client._limits.MAX_PAGE_BYTES",
    # manager
    "idle_probe": "manager.observability._server.IDLE_SECONDS",
    "wedged": "manager.observability._probes.WEDGED_SECONDS",
    "stuck_in_metrics": "manager.observability._metrics.STUCK_SECONDS",
}


@pytest.fixture
def timings(monkeypatch):
    """`timings(stuck=0.02)` shortens a delay, or shrinks a size, until the test ends."""

    def change(**values):
        for name, value in values.items():
            monkeypatch.setattr(f"controllerkit.{_CONSTANTS[name]}", value)

    return change
