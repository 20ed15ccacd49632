"""Two `controllerkit dev` sessions of one project, which ask for the same ports."""

from contextlib import ExitStack

import aiohttp
from click.testing import CliRunner

import controllerkit as ck
from controllerkit.cli import main
from tests.cli.test_dev import started


async def test_two_sessions_that_start_together_both_run(tmp_path, monkeypatch):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        new = ["new", "shop-operator", "--group=example.com", "--kind=Shop"]
        assert CliRunner().invoke(main, new).exit_code == 0
    addresses = set()
    with ExitStack() as stack:
        sessions = [
            stack.enter_context(started(folder, "shop_operator.main", "-f", "sample.yaml"))
            for folder in tmp_path.glob("*/shop-operator")
        ]
        for dev in sessions:
            kubeconfig = (await dev.says("export KUBECONFIG=(.*)"))[1]
            probes, metrics = (await dev.says(r"probes at (\S+); metrics at (\S+)\s")).groups()
            addresses |= {probes, metrics}
            await dev.says("shop/sample .*apply Deployment")
            async with ck.Client(kubeconfig) as client:
                await ck.until(client, "shops", "sample", ck.readiness, timeout=60)
            for url, status in ((f"{probes}/readyz", 200), (f"{metrics}/metrics", 401)):
                async with aiohttp.request("GET", url, ssl=False) as reply:
                    assert reply.status == status
    assert len(addresses) == 4
