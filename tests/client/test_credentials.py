import asyncio
import json
import os
import sys
import tempfile
import traceback

import psutil
import pytest

from controllerkit.client import Client
from controllerkit.errors import ApiError, ConfigError
from tests.client.servers import TOKEN, Authority, b64, kubeconfig, save
from tests.support import eventually

V1 = "client.authentication.k8s.io/v1"


def replace(path, content):
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


class Plugin:
    """A credential plugin that counts its runs, and prints what it was last told to."""

    def __init__(self, folder):
        self.folder = folder
        self.script('echo run >> runs; echo "$KUBERNETES_EXEC_INFO" > info; cat reply')

    def script(self, text):
        (self.folder / "plugin").write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\n{text}\n')
        (self.folder / "plugin").chmod(0o755)

    def gives(self, version=V1, **status):
        reply = {"apiVersion": version, "kind": "ExecCredential", "status": status}
        save(self.folder / "reply", reply)

    def user(self, **settings):
        plugin = {"command": "./plugin", "apiVersion": V1, "interactiveMode": "Never"}
        return {"exec": plugin | settings}

    @property
    def runs(self):
        return len((self.folder / "runs").read_text().split())


@pytest.fixture
def plugin(tmp_path):
    return Plugin(tmp_path)


async def ping(client):
    await client.raw.request("GET", "/")


async def test_rotated_token_file_is_used_by_the_next_request(server, tmp_path):
    replace(tmp_path / "token", b"old\n")
    async with server.client({"tokenFile": "token"}) as client:
        await ping(client)
        replace(tmp_path / "token", "new\r\n".encode("utf-16"))
        await ping(client)
        replace(tmp_path / "token", b"")
        await ping(client)
        (tmp_path / "token").unlink()
        await ping(client)
    assert [seen.authorization for seen in server.seen] == ["Bearer old"] + ["Bearer new"] * 3


async def test_401_reads_a_token_file_whose_change_left_no_trace(server, tmp_path):
    path = tmp_path / "token"
    path.write_text("old")
    server.only_accept("Bearer new")
    async with server.client({"tokenFile": "token"}) as client:
        before = path.stat()
        path.write_text("new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        await ping(client)
    assert [seen.authorization for seen in server.seen] == ["Bearer old", "Bearer new"]


async def test_rotated_certificate_is_used_once_its_key_has_arrived(server, tmp_path):
    for name, content in zip(("crt", "key"), server.authority.user("old"), strict=True):
        replace(tmp_path / name, content)
    async with server.client({"client-certificate": "crt", "client-key": "key"}) as client:
        for name, content in zip(("crt", "key"), server.authority.user("new"), strict=True):
            replace(tmp_path / name, content)
            await ping(client)
    assert [seen.certificate for seen in server.seen] == ["old", "new"]


@pytest.mark.parametrize("source", ["kubeconfig", "plugin", "pod"])
async def test_replaced_authority_file_is_read_again(server, plugin, tmp_path, monkeypatch, source):
    path = tmp_path / "serviceaccount" / "ca.crt"
    path.parent.mkdir()
    replace(path, Authority().pem)
    if source == "pod":
        path.with_name("token").write_text(TOKEN)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
        client = Client()
    else:
        plugin.gives(token=TOKEN)
        cluster = {"certificate-authority": str(path), "certificate-authority-data": ""}
        client = server.client(plugin.user() if source == "plugin" else None, cluster)
    async with client:
        with pytest.raises(ConfigError, match="not trusted"):
            await ping(client)
        for content in (server.authority.pem, b"-----BEGIN CERT"):
            replace(path, content)
            await ping(client)
        replace(path, Authority().pem)
        with pytest.raises(ConfigError, match="not trusted"):
            await ping(client)
    assert len(server.seen) == 2


@pytest.mark.parametrize("in_memory", [True, False])
async def test_no_key_reaches_the_disk(server, tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no such folder"))
    if not in_memory:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    certificate, key = map(b64, server.authority.user("ada"))
    user = {"client-certificate-data": certificate, "client-key-data": key}
    async with server.client(user) as client:
        await ping(client)
    assert server.seen[0].certificate == "ada"


@pytest.mark.parametrize("in_memory", [True, False])
async def test_key_of_another_certificate_is_named(server, monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    certificate, key = server.authority.user("ada")[0], server.authority.user("bob")[1]
    user = {"client-certificate-data": b64(certificate), "client-key-data": b64(key)}
    with pytest.raises(ConfigError, match="key does not belong"):
        await server.client(user).__aenter__()


async def test_refused_fixed_token_is_sent_once(server):
    server.only_accept()
    async with server.client() as client:
        with pytest.raises(ApiError, match="does not accept the credentials") as caught:
            await ping(client)
    assert (caught.value.status, len(server.seen)) == (401, 1)


async def test_pod_uses_its_service_account_and_follows_its_token(server, tmp_path, monkeypatch):
    account = tmp_path / "serviceaccount"
    account.mkdir()
    (account / "ca.crt").write_bytes(server.authority.pem)
    (account / "namespace").write_text("shop\n")
    replace(account / "token", b"old")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    monkeypatch.delenv("POD_NAMESPACE", raising=False)
    async with Client() as client:
        assert (client.server, client.namespace) == (server.url, "shop")
        await ping(client)
        replace(account / "token", b"new")
        await ping(client)
    assert [seen.authorization for seen in server.seen] == ["Bearer old", "Bearer new"]

    monkeypatch.setenv("POD_NAMESPACE", "other")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    assert (Client().server, Client().namespace) == (f"https://[::1]:{server.port}", "other")
    # A wrong choice must not fall back to the Pod's own cluster.
    with pytest.raises(ConfigError, match='no context "prod"'):
        await Client(context="prod").__aenter__()
    monkeypatch.setenv("KUBECONFIG", str(save(tmp_path / "config", kubeconfig(server.cluster))))
    assert Client().server == server.url


async def test_plugin_is_told_what_kubectl_tells_it(server, like_kubectl, plugin, tmp_path):
    certificate, key = (part.decode() for part in server.authority.user("ada"))
    plugin.gives(token=TOKEN, clientCertificateData=certificate, clientKeyData=key)
    plugin.script('echo "[$KUBERNETES_EXEC_INFO, \\"$1\\", \\"$PLACE\\"]" >> info; cat reply')
    env = [{"name": "PLACE", "value": "here"}]
    user = plugin.user(provideClusterInfo=True, args=["a b; $c"], env=env)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}
    cluster = server.cluster | {"extensions": [extension], "tls-server-name": "cluster.test"}

    seen = await like_kubectl(save(tmp_path / "config", kubeconfig(cluster, user)))
    assert (seen.authorization, seen.certificate) == (f"Bearer {TOKEN}", "ada")
    *_, theirs, ours = map(
        json.loads, (tmp_path / "info").read_text().replace("\n,", ",").splitlines()
    )
    assert ours == theirs
    assert ours[1:] == ["a b; $c", "here"]


async def test_beta_plugin_is_found_in_path(server, like_kubectl, plugin, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    plugin.gives(f"{V1}beta1", token=TOKEN)
    user = {"exec": {"command": "plugin", "apiVersion": f"{V1}beta1", "env": None}}
    path = save(tmp_path / "elsewhere/config", kubeconfig(server.cluster, user))
    assert (await like_kubectl(path)).authorization == f"Bearer {TOKEN}"


async def test_token_takes_precedence_over_a_plugin(server, like_kubectl, plugin, tmp_path):
    plugin.gives(token="from-plugin")
    config = kubeconfig(server.cluster, plugin.user() | {"token": TOKEN})
    assert (await like_kubectl(save(tmp_path / "config", config))).authorization.endswith(TOKEN)


async def test_expired_plugin_credential_is_replaced_before_the_next_request(server, plugin):
    plugin.gives(token="old", expirationTimestamp="2001-01-01T00:00:00Z")
    async with server.client(plugin.user()) as client:
        await ping(client)
        plugin.gives(token="new", expirationTimestamp="2999-01-01T00:00:00+02:00")
        await ping(client)
        await ping(client)
    assert [seen.authorization for seen in server.seen] == ["Bearer old"] + ["Bearer new"] * 2
    assert plugin.runs == 2


async def test_401_runs_the_plugin_once_for_all_callers(server, plugin):
    plugin.gives(token="old")
    async with server.client(plugin.user()) as client:
        await asyncio.gather(*(ping(client) for _ in range(20)))
        assert plugin.runs == 1
        plugin.gives(token="new")
        server.only_accept("Bearer new")
        await asyncio.gather(*(client.raw.request("POST", "/") for _ in range(20)))
    assert plugin.runs == 2


async def test_plugin_may_write_much_to_stderr(server, plugin, capfd):
    plugin.gives(token=TOKEN)
    plugin.script("head -c 300000 /dev/zero >&2; cat reply")
    async with server.client(plugin.user()) as client:
        await ping(client)
    assert len(capfd.readouterr().err) == 300_000


@pytest.mark.parametrize(
    ("script", "settings", "cause"),
    [
        ("cat reply; exit 3", {}, "exited with status 3"),
        (f"echo {TOKEN}", {}, "did not print an ExecCredential"),
        ("cat reply", {"apiVersion": f"{V1}beta1"}, f"ExecCredential of {V1}beta1"),
        ("sed s/token/clientKeyData/ reply", {}, "a token, or a certificate with its key"),
        ("yes", {}, "more than 1 MiB"),
        ("", {"command": "./gone", "installHint": "Install\nit."}, "No such file.*; Install it."),
    ],
)
async def test_failed_plugin_is_named_without_its_output(server, plugin, script, settings, cause):
    plugin.gives(token=TOKEN)
    plugin.script(script)
    async with server.client(plugin.user(**settings)) as client:
        with pytest.raises(ConfigError, match=f"credential plugin .*{cause}") as caught:
            await ping(client)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


async def test_plugin_that_hangs_times_out(server, plugin):
    plugin.script("sleep 100")
    async with server.client(plugin.user(), timeout=0.1) as client:
        with pytest.raises(ConfigError, match=r"did not finish within 0\.1 s"):
            await ping(client)


async def test_plugin_may_wait_for_a_browser_login_on_a_terminal(server, plugin, monkeypatch):
    plugin.gives(token=TOKEN)
    plugin.script('echo "$KUBERNETES_EXEC_INFO" > info; sleep 0.3; cat reply')
    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    async with server.client(plugin.user(interactiveMode="Never"), timeout=0.1) as client:
        await client.raw.request("GET", "/", timeout=30)
    assert json.loads((plugin.folder / "info").read_text())["spec"] == {"interactive": False}


@pytest.mark.parametrize("terminal", [(0, 2), (2,), ()], ids=["terminal", "piped input", "none"])
async def test_plugin_can_prompt_on_our_terminal_in_any_mode(server, plugin, monkeypatch, terminal):
    """Only a process in our session can open /dev/tty."""
    plugin.gives(token=TOKEN)
    plugin.script(f'"{sys.executable}" -c "import os; print(os.getsid(0))" > session; cat reply')
    monkeypatch.setattr(os, "isatty", lambda descriptor: descriptor in terminal)
    async with server.client(plugin.user(interactiveMode="Never")) as client:
        await ping(client)
    assert (int((plugin.folder / "session").read_text()) == os.getsid(0)) == bool(terminal)


async def test_plugin_outlives_a_caller_but_not_the_client(server, plugin, tmp_path):
    plugin.script("sleep 100 & echo $! > new; mv new child; wait")
    async with server.client(plugin.user()) as client:
        caller = asyncio.create_task(ping(client))
        await eventually((tmp_path / "child").exists)
        child = psutil.Process(int((tmp_path / "child").read_text()))
        caller.cancel()
        await asyncio.wait([caller])
        assert child.status() != psutil.STATUS_ZOMBIE

    def ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await eventually(ended)


@pytest.mark.parametrize(
    "reply",
    [
        f"# A comment.\napiVersion: {V1}\nkind: ExecCredential\nstatus:\n  token: abc\n",
        f"apiVersion: {V1}\nstatus: {{token: abc, expirationTimestamp: 2999-01-01T00:00:00Z}}",
        json.dumps(
            {
                "apiVersion": V1,
                "kind": "ExecCredential",
                "status": {"token": "abc", "expirationTimestamp": "0001-01-01T00:00:00Z"},
            }
        ),
    ],
    ids=["yaml", "no kind", "zero expiry"],
)
async def test_plugin_reply_that_kubectl_takes_is_used_and_kept(
    server, like_kubectl, plugin, tmp_path, reply
):
    (tmp_path / "reply").write_text(reply)
    seen = await like_kubectl(save(tmp_path / "config", kubeconfig(server.cluster, plugin.user())))
    assert seen.authorization == "Bearer abc"
    before = plugin.runs
    async with server.client(plugin.user()) as client:
        for _ in range(3):
            await ping(client)
    assert plugin.runs == before + 1
