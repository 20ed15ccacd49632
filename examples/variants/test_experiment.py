import sys
from pathlib import Path

import yaml

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.testing import Kubelet
from examples.variants.experiment import experiment

HERE = Path(__file__).parent


async def test_the_variant_is_removed_even_if_the_command_fails(kube_client, kube_namespace, capfd):
    for manifest in yaml.safe_load_all((HERE / "shop.yaml").read_bytes()):
        await kube_client.create(manifest)
    script = "import os; print('measuring', os.environ['VARIANT_DEPLOYMENTS']); exit(3)"

    async with Kubelet(kube_client, kube_namespace):
        command = [sys.executable, "-c", script]
        assert await experiment(kube_client, str(HERE / "more-cpu.yaml"), command) == 3

    assert "measuring checkout-more-cpu-" in capfd.readouterr().out
    left = await kube_client.list(Deployment, ck.ListOptions(namespace=kube_namespace))
    assert [each.metadata.name for each in left] == ["checkout"]
