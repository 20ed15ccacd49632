"""The objects of `--monitoring`, under a real Prometheus."""

import json
import os
import subprocess
from contextlib import closing

import aiohttp
import pytest
import yaml

import controllerkit as ck
from controllerkit.admission import Validator, Webhooks
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.manifests import generate
from controllerkit.testing import eventually, register_webhooks
from controllerkit.testing._processes import Port, ProcessGroup
from tests.support.accounts import token_of
from tests.support.operators import config_map


async def reconcile(key):
    if key.name == "tenants-secret-name":
        raise RuntimeError("broken")


def operator(**options):
    hooks = Webhooks(Validator(Secret, lambda old, new, request: None))
    return ck.Manager(ck.Controller(ConfigMap, reconcile, name="maps"), hooks, name="op", **options)


async def monitoring(manager, namespace):
    made = await generate(manager, image="x", namespace=namespace, monitoring=True)
    return {x["kind"]: x for x in made.objects if x["metadata"]["name"].endswith("op-metrics")}


async def test_promtool_accepts_every_rule_and_each_has_a_row_in_the_runbook(
    promtool, tmp_path, pytestconfig
):
    manager = operator(http=":8080", lease=ck.Lease("a"), shards=ck.Shards("b"), fleet=ck.Fleet())
    objects = await monitoring(manager, "home")
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(objects["PrometheusRule"]["spec"]))
    subprocess.run([promtool, "check", "rules", tmp_path / "rules.yaml"], check=True)
    runbook = (pytestconfig.rootpath / "docs/runbook.md").read_text()
    [group] = objects["PrometheusRule"]["spec"]["groups"]
    assert [x["alert"] for x in group["rules"] if f"`{x['alert']}`" not in runbook] == []
    assert objects["Service"]["spec"]["ports"][0]["targetPort"] == "http"
    with pytest.raises(ck.ConfigError, match='metrics=":8443"'):
        await monitoring(operator(), "home")


async def test_prometheus_scrapes_alerts_and_fills_the_dashboard(
    prometheus, control_plane, kube_client
):
    home = kube_client.namespace
    settings = {"namespaces": [home], "lease": ck.Lease("op")}
    objects = await monitoring(operator(metrics=":8443", **settings), home)
    for each in objects.values():
        if not each["apiVersion"].startswith("monitoring.coreos.com"):
            await kube_client.create(each)
    [endpoint] = objects["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["authorization"]["credentials"]["name"] == objects["Secret"]["metadata"]["name"]
    [account] = objects["Secret"]["metadata"]["annotations"].values()
    [group] = objects["PrometheusRule"]["spec"]["groups"]
    [dashboard] = map(json.loads, objects["ConfigMap"]["data"].values())

    manager = operator(metrics="127.0.0.1:0", **settings)
    async with (
        control_plane.client_for(manager),
        register_webhooks(kube_client, manager),
        manager,
        aiohttp.ClientSession() as session,
    ):
        # This is what the Prometheus Operator makes of the ServiceMonitor.
        job = {
            "job_name": objects["Service"]["metadata"]["name"],
            "scheme": endpoint["scheme"],
            "metrics_path": endpoint["path"],
            "tls_config": {"insecure_skip_verify": endpoint["tlsConfig"]["insecureSkipVerify"]},
            "authorization": {"credentials": await token_of(kube_client, account)},
            "static_configs": [{"targets": [manager.metrics], "labels": {"namespace": home}}],
        }
        often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": often, "scrape_configs": [job], "rule_files": ["rules.yaml"]}
        impatient = group | {"rules": [rule | {"for": "1s"} for rule in group["rules"]]}
        with closing(Port()) as port, closing(ProcessGroup()) as programs:
            (programs.folder / "config.yaml").write_text(yaml.safe_dump(config))
            (programs.folder / "rules.yaml").write_text(yaml.safe_dump({"groups": [impatient]}))
            flags = [
                f"--config.file={programs.folder}/config.yaml",
                f"--storage.tsdb.path={programs.folder}/data",
                f"--web.listen-address=127.0.0.1:{port.number}",
            ]
            programs.spawn("prometheus", [prometheus, *flags], {"PATH": os.defpath})

            async def query(text):
                url = f"http://127.0.0.1:{port.number}/api/v1/query"
                try:
                    async with session.get(url, params={"query": text}) as reply:
                        return (await reply.json())["data"]["result"]
                except aiohttp.ClientError:
                    return []

            async def firing():
                found = await query('ALERTS{alertstate="firing",alertname!="OperatorLoopBlocked"}')
                return {(x["metric"]["alertname"], x["metric"].get("controller")) for x in found}

            async def only_the_failure_fires():
                return await firing() == {("OperatorKeysFailing", "maps")}

            await eventually(lambda: query("up == 1"), timeout=90)
            assert not await query('ALERTS{alertname="OperatorKeysFailing"}')
            await kube_client.create(config_map("tenants-secret-name"))
            await kube_client.create(Secret(metadata=ck.ObjectMeta(name="reviewed")))
            await eventually(only_the_failure_fires, timeout=60)
            for panel in dashboard["panels"]:
                text = f"({panel['targets'][0]['expr']}) >= 0"  # That leaves out NaN.
                await eventually(lambda text=text: query(text))
            assert "tenants-secret-name" not in str(await query('{job=~".+"}'))
