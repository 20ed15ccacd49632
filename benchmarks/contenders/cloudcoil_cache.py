"""A cloudcoil controller that reads one field of each Pod."""

from cloudcoil.application import Application
from cloudcoil.models.kubernetes.core.v1 import Pod

from benchmarks.contenders import probe

tally = probe.Tally(probe.settings()["count"])
app = Application("benchmark")
pods = app.controller(Pod, all_namespaces=True, workers=4, sync_timeout=900, events=False)


@pods.reconcile()
async def reconcile(pod: Pod) -> None:
    tally.add(pod.name, pod.status.pod_ip)


if __name__ == "__main__":
    app.main(["run"])
