"""Jobs end and claims are bound under the stand-in, and a deleted claim goes without it."""

import pytest

import controllerkit as ck
from controllerkit.testing import Kubelet


def job(name, **spec):
    pod = {"restartPolicy": "Never", "containers": [{"name": "a", "image": name}]}
    spec |= {"backoffLimit": 0, "template": {"spec": pod}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def claim(name, **spec):
    spec |= {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
    return kind | {"metadata": {"name": name}, "spec": spec}


def status_has(**fields):
    return lambda obj: fields.items() <= obj["status"].items()


async def test_a_job_completes_unless_it_is_told_to_fail(kube_client, kube_namespace):
    async with Kubelet(kube_client, kube_namespace) as kubelet:
        kubelet.finish(image="bad", exit_code=3)
        await kube_client.create(job("good", completions=2))
        await kube_client.create(job("bad"))
        done = await ck.until(kube_client, "jobs", "good", ck.readiness, 60)
        assert done["status"]["succeeded"] == 2
        await ck.until(kube_client, "jobs", "bad", lambda each: ck.readiness(each).failed, 60)
        [pod] = await kube_client.list(
            "pods", ck.ListOptions(kube_namespace, labels="job-name=bad")
        )
        assert pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 3
        with pytest.raises(ValueError, match="0 to 255"):
            kubelet.finish(exit_code=-1)


async def test_a_job_can_be_kept_running_until_it_is_finished(kube_client, kube_namespace):
    async with Kubelet(kube_client, kube_namespace, finish_jobs=False) as kubelet:
        await kube_client.create(job("slow"))
        await ck.until(kube_client, "jobs", "slow", status_has(active=1, ready=1), 60)
        kubelet.finish(labels={"job-name": "slow"})
        await ck.until(kube_client, "jobs", "slow", ck.readiness, 60)


async def test_a_claim_is_bound_grows_and_releases_its_volume(kube_client, kube_namespace):
    kept = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "a.test/b"}
    kept |= {"reclaimPolicy": "Retain", "allowVolumeExpansion": True}
    await kube_client.create(kept | {"metadata": {"name": kube_namespace}})

    async def volume_of(name):
        found = await ck.until(kube_client, "pvc", name, status_has(phase="Bound"), 60)
        return found["spec"]["volumeName"]

    async with Kubelet(kube_client, kube_namespace):
        await kube_client.create(claim("scratch"))
        await kube_client.create(claim("data", storageClassName=kube_namespace))
        scratch, data = await volume_of("scratch"), await volume_of("data")
        larger = {"storage": "2Gi"}
        await kube_client.patch("pvc", "data", {"spec": {"resources": {"requests": larger}}})
        await ck.until(kube_client, "pvc", "data", status_has(capacity=larger), 60)
        volume = await kube_client.get("pv", scratch)
        for name in ("scratch", "data"):
            await kube_client.delete("pvc", name)
        await ck.until_deleted(kube_client, volume, timeout=60)
        await ck.until(kube_client, "pv", data, status_has(phase="Released"), 60)

        await kube_client.create(claim("again", volumeName=data))
        await kube_client.patch("pv", data, {"spec": {"claimRef": None}})
        assert await volume_of("again") == data
    await kube_client.delete("storageclasses", kube_namespace)


async def test_a_deleted_claim_goes_with_or_without_controllers(kube_client, own_control_plane):
    async with own_control_plane.client() as bare:
        for client in (kube_client, bare):
            made = await client.create(claim("gone"))
            await client.delete("pvc", "gone")
            await ck.until_deleted(client, made, timeout=60)
