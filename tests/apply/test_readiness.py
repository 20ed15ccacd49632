import asyncio

import pytest
from kubernetes_asyncio.client import V1Deployment

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.testing import Kubelet
from tests.apply.support import edit, stored, workload
from tests.support import eventually
from tests.support.operators import gadget


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "DaemonSet"])
async def test_readiness_agrees_with_kubectl_through_a_rollout(
    control_plane, kube_client, kube_namespace, kind
):
    obj = workload(kind) if kind == "DaemonSet" else workload(kind, replicas=2)
    obj["spec"]["template"]["spec"]["nodeSelector"] = {"test": kube_namespace}
    gvk = f"apps/v1/{kind}"

    async def compare():
        """What both say about one state, or `None` if the object changed meanwhile."""
        before = await stored(kube_client, obj)
        process = await asyncio.create_subprocess_exec(
            control_plane.kubectl,
            *("--kubeconfig", control_plane.kubeconfig, "-n", kube_namespace),
            *("rollout", "status", f"{kind}/web", "--watch=false"),
            stdout=asyncio.subprocess.PIPE,
        )
        said = (await process.communicate())[0].decode()
        if before != await stored(kube_client, obj):
            return None
        assert process.returncode == 0
        return ck.readiness(before), said

    async def agreed(expected):
        while True:
            ours, said = await eventually(compare)
            assert ours.ready == (not said.startswith("Waiting")), (ours, said)
            if ours.ready == expected and ours.reason != "NotObserved":
                return

    async def set_image(image):
        containers = [{"name": "web", "image": image}]
        edited = await edit(
            kube_client, obj, {"spec": {"template": {"spec": {"containers": containers}}}}
        )
        assert ck.readiness(edited).reason == "NotObserved"

    async with Kubelet(kube_client, kube_namespace, node=kube_namespace) as kubelet:
        labels = {"metadata": {"labels": {"test": kube_namespace}}}
        await kube_client.patch("v1/Node", kube_namespace, labels)
        try:
            kubelet.fail()
            assert not ck.readiness(await kube_client.create(obj))
            await agreed(False)
            kubelet.recover()
            await agreed(True)
            kubelet.fail(image="web:2")
            await set_image("web:2")
            await agreed(False)
            kubelet.recover()
            await ck.until(kube_client, gvk, "web", ck.readiness, timeout=60)
            await agreed(True)
            pods = await kube_client.list("v1/Pod", ck.ListOptions(namespace=kube_namespace))
            running = [pod for pod in pods if ck.readiness(pod)]
            assert {pod["spec"]["containers"][0]["image"] for pod in running} == {"web:2"}
        finally:
            await kube_client.delete("v1/Node", kube_namespace)


async def test_an_on_delete_daemon_set_is_ready_with_its_old_pods(kube_client, kube_namespace):
    obj = workload("DaemonSet", updateStrategy={"type": "OnDelete"})
    pod = obj["spec"]["template"]["spec"]
    pod["nodeSelector"] = {"test": kube_namespace}
    async with Kubelet(kube_client, kube_namespace, node=kube_namespace):
        labels = {"metadata": {"labels": {"test": kube_namespace}}}
        await kube_client.patch("v1/Node", kube_namespace, labels)
        try:
            await kube_client.apply(obj)
            await ck.until(
                kube_client, "ds", "web", lambda ds: ds["status"].get("numberAvailable"), 60
            )
            pod["containers"][0]["image"] = "web:2"
            await kube_client.apply(obj)
            found = ck.readiness(await ck.until(kube_client, "ds", "web", ck.readiness, 60))
            assert str(found).startswith("0 of 1 Pods are updated; the others are replaced")
        finally:
            await kube_client.delete("v1/Node", kube_namespace)


def of(kind, spec=None, generation=1, **status):
    api_version, _, name = kind.rpartition("/")
    metadata = {"name": "x", "generation": generation}
    obj = {"apiVersion": api_version, "kind": name, "metadata": metadata, "spec": spec or {}}
    return obj | {"status": status}


def conditions(**values):
    return [{"type": name, "status": str(value)} for name, value in values.items()]


THING, JOB, POD = "example.com/v1/Thing", "batch/v1/Job", "v1/Pod"
CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"
SET = "apps/v1/StatefulSet"
CRASHING = [{"name": "a", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]
OVERDUE = [{"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}]
PARTITIONED = {"replicas": 3, "updateStrategy": {"rollingUpdate": {"partition": 2}}}
OUTDATED = [{"type": "Ready", "status": "True", "observedGeneration": 1}]
ON_DELETE = {"replicas": 2, "updateStrategy": {"type": "OnDelete"}}
CLAIM, LOCAL = "v1/PersistentVolumeClaim", {"storageClassName": "local"}
ON_A_NODE = {"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "a"}}}
GATED = {"readinessGates": [{"conditionType": "Registered"}]}


def seen(kind, spec, **status):
    return of(f"apps/v1/{kind}", spec, observedGeneration=1, **status)


@pytest.mark.parametrize(
    ("obj", "expected"),
    [
        (seen("Deployment", {"paused": True}), "Paused"),
        (seen("Deployment", {"paused": True}, replicas=2, updatedReplicas=1), "Paused"),
        (seen("Deployment", {"paused": True}, replicas=1, updatedReplicas=1), "RollingOut"),
        (seen("Deployment", {"paused": True, "replicas": 0}), "Ready"),
        (
            seen(
                "Deployment", {"paused": True}, replicas=1, updatedReplicas=1, availableReplicas=1
            ),
            "Ready",
        ),
        (
            seen("Deployment", {"replicas": 0}, replicas=1, updatedReplicas=1, availableReplicas=1),
            "RollingOut",
        ),
        (seen("Deployment", {}, conditions=conditions(ReplicaFailure=True)), "ReplicaFailure"),
        (seen("StatefulSet", ON_DELETE, replicas=2, readyReplicas=2), "Ready"),
        (seen("StatefulSet", ON_DELETE, replicas=2, readyReplicas=1), "RollingOut"),
        (seen("StatefulSet", {"replicas": 0}), "Ready"),
        (seen("StatefulSet", {"replicas": 0}, replicas=1, readyReplicas=1), "RollingOut"),
        (seen("DaemonSet", ON_DELETE, desiredNumberScheduled=2, numberAvailable=2), "Ready"),
        (seen("DaemonSet", ON_DELETE, desiredNumberScheduled=2, numberAvailable=1), "RollingOut"),
        (seen("DaemonSet", {}, desiredNumberScheduled=2, numberAvailable=2), "RollingOut"),
        (seen("DaemonSet", {}, desiredNumberScheduled=0), "Ready"),
        (of(JOB, {"suspend": True}), "Suspended"),
        (of(JOB, {"parallelism": 0}), "Suspended"),
        (of("batch/v1/CronJob", {"suspend": True}), "Ready"),
        (of(POD, {"schedulingGates": [{"name": "quota"}]}), "SchedulingGated"),
        (of(POD, GATED, conditions=conditions(ContainersReady=True)), "ReadinessGatesNotReady"),
        (of(POD, GATED, conditions=conditions(ContainersReady=False)), "PodNotReady"),
        (of(CLAIM, LOCAL, phase="Pending"), "WaitForFirstConsumer"),
        (of(CLAIM, LOCAL, phase="Pending") | ON_A_NODE, "NotBound"),
        (of(CLAIM, LOCAL | {"volumeName": "a"}, phase="Pending"), "NotBound"),
        (of(THING, {"suspend": True}, observedGeneration=-1), "Suspended"),
        (of(THING, {"paused": True}, conditions=conditions(Ready=False)), "Paused"),
        (of(THING, {"paused": True}, conditions=conditions(Ready=True)), "Ready"),
        (of(THING, {"paused": True}, conditions=conditions(Stalled=True)), "failed Stalled"),
        (None, "NotFound"),
        (of("v1/ConfigMap"), "Ready"),
        (of("v1/ConfigMap") | {"metadata": {"deletionTimestamp": "now"}}, "Terminating"),
        (of("apps/v1/Deployment", {"replicas": 0}), "NotObserved"),
        (of("apps/v1/Deployment", {"replicas": 0}, observedGeneration=1), "Ready"),
        (
            of("apps/v1/Deployment", observedGeneration=1, conditions=OVERDUE),
            "failed ProgressDeadlineExceeded",
        ),
        (of(SET, PARTITIONED, observedGeneration=1, readyReplicas=3), "RollingOut"),
        (of(SET, PARTITIONED, observedGeneration=1, readyReplicas=3, updatedReplicas=1), "Ready"),
        (of("apps/v1/ReplicaSet", observedGeneration=1, replicas=1), "RollingOut"),
        (of(JOB, active=1), "JobRunning"),
        (of(JOB, conditions=conditions(Complete=True)), "Ready"),
        (of(JOB, conditions=conditions(Failed=True)), "failed JobFailed"),
        (of(POD, phase="Running", conditions=conditions(Ready=False)), "PodNotReady"),
        (of(POD, phase="Succeeded"), "Ready"),
        (of(POD, phase="Failed"), "failed PodFailed"),
        (of(POD, phase="Running", containerStatuses=CRASHING), "failed CrashLoopBackOff"),
        (of("v1/PersistentVolumeClaim", phase="Pending"), "NotBound"),
        (of("v1/PersistentVolumeClaim", phase="Bound"), "Ready"),
        (of("v1/Service", {"type": "LoadBalancer"}), "NoAddress"),
        (of("v1/Service", {"type": "LoadBalancer"}, loadBalancer={"ingress": [{}]}), "Ready"),
        (of("v1/Namespace", phase="Active"), "Ready"),
        (of(CRD), "NotEstablished"),
        (of(CRD, conditions=conditions(NamesAccepted=False)), "failed NamesNotAccepted"),
        (of(CRD, conditions=conditions(Established=True)), "Ready"),
        (of("apiregistration.k8s.io/v1/APIService"), "NotAvailable"),
        (of(THING), "Ready"),
        (of(THING, conditions="none", observedGeneration=[]), "Ready"),
        (of(THING, generation=2, observedGeneration=1), "NotObserved"),
        (of(THING, generation=2, conditions=OUTDATED), "NotObserved"),
        (of(THING, conditions=conditions(Ready="Unknown")), "NotReady"),
        (of(THING, conditions=conditions(Ready=True, Reconciling=True)), "Reconciling"),
        (of(THING, conditions=conditions(Stalled=True)), "failed Stalled"),
        (gadget("its class expects a status"), "NotObserved"),
    ],
)
def test_each_kind_is_judged_by_its_own_signs(obj, expected):
    found = ck.readiness(obj)
    assert ("failed " if found.failed else "") + found.reason == expected
    assert bool(found) == found.ready == (expected == "Ready")


@pytest.mark.parametrize("kind", [Deployment, V1Deployment])
def test_classes_and_models_are_judged_like_dicts(kind):
    status = {"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "availableReplicas": 1}
    obj = workload(replicas=2) | {"status": status}
    assert str(ck.readiness(obj)) == "1 of 2 updated replicas are available"
    assert ck.readiness(ck.from_dict(kind, obj)) == ck.readiness(obj)
