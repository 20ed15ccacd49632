import pytest

from controllerkit.watch import delete_and_wait, until
from tests.support import eventually
from tests.variants.support import resource

POD = "v1/Pod"


@pytest.fixture
async def run(kube_client, kubelet):
    await eventually(lambda: kube_client.get("v1/ServiceAccount", "default"))

    async def create(name, labels=None, **spec):
        pod = resource(POD, name, containers=[{"name": "main", "image": "main:1"}], **spec)
        pod["metadata"]["labels"] = labels or {}
        return await kube_client.create(pod)

    return create


async def with_ready(client, name, value):
    def holds(pod):
        conditions = pod["status"].get("conditions", [])
        return any((each["type"], each["status"]) == ("Ready", value) for each in conditions)

    return await until(client, POD, name, holds, timeout=30)


async def test_pods_run_and_fail_on_request(run, kubelet, kube_client):
    await run("a", {"mood": "bad"})
    await run("b")
    a, b = [await with_ready(kube_client, name, "True") for name in "ab"]
    assert a["status"]["phase"] == "Running"
    assert a["status"]["podIP"] != b["status"]["podIP"]

    kubelet.fail(labels="mood=bad", reason="CrashLoopBackOff")
    [container] = (await with_ready(kube_client, "a", "False"))["status"]["containerStatuses"]
    assert container["state"]["waiting"]["reason"] == "CrashLoopBackOff"
    kubelet.recover()
    assert (await with_ready(kube_client, "a", "True"))["status"]["podIP"] == a["status"]["podIP"]
    untouched = await kube_client.get(POD, "b")
    assert untouched["metadata"]["resourceVersion"] == b["metadata"]["resourceVersion"]


async def test_a_failing_init_container_holds_back_the_others(run, kubelet, kube_client):
    kubelet.fail(image="setup:1")
    await run("a", initContainers=[{"name": "setup", "image": "setup:1"}])
    status = (await with_ready(kube_client, "a", "False"))["status"]
    assert status["phase"] == "Pending"
    assert status["containerStatuses"][0]["state"] == {"waiting": {"reason": "PodInitializing"}}
    kubelet.recover()
    await with_ready(kube_client, "a", "True")
    # A container that has finished stays finished.
    kubelet.fail(reason="CrashLoopBackOff")
    status = (await with_ready(kube_client, "a", "False"))["status"]
    assert status["initContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 0


async def test_a_readiness_gate_is_honoured(run, kube_client):
    await run("a", readinessGates=[{"conditionType": "example.com/open"}])
    await with_ready(kube_client, "a", "False")
    gate = {"status": {"conditions": [{"type": "example.com/open", "status": "True"}]}}
    await kube_client.patch(POD, "a", gate, type="strategic", subresource="status")
    assert await with_ready(kube_client, "a", "True")


async def test_a_pod_that_names_a_node_can_be_deleted(run, kube_client):
    await delete_and_wait(kube_client, await run("a", nodeName="node-1"), timeout=20)
    assert await kube_client.get(POD, "a") is None
