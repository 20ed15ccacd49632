"""What the queue promises of large backlogs also holds for a whole controller."""

import asyncio
from collections import Counter

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from tests.support import eventually, virtual_time
from tests.support.operators import config_map

MAPS = "v1/ConfigMap"


def only_fresh(old, new):
    return new["metadata"]["name"] == "fresh"


@pytest.mark.parametrize(
    "options", [{}, {"when": only_fresh, "resync": 1}], ids=["first list", "resync"]
)
async def test_a_change_overtakes_a_controllers_backlog_of_20000_which_still_ends(
    kube_client, kube_namespace, proxy, options
):
    """The proxy supplies the first list, as creating it would take minutes. The watch is real."""
    version = (await kube_client.list_page(MAPS, ck.ListOptions(kube_namespace))).resource_version
    common = {"namespace": kube_namespace, "resourceVersion": version}
    items = [config_map(f"old-{n}", uid=str(n), **common) for n in range(20_000)]
    page = {"metadata": {"resourceVersion": version}, "items": items}
    proxy.answer(200, page, verb="list", resource="configmaps", times=1)
    order, gate = [], asyncio.Event()

    async def reconcile(key):
        order.append(key.name)
        await gate.wait()

    controller = ck.Controller(MAPS, reconcile, workers=1, **options)
    manager = ck.Manager(controller, client=proxy.client(), namespaces=[kube_namespace])
    async with manager:
        try:
            await eventually(lambda: order)
            await kube_client.create(config_map("fresh"))
            await eventually(lambda: manager.get(MAPS, ck.Key(kube_namespace, "fresh")))
        finally:
            gate.set()
        await eventually(lambda: sum(name.startswith("old-") for name in set(order)) == 20_000)
    assert order.index("fresh") == 1


@virtual_time
async def test_10000_failed_keys_all_recover_within_one_backoff_of_the_fix():
    loop, attempts, recovered = asyncio.get_running_loop(), Counter(), {}
    fixed_at = loop.time() + 0.01

    async def reconcile(key):
        attempts[key] += 1
        if loop.time() < fixed_at:
            raise OSError("down")
        recovered[key] = loop.time() - fixed_at

    reconciler = ck.Reconciler("jobs", reconcile)
    for key in range(10_000):
        reconciler.enqueue(key)
    with capture_logs():
        async with ck.Manager(reconciler):
            await eventually(lambda: len(recovered) == 10_000)
    # Each failed at once and after 5 ms, and then waited 10 ms at most.
    assert set(attempts.values()) == {3}
    assert max(recovered.values()) <= 0.01
