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
    "page_size": "watch._listing.PAGE_SIZE",
    # client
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
