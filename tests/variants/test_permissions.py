"""The manual's table of permissions, granted as a real Role."""

import re
from pathlib import Path

from controllerkit.objects import Key
from controllerkit.variants import Provisioner
from tests.support import eventually
from tests.variants.support import DEPLOYMENT, file, names

RBAC = "rbac.authorization.k8s.io"
GROUPS = {"deployments": "apps", "replicasets": "apps", "horizontalpodautoscalers": "autoscaling"}


def required_rules():
    page = (Path(__file__).parents[2] / "docs/variants.md").read_text()
    return [
        {"apiGroups": [GROUPS.get(each, "")], "resources": [each], "verbs": verbs.split(", ")}
        for resources, verbs in re.findall(r"^\| (.+) \| (.+) \| an error \|$", page, re.MULTILINE)
        for each in resources.split(", ")
    ]


async def test_the_documented_permissions_suffice_for_every_step(
    source, control_plane, kube_client, kube_namespace, kubelet
):
    user = f"engineer-{kube_namespace}"
    head = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": "variants"}}
    await kube_client.create({**head, "kind": "Role", "rules": required_rules()})
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": "variants"},
        "subjects": [{"apiGroup": RBAC, "kind": "User", "name": user}],
    }
    await kube_client.create({**head, "kind": "RoleBinding", **binding})

    async def granted():
        asked = {"namespace": kube_namespace, "verb": "list", "resource": "pods"}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        spec = {"user": user, "resourceAttributes": asked}
        reply = await kube_client.create({**review, "metadata": {"name": ""}, "spec": spec})
        return reply["status"]["allowed"]

    async def orphaned():
        return await names(kube_client) == ["checkout"]

    await eventually(granted)
    async with control_plane.client(user=user, namespace=kube_namespace) as client:
        provisioner = Provisioner.from_yaml(file(), client)
        [plan] = await provisioner.plan()
        for kind in ("StatefulSet", "DaemonSet", "PodDisruptionBudget", "NetworkPolicy"):
            assert f"no {kind} was checked, as listing them is forbidden" in plan.warnings
        [made] = await provisioner.apply()
        await provisioner.await_readiness(30)
        assert await provisioner.probe_readiness()
        await provisioner.annotate("checkout", {"run": "7"})

        changed = Provisioner.from_yaml(file(replicas=2), client)
        await changed.apply()
        assert await changed.cancel() == [Key.of(made)]
        await provisioner.stop()
        assert await provisioner.teardown(30) == [Key.of(made)]
        await provisioner.apply()
        assert await provisioner.cancel(30) == [Key.of(made)]

        # Orphans are what takes the verbs on ReplicaSets and Pods.
        await provisioner.apply()
        await eventually(lambda: names(kube_client, "v1/Pod"))
        await kube_client.delete(DEPLOYMENT, made.metadata.name, propagation="Orphan")
        await eventually(orphaned)
        await provisioner.teardown(30)
    assert await names(kube_client, "v1/Pod") == []
