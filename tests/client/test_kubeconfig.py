"""The real kubectl is the reference: both get the same files, and must send the same."""

import json
import os
import random
import traceback

import pytest
import yaml

from controllerkit.client import Client
from controllerkit.client.config.kubeconfig import merge
from controllerkit.errors import ConfigError
from tests.client.servers import TOKEN, Recorder, b64, kubeconfig, save


async def test_first_file_wins_and_empty_or_missing_files_are_skipped(
    server, like_kubectl, tmp_path
):
    (tmp_path / "empty").touch()
    first = kubeconfig(server.cluster, {"token": "first"}, {"namespace": "shop"})
    second = kubeconfig(server.cluster, {"token": "second", "as": "lost"})
    second["current-context"] = "other"
    second["contexts"].append({"name": "other", "context": {"cluster": "one", "user": "one"}})
    paths = [tmp_path / "missing", tmp_path / "empty", "", save(tmp_path / "a", first)]
    paths.append(save(tmp_path / "b", second))

    seen = await like_kubectl(*paths)
    assert (seen.authorization, seen.impersonation) == ("Bearer first", [])
    assert "/shop/" in seen.path
    assert "/default/" in (await like_kubectl(*paths, context="other")).path


async def test_home_is_used_without_kubeconfig(server, like_kubectl, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(tmp_path / ".kube/config", kubeconfig(server.cluster))
    assert (await like_kubectl()).authorization == f"Bearer {TOKEN}"


async def test_paths_are_relative_to_the_file_that_holds_them(server, like_kubectl, tmp_path):
    user = {"client-certificate": "me.crt", "client-key": "../me.key", "tokenFile": "token"}
    whole = kubeconfig({"server": server.url, "certificate-authority": "ca.crt"}, user)
    users = save(tmp_path / "users/config", {"users": whole.pop("users")})
    clusters = save(tmp_path / "my clusters/config", whole)
    certificate, key = server.authority.user("ada")
    (tmp_path / "my clusters/ca.crt").write_bytes(
        "# Zertifikat für\n".encode() + server.authority.pem
    )
    (tmp_path / "users/me.crt").write_bytes(certificate)
    (tmp_path / "me.key").write_bytes(key)
    (tmp_path / "users/token").write_text("from-file\n")

    seen = await like_kubectl(clusters, users)
    assert (seen.certificate, seen.authorization) == ("ada", "Bearer from-file")


async def test_inline_certificate_may_be_wrapped(server, like_kubectl, tmp_path):
    certificate, key = map(b64, server.authority.user("ada"))
    user = {"client-certificate-data": certificate, "client-key-data": f"{key[:64]}\n{key[64:]}\n"}
    seen = await like_kubectl(save(tmp_path / "config", kubeconfig(server.cluster, user)))
    assert (seen.certificate, seen.authorization) == ("ada", None)


@pytest.mark.parametrize(
    ("user", "authorization"),
    [
        ({"username": "ada", "password": "pä:ss"}, "Basic " + b64("ada:pä:ss".encode())),
        ({"token": "inline", "tokenFile": "token"}, "Bearer from-file"),
        ({"token": "inline", "tokenFile": "missing"}, "Bearer inline"),
        ({"token": "inline", "exec": None, "as-groups": None, "unknown": 1}, "Bearer inline"),
    ],
)
async def test_credentials_take_kubectls_precedence(
    server, like_kubectl, tmp_path, user, authorization
):
    (tmp_path / "token").write_text("from-file")
    seen = await like_kubectl(save(tmp_path / "config", kubeconfig(server.cluster, user)))
    assert seen.authorization == authorization


async def test_oidc_provider_sends_its_id_token(server, like_kubectl, tmp_path):
    token = "e30." + b64(b'{"exp": 99999999999}').rstrip("=") + ".c2ln"
    settings = {"idp-issuer-url": server.url, "client-id": "me", "id-token": token}
    user = {"auth-provider": {"name": "oidc", "config": settings}}
    seen = await like_kubectl(save(tmp_path / "config", kubeconfig(server.cluster, user)))
    assert seen.authorization == f"Bearer {token}"


async def test_impersonation_is_sent(server, like_kubectl, tmp_path):
    user = {"token": TOKEN, "as": "zoë", "as-uid": "7", "as-groups": ["a", "b"]}
    user["as-user-extra"] = {"example.com/scope": ["x", "y"]}
    seen = await like_kubectl(save(tmp_path / "config", kubeconfig(server.cluster, user)))
    assert len(seen.impersonation) == 6


async def test_server_may_have_a_path_and_refuse_compression(server, like_kubectl, tmp_path):
    cluster = server.cluster | {"server": f"{server.url}/k8s/c-1/", "disable-compression": True}
    seen = await like_kubectl(save(tmp_path / "config", kubeconfig(cluster)))
    assert (seen.path, seen.gzip) == ("/k8s/c-1/api/v1/namespaces/default/configmaps", False)


async def test_tls_server_name_is_what_the_certificate_must_name(server, like_kubectl, tmp_path):
    cluster = server.cluster | {"server": f"https://localhost:{server.port}"}
    cluster["tls-server-name"] = "cluster.test"
    assert await like_kubectl(save(tmp_path / "config", kubeconfig(cluster)))


async def test_verification_can_be_turned_off(server, like_kubectl, tmp_path):
    cluster = {"server": server.url, "insecure-skip-tls-verify": True}
    assert await like_kubectl(save(tmp_path / "config", kubeconfig(cluster)))


@pytest.mark.parametrize("scheme", ["http://", ""])
async def test_no_credentials_go_over_plain_http(
    authority, like_kubectl, tmp_path, monkeypatch, scheme
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login me password private\n")
    async with Recorder(authority, tmp_path, tls=False) as plain:
        config = kubeconfig({"server": f"{scheme}127.0.0.1:{plain.port}"})
        seen = await like_kubectl(save(tmp_path / "config", config), to=plain)
    assert seen.authorization is None


SPELLINGS = {
    "yaml": lambda config: yaml.safe_dump(config).encode(),
    "bom and crlf": lambda config: yaml.safe_dump(config, line_break="\r\n").encode("utf-8-sig"),
    "utf-16": lambda config: yaml.safe_dump(config).encode("utf-16"),
    "json with tabs": lambda config: json.dumps(config, indent="\t").encode(),
    "json with bom": lambda config: json.dumps(config).encode("utf-8-sig"),
    "two documents": lambda config: yaml.safe_dump_all([config, {"users": 1}]).encode(),
    "a date as a name": lambda config: (
        yaml.safe_dump(config).replace(" one", " 2030-01-01").encode()
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_any_spelling_reads_like_a_clean_file(server, like_kubectl, tmp_path, spelling):
    (tmp_path / "config").write_bytes(SPELLINGS[spelling](kubeconfig(server.cluster)))
    assert (await like_kubectl(tmp_path / "config")).authorization == f"Bearer {TOKEN}"


@pytest.mark.parametrize(
    ("typed", "token"),
    [("\tabc", "abc"), (" abc\t", "abc"), (" abc\t# why", "abc"), (" 12:30", "12:30")],
)
async def test_tabs_and_times_read_as_in_kubectl(server, like_kubectl, tmp_path, typed, token):
    text = yaml.safe_dump(kubeconfig(server.cluster)).replace(f" {TOKEN}", typed)
    (tmp_path / "config").write_text(text)
    assert (await like_kubectl(tmp_path / "config")).authorization == f"Bearer {token}"


PLUGIN = {"command": "true", "apiVersion": "client.authentication.k8s.io/v1"}


@pytest.mark.parametrize(
    ("cluster", "user", "cause"),
    [
        ({"insecure-skip-tls-verify": "false"}, {}, "Expected `bool`.*insecure-skip-tls-verify"),
        ({"insecure-skip-tls-verify": True}, {}, "insecure-skip-tls-verify and a certificate"),
        ({"certificate-authority": "config"}, {}, "certificate-authority-data are both set"),
        ({"certificate-authority-data": "%%"}, {}, "not base64"),
        ({"certificate-authority-data": b64(b"junk")}, {}, "not a PEM certificate"),
        ({"proxy-url": f"ftp://me:{TOKEN}@127.0.0.1"}, {}, "proxy-url must be"),
        ({}, {"client-certificate-data": b64(b"junk")}, "without client-key"),
        ({}, {"client-certificate": "gone.crt", "client-key": "config"}, "gone.crt: No such file"),
        ({}, {"client-certificate": "config", "client-key": "config"}, "not unencrypted PEM"),
        ({}, {"username": "ada"}, "a token and a username"),
        ({}, {"token": f"{TOKEN}\nX-Other: 1"}, "line break"),
        ({}, {"token": None, "tokenFile": "gone"}, "token file .*gone: No such file"),
        ({}, {"as-groups": ["a"]}, "need as"),
        ({}, {"exec": PLUGIN}, "interactiveMode"),
        ({}, {"token": None, "auth-provider": {"name": "gcp"}}, "use an exec plugin"),
    ],
)
async def test_what_kubectl_refuses_is_refused_with_its_cause(
    server, kubectl, tmp_path, cluster, user, cause
):
    path = save(tmp_path / "config", kubeconfig(server.cluster | cluster, {"token": TOKEN} | user))
    status, output = await kubectl(f"--kubeconfig={path}", "create", "configmap", "x")
    assert status != 0, output
    with pytest.raises(ConfigError, match=cause) as caught:
        await Client(path).__aenter__()
    assert str(path) in str(caught.value)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))
    assert not server.seen


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"users:\n- user: {{token: {TOKEN}\nkind: x: y", "line 3"),
        (f"users:\n- user:\n    token: *{TOKEN}", "line 3, column 12: found undefined alias"),
        (f"users:\n- user:\n    token: !{TOKEN} x", "line 3"),
        (f"users:\n- user:\n    token: !!int {TOKEN}", "YAML tag"),
        (TOKEN, "Expected `object | null`, got `str`"),
        ("users: [{name: a}, {name: a}]", 'the user "a" twice'),
        ("apiVersion: v1\nkind: Pod", "kind Config"),
        ("\x00\x01\x02\x03\x04", "not UTF-8"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ("", "has no current-context; it defines no contexts"),
        ("contexts: [{name: a}, {name: b}]", "choose one of: a, b"),
        ("current-context: prod\ncontexts: [{name: prod1}]", 'no context "prod"; did you mean "pr'),
        ("current-context: a\ncontexts: [{name: a, context: {cluster: c}}]", 'no cluster "c"'),
    ],
)
async def test_malformed_file_is_named_and_never_quoted(tmp_path, content, cause):
    (tmp_path / "config").write_text(content)
    with pytest.raises(ConfigError, match=cause) as caught:
        await Client(tmp_path / "config").__aenter__()
    assert str(tmp_path / "config") in str(caught.value)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("cluster", "context", "cause"),
    [
        ({}, {}, "has no server"),
        ({"server": "https://"}, {}, "must be a URL"),
        ({"server": "https://127.0.0.1:port"}, {}, "must be a URL"),
        ({"server": "https://127.0.0.1"}, {"user": "on"}, 'no user "on"; did you mean "one"'),
        ({"server": "https://127.0.0.1"}, {"namespace": "../x"}, "not a valid namespace"),
    ],
)
async def test_unusable_context_is_refused(tmp_path, cluster, context, cause):
    with pytest.raises(ConfigError, match=cause):
        await Client(save(tmp_path / "config", kubeconfig(cluster, None, context))).__aenter__()


async def test_missing_kubeconfig_is_named_on_entering(tmp_path, monkeypatch):
    client = Client(tmp_path / "gone")
    with pytest.raises(ConfigError, match="gone: No such file"):
        await client.__aenter__()
    with pytest.raises(ConfigError, match="Is a directory"):
        await Client(tmp_path).__aenter__()
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "gone"))
    with pytest.raises(ConfigError, match=r"no cluster is configured.*gone"):
        await Client().__aenter__()


def random_file(chance, number):
    def entries(part, make):
        names = chance.sample("abcd", chance.randint(0, 3))
        return [{"name": name, part: make(f"{name}{number}")} for name in names] or None

    def some(fields):
        return {name: value for name, value in fields.items() if chance.random() < 0.6}

    return some(
        {
            "current-context": chance.choice(["", *"abcd"]),
            "clusters": entries("cluster", lambda mark: some({"server": mark, "proxy-url": mark})),
            "users": entries("user", lambda mark: some({"token": mark, "as": mark})),
            "contexts": entries("context", lambda mark: some({"user": mark, "namespace": mark})),
        }
    )


@pytest.mark.parametrize("seed", range(12))
async def test_random_files_merge_as_in_kubectl(kubectl, tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    paths = [str(save(tmp_path / f"{n}", random_file(chance, n))) for n in range(5)]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(paths))
    status, output = await kubectl("config", "view", "--raw", "-o", "json")
    assert status == 0, output
    ours, theirs = merge(paths), merge([str(save(tmp_path / "merged", json.loads(output)))])
    theirs.paths = paths
    assert ours == theirs
    assert ours.clusters or ours.users or ours.contexts


async def test_oddities_that_kubectl_passes_over_are_passed_over(server, like_kubectl, tmp_path):
    bad = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    cluster = server.cluster | {"certificate-authority-data": list(bad + server.authority.pem)}
    user = {"username": "ada", "password": "x", "client-key": "gone", "client-key-data": "eA=="}
    user["auth-provider"] = {"name": "oidc", "config": {"idp-issuer-url": "x", "client-id": "me"}}
    config = kubeconfig(cluster, user, {"namespace": "Shop"})
    config["users"].append(None)
    assert (await like_kubectl(save(tmp_path / "config", config))).authorization[:5] == "Basic"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("apiVersion:\xa0v1\n", "line 1 has a no-break space"),
        ("apiVersion:\xa0v1\nkind: Config\n", "line 1 has a no-break space"),
        ("kind: Config\nusers:\n- user:\n    token:\xa0x\n", "line 4 has a no-break space"),
        ("kind: Config\ncurrent-context\xa0: a\n", "line 2 has a no-break space"),
        ("kind: Config\nusers:\n- name: a\n  user:\n    token: 12\n", r"token` \(line 5\)"),
    ],
)
def test_value_that_does_not_fit_is_found_by_its_line(tmp_path, content, cause):
    (tmp_path / "config").write_text(content)
    with pytest.raises(ConfigError, match=f"{tmp_path}/config.*{cause}"):
        _ = Client(tmp_path / "config").server
