import asyncio

import pytest

from controllerkit.errors import WaitTimeout
from controllerkit.variants import Provisioner, RolloutFailed
from tests.support import eventually
from tests.variants.support import DEPLOYMENT, deployment, file, names, resource


@pytest.fixture
def rollout_status(control_plane, kube_namespace):
    async def run(made):
        process = await asyncio.create_subprocess_exec(
            *(
                control_plane.kubectl,
                "--kubeconfig",
                control_plane.kubeconfig,
                "-n",
                kube_namespace,
            ),
            *("rollout", "status", "--watch=false", f"deployment/{made.metadata.name}"),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        return (await process.communicate())[0].decode()

    return run


async def test_readiness_agrees_with_kubectl(source, variant, kubelet, rollout_status):
    kubelet.fail(reason="CrashLoopBackOff")
    provisioner = variant(replicas=2)
    [made] = await provisioner.apply()

    async def crashing():
        text = str(await provisioner.probe_readiness())
        return "0 of 2 updated replicas are available" in text and "CrashLoopBackOff" in text

    await eventually(crashing)
    assert "0 of 2 updated replicas are available" in await rollout_status(made)
    kubelet.recover()
    assert await provisioner.await_readiness(60)
    assert "successfully rolled out" in await rollout_status(made)
    assert await provisioner.probe_readiness()
    assert await provisioner.cancel() == []


async def test_waiting_watches_and_a_timeout_gives_the_last_state(source, proxy, proxied):
    provisioner = Provisioner.from_yaml(file(), proxied)
    await provisioner.apply()

    async def timed_out_while_watching():
        proxy.requests.clear()
        with pytest.raises(WaitTimeout, match=r"not ready after 0\.5 s") as caught:
            await provisioner.await_readiness(0.5)
        return len(proxy.sent(verb="watch")) == 3 and caught.value.last is not None and caught.value

    error = await eventually(timed_out_while_watching)
    assert error.last.rollouts[0].state == "progressing"
    assert str(error.last) in str(error)
    for kind in ("deployments", "replicasets", "pods"):
        assert [request.verb for request in proxy.sent(resource=kind)] == ["list", "watch"]


async def test_an_image_that_cannot_be_pulled_is_reported_and_can_be_fixed(
    source, variant, kubelet, kube_client
):
    kubelet.fail(image="typo:1", message="manifest unknown")
    broken = variant({"image": "typo:1"})
    await broken.apply()
    with pytest.raises(RolloutFailed, match=r"cannot pull the image typo:1 .*manifest unknown"):
        await broken.await_readiness(60)
    fixed = variant({"image": "right:1"})
    await fixed.apply()
    assert await fixed.await_readiness(60)


async def test_an_exceeded_quota_is_reported(source, variant, kube_client):
    await kube_client.create(resource("v1/ResourceQuota", "small", hard={"pods": "1"}))

    async def counted():
        return "used" in (await kube_client.get("v1/ResourceQuota", "small")).get("status", {})

    await eventually(counted)
    provisioner = variant(replicas=2)
    await provisioner.apply()
    with pytest.raises(RolloutFailed, match="exceeded quota: small") as caught:
        await provisioner.await_readiness(60)
    assert caught.value.readiness.failed


async def test_a_missed_deadline_is_reported_with_its_cause(
    variant, kube_client, kubelet, rollout_status
):
    kubelet.fail(reason="CreateContainerConfigError", message='secret "db" not found')
    await kube_client.create(deployment(progressDeadlineSeconds=1))
    provisioner = variant()
    [made] = await provisioner.apply()

    async def explained():
        return 'secret "db" not found' in str(await provisioner.probe_readiness())

    await eventually(explained)
    with pytest.raises(RolloutFailed, match=r'progress deadline: .*secret "db" not found'):
        await provisioner.await_readiness(60)
    assert "exceeded its progress deadline" in await rollout_status(made)


async def test_waiting_for_a_variant_that_is_not_there_fails(source, variant, kube_client):
    provisioner = variant()
    assert not await provisioner.probe_readiness()
    with pytest.raises(RolloutFailed, match="has not been applied"):
        await provisioner.await_readiness(60)
    [made] = await provisioner.apply()
    progress = []
    waiting = asyncio.create_task(provisioner.await_readiness(60, on_progress=progress.append))
    await eventually(lambda: progress)
    await kube_client.delete(DEPLOYMENT, made.metadata.name)
    with pytest.raises(RolloutFailed, match="deleted"):
        await waiting


async def test_stop_scales_to_zero_and_apply_starts_again(source, variant, kube_client, kubelet):
    await variant().apply()
    await variant().await_readiness(60)
    [stopped] = await variant().stop()
    assert str(await variant().await_readiness(60)) == f"{stopped.metadata.name}: stopped"
    readiness = await variant().probe_readiness()
    assert (readiness.ready, readiness.failed) == (False, False)
    assert readiness.rollouts[0].state == "stopped"

    async def no_pods():
        return not await names(kube_client, "v1/Pod")

    await eventually(no_pods)
    await variant().apply()
    assert (await variant().await_readiness(60)).rollouts[0].available == 1
