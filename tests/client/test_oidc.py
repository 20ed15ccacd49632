"""The `oidc` auth-provider, against an issuer that accepts each refresh token once."""

import asyncio
import base64
import errno
import json
import os
import sys
import time
from string import Template
from unittest.mock import Mock

import pytest
import yaml
from aiohttp import web
from structlog.testing import capture_logs

from controllerkit.client import Client
from controllerkit.errors import ConfigError
from tests.client.servers import TOKEN, Recorder, b64, kubeconfig, save, with_locals
from tests.support import eventually


def jwt(number, lifetime):
    claims = json.dumps({"n": number, "exp": int(time.time()) + lifetime}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c2ln"


class Issuer:
    def __init__(self, server):
        self.server, server.handler = server, self.handle
        self.issued, self.lifetime, self.takes_basic = [], 3600, True
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    def user(self, **more):
        settings = {
            "client-id": "me",
            "client-secret": "s/t",
            "id-token": jwt(0, -60),
            "idp-certificate-authority-data": b64(self.server.authority.pem),
            "idp-issuer-url": f"{self.server.url}/",
            "refresh-token": "private-0",
        }
        return {"auth-provider": {"name": "oidc", "config": settings | more}}

    async def handle(self, request):
        if request.path == "/.well-known/openid-configuration":
            return web.json_response({"token_endpoint": f"{self.server.url}/token"})
        form = await request.post()
        is_known = (form.get("client_id"), form.get("client_secret")) == ("me", "s/t")
        if self.takes_basic:
            is_known = request.headers.get("Authorization") == f"Basic {b64(b'me:s%2Ft')}"
        if not is_known or form["refresh_token"] != f"private-{len(self.issued)}":
            refusal = {"error": "invalid_grant", "error_description": form["refresh_token"]}
            return web.json_response(refusal, status=400)
        self.issued.append(token := jwt(len(self.issued) + 1, self.lifetime))
        await self.may_answer.wait()
        successor = f"private-{len(self.issued)}"
        return web.json_response(
            {"access_token": "a", "id_token": token, "refresh_token": successor}
        )


@pytest.fixture
async def issuer(authority, tmp_path):
    async with Recorder(authority, tmp_path) as recorder:
        yield Issuer(recorder)


async def ping(client):
    async with client:
        await client.raw.request("GET", "/")


def settings_in(path):
    return yaml.safe_load(path.read_bytes())["users"][0]["user"]["auth-provider"]["config"]


@pytest.mark.parametrize("takes_basic", [True, False])
async def test_we_and_kubectl_take_turns_at_refreshing(
    server, issuer, kubectl, tmp_path, takes_basic
):
    issuer.lifetime, issuer.takes_basic = 5, takes_basic  # Too short to be used again.
    path = save(tmp_path / "config", kubeconfig(server.cluster, issuer.user()))
    async with Client(path) as client:
        for _ in range(2):
            await client.raw.request("GET", "/")
            status, output = await kubectl(f"--kubeconfig={path}", "get", "--raw", "/")
            assert status == 0, output
    assert [each.authorization for each in server.seen] == [f"Bearer {t}" for t in issuer.issued]
    assert len(issuer.issued) == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("has_id_token", [True, False])
async def test_only_the_two_tokens_change_in_the_file_that_has_the_user(
    server, issuer, tmp_path, monkeypatch, encoding, has_id_token
):
    config = kubeconfig(server.cluster, user := issuer.user())
    old = user["auth-provider"]["config"]["id-token"]
    if not has_id_token:
        del user["auth-provider"]["config"]["id-token"]
    users = [*config.pop("users"), {"name": "zoë", "user": {"token": "private-0"}}]
    text = "# Mine, zoë\n" + yaml.safe_dump({"users": users, "future": 1}, allow_unicode=True)
    text = text.replace("\n", "\r\n")
    (real := tmp_path / "real").write_bytes(text.encode(encoding))
    real.chmod(0o640)
    (tmp_path / "link").symlink_to(real)
    first = save(tmp_path / "first", config)
    monkeypatch.setenv("KUBECONFIG", f"{first}{os.pathsep}{tmp_path / 'link'}")
    await ping(Client())
    [new] = issuer.issued
    text = text.replace("refresh-token: private-0", 'refresh-token: "private-1"')
    added = text.replace("client-id:", f'id-token: "{new}"\r\n        client-id:')
    assert real.read_bytes().decode(encoding) == (
        text.replace(old, f'"{new}"') if has_id_token else added
    )
    assert (real.stat().st_mode & 0o777, (tmp_path / "link").is_symlink()) == (0o640, True)
    assert json.loads(first.read_text()) == config
    assert sorted(each.name for each in tmp_path.iterdir()) == ["first", "link", "real"]


LAYOUTS = {
    "alias": """
- name: one
  user: &shared  # Both clusters.
    auth-provider: {name: oidc, config: {id-token: $ID, refresh-token: private-0, $REST}}
- {name: two, user: *shared}
""",
    "block scalars and an anchor": """
- name: one
  user:
    auth-provider:
      name: oidc
      config:
        <<: {$REST}
        id-token: >-
          $ID
        # From the login page.
        refresh-token: &token 'private-0'
- {name: two, user: {auth-provider: {name: oidc, config: {refresh-token: *token}}}}
---
notes: kubectl reads only the first document.
""",
    "merge key": """
- name: two
  user: &base
    auth-provider: {name: oidc, config: {id-token: $ID, refresh-token: private-0, $REST}}
- name: one  # The same login.
  user: {<<: *base}
""",
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_a_handwritten_file_keeps_its_comments_and_layout(server, issuer, tmp_path, layout):
    config = kubeconfig(server.cluster, user := issuer.user())
    config["contexts"][0]["context"]["user"] = "one"
    settings = user["auth-provider"]["config"]
    old, _ = settings.pop("id-token"), settings.pop("refresh-token")
    del config["users"]
    users = Template(LAYOUTS[layout]).substitute(ID=old, REST=json.dumps(settings)[1:-1])
    (path := tmp_path / "config").write_text(text := f"{yaml.safe_dump(config)}users:{users}")
    await ping(Client(path))
    wanted = text.replace(old, issuer.issued[0]).replace("private-0", "private-1")
    assert path.read_text().replace('"', "") == wanted.replace('"', "")


@pytest.mark.parametrize("old_length", [0, 500])
@pytest.mark.parametrize("cause", ["hard link", "mounted"])
async def test_a_file_that_cannot_be_replaced_gets_the_new_tokens_too(
    server, issuer, tmp_path, monkeypatch, cause, old_length
):
    user = issuer.user(**{"id-token": jwt("x" * old_length, -60) if old_length else ""})
    other = path = save(tmp_path / "config", kubeconfig(server.cluster, user))
    if cause == "hard link":
        (other := tmp_path / "other").hardlink_to(path)
    else:
        monkeypatch.setattr(os, "replace", Mock(side_effect=OSError(errno.EBUSY, "busy")))
    await ping(Client(path))
    user["auth-provider"]["config"] |= {"id-token": issuer.issued[0], "refresh-token": "private-1"}
    assert json.loads(other.read_text()) == kubeconfig(server.cluster, user)
    assert set(tmp_path.iterdir()) == {path, other}


async def test_processes_and_clients_that_start_together_refresh_once(server, issuer, tmp_path):
    path = save(tmp_path / "config", kubeconfig(server.cluster, issuer.user()))
    script = (
        "import asyncio, sys, controllerkit as ck\n"
        "async def main():\n"
        "    async with ck.Client(sys.argv[1]) as client:\n"
        "        print(flush=True)\n"
        "        await client.raw.request('GET', '/')\n"
        "asyncio.run(main())"
    )
    issuer.may_answer.clear()
    processes = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", script, path, stdout=-1)
        for _ in range(2)
    ]
    ours = asyncio.gather(ping(Client(path)), ping(Client(path)))
    for process in processes:
        await process.stdout.readline()
    await eventually(lambda: issuer.issued)
    issuer.may_answer.set()
    await ours
    assert [await process.wait() for process in processes] == [0, 0]
    assert [each.authorization for each in server.seen] == [f"Bearer {issuer.issued[0]}"] * 4
    assert [each.path for each in issuer.server.seen].count("/token") == 1


async def test_tokens_are_stored_although_the_caller_has_left(server, issuer, tmp_path):
    path = save(tmp_path / "config", kubeconfig(server.cluster, issuer.user()))
    issuer.may_answer.clear()
    caller = asyncio.create_task(ping(Client(path)))
    await eventually(lambda: issuer.issued)
    caller.cancel()
    await asyncio.wait([caller])
    issuer.may_answer.set()
    await eventually(lambda: settings_in(path)["refresh-token"] == "private-1")


@pytest.mark.parametrize("given_as", ["read-only file", "content"])
async def test_tokens_that_cannot_be_stored_serve_the_whole_process(
    server, issuer, tmp_path, given_as
):
    issuer.lifetime = 5
    path = save(tmp_path / "config", kubeconfig(server.cluster, issuer.user()))
    path.chmod(0o400)
    content = path.read_bytes()
    with capture_logs() as logs:
        for _ in range(3):
            is_content = given_as == "content"
            await ping(
                Client.from_kubeconfig(content, trusted=True) if is_content else Client(path)
            )
    assert (len(issuer.issued), path.read_bytes()) == (3, content)
    assert bool(logs) != is_content and "private" not in str(logs)


async def test_refused_refresh_says_what_to_do_and_a_new_login_is_found(server, issuer, tmp_path):
    path = tmp_path / "config"
    save(path, kubeconfig(server.cluster, issuer.user(**{"refresh-token": TOKEN})))
    before = path.stat().st_mtime_ns
    async with Client(path) as client:
        with pytest.raises(ConfigError, match=r"400 \(invalid_grant\); log in again") as caught:
            await client.raw.request("GET", "/")
        assert (path.stat().st_mtime_ns, server.seen) == (before, [])
        shown = with_locals(caught.value)
        assert TOKEN not in shown
        save(path, kubeconfig(server.cluster, issuer.user()))
        await client.raw.request("GET", "/")


async def test_untrusted_kubeconfig_sends_us_to_no_issuer(server, issuer):
    def client(**settings):
        return Client.from_kubeconfig(
            json.dumps(kubeconfig(server.cluster, issuer.user(**settings)))
        )

    await ping(client(**{"id-token": jwt(0, 3600)}))
    with pytest.raises(ConfigError, match="not trusted"):
        await ping(client())
    assert (len(server.seen), issuer.server.seen) == (1, [])
