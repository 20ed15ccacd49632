import asyncio
import json
import socket
from datetime import UTC, datetime

import aiohttp
import pytest
from click.testing import CliRunner

import controllerkit as ck
from controllerkit.cli import main
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.queue import ExponentialBackoff
from controllerkit.testing import settle
from tests.support import eventually


@pytest.fixture
async def manager():
    """Its one worker holds "hangs", after a key for every other state."""

    async def reconcile(key):
        if key == 7:
            raise OSError("the disk \x1b[31mis full")
        if key == "hopeless":
            raise ck.PermanentError("never")
        if key == "hangs":
            await asyncio.Event().wait()
        return ck.Requeue(after=600) if key == "later" else None

    jobs = ck.Reconciler("jobs", reconcile, workers=1, rate_limiter=ExponentialBackoff(600, 600))
    for key in ("done", 7, "hopeless", "later", "hangs", "waits"):
        jobs.enqueue(key)
    async with ck.Manager(jobs, http="127.0.0.1:0", drain_timeout=0) as running:
        await eventually(lambda: running.explain(jobs, "hangs").state == "running")
        yield running


async def cli(address, *arguments):
    return await asyncio.to_thread(
        CliRunner().invoke, main, ["explain", "--address", address, *arguments]
    )


async def test_every_state_of_a_key_is_told_apart(manager):
    keys = ("done", 7, "hopeless", "later", "hangs", "waits")
    done, failing, hopeless, later, hangs, waits = (manager.explain("jobs", key) for key in keys)
    assert (done.state, done.next_run, done.last_error) == ("idle", None, None)
    assert (failing.state, failing.retries) == ("backing-off", 1)
    assert failing.last_error.startswith("OSError: the disk")
    assert (failing.next_run - datetime.now(UTC)).total_seconds() > 100
    assert (hopeless.state, hopeless.last_error) == ("given-up", "PermanentError: never")
    assert later.state == "delayed"
    assert "test_explain.py" in hangs.waits_at[0]
    assert waits.state == "queued"


async def test_an_object_tells_what_woke_it_and_what_it_read(kube_client, kube_namespace):
    async def reconcile(key, ctx):
        await ctx.get(Secret, "token")

    maps = ck.Controller(ConfigMap, reconcile, reads=[Secret])
    await kube_client.create(ConfigMap(metadata=ck.ObjectMeta(name="a")))
    async with ck.Manager(maps, client=kube_client, namespaces=[kube_namespace]) as manager:
        await settle(manager)
        await kube_client.create(Secret(metadata=ck.ObjectMeta(name="token")))
        await settle(manager)
        assert str(manager.explain(maps, "a")).splitlines() == [
            f"configmap {kube_namespace}/a: idle",
            f"  woken by    add of v1/Secret {kube_namespace}/token",
            f"  subscribed  v1/Secret {kube_namespace}/token",
        ]
        assert "not in the cache" in str(manager.explain(maps, ck.Key("elsewhere", "a")))
        with pytest.raises(ValueError, match='did you mean "configmap"'):
            manager.explain("configmaps", "a")


async def test_a_standby_says_why_its_keys_wait(kube_client, kube_namespace):
    def replica():
        maps = ck.Controller(ConfigMap, lambda key: None)
        lease = ck.Lease("op")
        return ck.Manager(maps, client=kube_client, namespaces=[kube_namespace], lease=lease)

    await kube_client.create(ConfigMap(metadata=ck.ObjectMeta(name="a")))
    async with replica() as leader:
        await settle(leader, timeout=30)
        assert leader.explain("configmap", "a").state == "idle"
        async with replica() as standby:
            await settle(standby, timeout=30)
            found = standby.explain("configmap", "a")
    assert found.state == "queued"
    assert found.blocked_by.startswith("standby")


async def test_the_command_prints_text_that_cannot_steer_a_terminal(manager):
    result = await cli(manager.http, "jobs", "7")
    assert result.exit_code == 0
    assert result.stdout.startswith("jobs 7: backing-off until ")
    assert "  last error  OSError: the disk \\x1b[31mis full\n" in result.stdout


async def test_without_a_key_the_command_lists_the_busy_ones(manager):
    result = await cli(manager.http, "jobs", "--json")
    keys = [each["key"] for each in json.loads(result.stdout)]
    assert keys == ["hangs", "7", "hopeless", "waits", "later"]


async def test_the_command_names_what_is_wrong(manager):
    result = await cli(manager.http, "job&key=x")
    assert result.exit_code == 1
    assert 'does not run the controller "job&key=x"' in result.stderr
    assert (await cli("8080", "jobs")).exit_code == 2
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = await cli(f"127.0.0.1:{closed.getsockname()[1]}", "jobs")
    assert result.exit_code == 1
    assert "kubectl port-forward" in result.stderr


async def test_explain_answers_only_callers_on_localhost(manager, visitor):
    path = "/explain?controller=jobs&key=7"
    assert (await visitor.get(manager, path, headers={"Host": "localhost:1"}))[0] == 200
    for headers in ({"Host": "example.com"}, {"X-Forwarded-For": "127.0.0.1"}):
        assert (await visitor.get(manager, path, headers=headers))[0] == 403
    sidecar = aiohttp.TCPConnector(local_addr=("127.0.0.6", 0))
    session = aiohttp.ClientSession(f"http://{manager.http}", connector=sidecar)
    async with session, session.get(path) as refused, session.get("/readyz") as probe:
        assert (refused.status, probe.status) == (403, 200)


async def test_a_malformed_key_is_wrong_usage(kube_client, kube_namespace):
    maps = ck.Controller(ConfigMap, lambda key: None)
    settings = {"client": kube_client, "namespaces": [kube_namespace], "http": "127.0.0.1:0"}
    async with ck.Manager(maps, **settings) as manager:
        result = await cli(manager.http, "configmap", "a/b/c")
    assert result.exit_code == 2
    assert "a/b/c" in result.stderr
