"""A kubeconfig that comes as content, as a cluster's Secret holds it."""

import json

import pytest
import yaml

from controllerkit.client import Client
from controllerkit.errors import ConfigError
from tests.client.servers import TOKEN, b64, kubeconfig, with_locals


def refusal(make_content, **options):
    """The message, once it is known that no frame of its traceback holds a credential."""
    with pytest.raises(ConfigError) as caught:
        Client.from_kubeconfig(make_content(), **options)
    shown = with_locals(caught.value)
    assert TOKEN not in shown and b64(TOKEN.encode()) not in shown
    return str(caught.value)


async def test_content_reaches_the_cluster_also_after_reopening(control_plane):
    client = Client.from_kubeconfig(control_plane.kubeconfig.read_bytes(), field_manager="me")
    for _ in range(2):
        async with client:
            assert await client.get("namespaces", "default")


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
async def test_content_chooses_its_context_and_presents_its_certificate(server, encoding):
    certificate, key = map(b64, server.authority.user("ada"))
    user = {"client-certificate-data": certificate, "client-key-data": key}
    config = kubeconfig(server.cluster, user, {"namespace": "shop"}) | {"current-context": "other"}
    text = yaml.safe_dump(config)
    async with Client.from_kubeconfig(text.encode(encoding) if encoding else text, "one") as client:
        await client.raw.request("GET", "/")
    assert (client.namespace, server.seen[0].certificate) == ("shop", "ada")


async def test_nothing_comes_from_the_pod_that_we_run_in(server, tmp_path, monkeypatch):
    (tmp_path / "serviceaccount").mkdir()
    (tmp_path / "serviceaccount" / "token").write_text("the-hubs")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    monkeypatch.setenv("POD_NAMESPACE", "hub")
    assert Client.from_kubeconfig(json.dumps(kubeconfig(server.cluster))).namespace == "default"
    assert refusal(str) == "the kubeconfig has no current-context; it defines no contexts"


@pytest.mark.parametrize(
    ("cluster", "user", "cause"),
    [
        ({"certificate-authority": "ca"}, {}, "local file; use certificate-authority-data"),
        ({}, {"tokenFile": "token"}, "local file; use token"),
        ({}, {"client-certificate": "me"}, "local file; use client-certificate-data"),
        ({}, {"client-key": "me"}, "local file; use client-key-data"),
        ({"proxy-url": "http://127.0.0.1:2"}, {}, "names a proxy; set HTTPS_PROXY"),
        ({}, {"exec": {}}, "runs a program"),
        ({}, {"auth-provider": {"name": "gcp", "config": {"cmd-path": "x"}}}, "runs a program"),
    ],
)
def test_untrusted_content_may_use_nothing_of_this_machine(cluster, user, cause):
    def content():
        whole = kubeconfig({"server": "https://127.0.0.1:1"} | cluster, {"token": TOKEN} | user)
        return json.dumps(whole)

    assert cause in refusal(content)


def test_allowing_a_proxy_allows_nothing_else():
    cluster = {"server": "https://127.0.0.1:1", "proxy-url": "http://127.0.0.1:2"}
    content = json.dumps(kubeconfig(cluster, {"exec": {}}))
    assert "runs a program" in refusal(lambda: content, allow_proxy=True)


async def test_trusted_content_may_name_a_file(server, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("from-a-file")
    monkeypatch.chdir(tmp_path)
    content = json.dumps(kubeconfig(server.cluster, {"tokenFile": "token"}))
    async with Client.from_kubeconfig(content, trusted=True) as client:
        await client.raw.request("GET", "/")
    assert server.seen[0].authorization == "Bearer from-a-file"


def with_user(server="https://127.0.0.1:1", **user):
    user = {name.replace("_", "-"): value for name, value in user.items()}
    return json.dumps(kubeconfig({"server": server}, user))


@pytest.mark.parametrize(
    ("make_content", "cause"),
    [
        (lambda: f"users:\n- user: {{token: {TOKEN}", "malformed: line"),
        (lambda: f"users: {TOKEN}", "malformed: Expected `array`"),
        (lambda: TOKEN, "malformed: Expected `object"),
        (lambda: TOKEN.encode() + b"\xff\x00", "malformed"),
        (lambda: f"users:\n- user: {{token: {TOKEN}\ud800}}", "malformed"),
        (lambda: with_user(token=f"{TOKEN}\nx"), "the token contains a line break"),
        (lambda: with_user(f"ftp://me:{TOKEN}@127.0.0.1"), "must be a URL"),
        (lambda: with_user(client_certificate_data="eA==", client_key_data=TOKEN), "not base64"),
        (lambda: with_user(client_certificate_data=b64(TOKEN.encode())), "without client-key"),
        (
            lambda: with_user(client_certificate_data="eA==", client_key_data=b64(TOKEN.encode())),
            "not unencrypted PEM",
        ),
    ],
)
def test_bad_content_fails_at_once_and_shows_no_credential(make_content, cause):
    assert cause in refusal(make_content)


def test_path_is_not_taken_for_content(tmp_path):
    with pytest.raises(TypeError, match="text or bytes"):
        Client.from_kubeconfig(tmp_path)
