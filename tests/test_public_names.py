"""A name that is released stays for good, so adding one is a decision."""

import importlib
import subprocess
import sys

import pytest

PUBLIC = {
    "controllerkit": """
        ApiResource ChangeStream ExecResult Explanation HealthStatus ManagerView
        Page SetResult WatchEvent
        AlreadyExists ApiError CacheOptions Change ChangeType Client Column Condition ConfigError
        Conflict Context Controller DecodeError Error FieldConflict Finalizer Forbidden GVK Health
        Informer Invalid Key KindNotServed LabelSelector LabelSelectorRequirement LeadershipLost
        Lease ListOptions ListWatch Manager NotFound ObjectMeta OwnerReference PermanentError
        Quantity Reconciler Requeue Resource Scale Schema Shards Struct Unreachable WaitTimeout
        Watch annotations_changed any_of changes crd delete_and_wait field generation_changed
        labels_changed per_kind migrate_storage
        run set_condition to_dict until until_deleted
        from_dict load_yaml
        SyncClient SyncContext SyncManagerView SyncTaskContext Task TaskContext
        apply_set delete_set Rate child_name
        Fleet NotReady Readiness readiness ALL_NAMESPACES
    """,
    "controllerkit.kinds": "lookup",
    "controllerkit.manifests": "Chart Manifests generate generate_chart",
    "controllerkit.queue": """
        ExponentialBackoff MaxOf QueueShutDown RateLimiter TokenBucket WorkQueue
    """,
    "controllerkit.admission": """
        Converter Deny Mutator Request User Validator Webhooks
    """,
    "controllerkit.inventory": """
        Changes Found Parity
        Collector Container Database Field InventoryError KubernetesCollector PollingCollector
        Predicate Record Server Writer
    """,
    "controllerkit.variants": """
        Plan Provisioner Readiness Rollout RolloutFailed VariantError
    """,
    "controllerkit.testing": """
        ControlPlane Fault FaultProxy Kubelet Request install register_webhooks settle skip_ahead
        Rehearsal eventually rehearse CheckFailed CheckReport check
    """,
}


@pytest.mark.parametrize("package", PUBLIC)
def test_public_names_are_these(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == sorted(PUBLIC[package].split())
    assert all(hasattr(module, name) for name in module.__all__)


def test_import_loads_nothing_heavy():
    script = "import sys, controllerkit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = "yaml structlog tenacity rich click prometheus_client aiohttp kubernetes_asyncio"
    heavy += " anyio h11 zstandard zlib_ng controllerkit.kinds.core"
    assert not set(heavy.split()) & set(loaded)
