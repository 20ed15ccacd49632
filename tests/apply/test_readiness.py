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


@pytest.mark.parametrize(
    ("obj", "expected"),
    [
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
