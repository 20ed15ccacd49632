import asyncio
import io
import json
import socket

import aiohttp
import pytest
from structlog.testing import capture_logs

from controllerkit.admission import Mutator, Validator, Webhooks
from controllerkit.admission._webhooks import MAX_BODY
from controllerkit.errors import ConfigError
from controllerkit.kinds.core.v1 import ConfigMap, Namespace, Pod
from controllerkit.objects import kind_info

PATH = "/validate/configmap"
JSON = {"Content-Type": "application/json"}


async def allow(old, new, request):
    pass


def review(**changes):
    request = {
        "uid": "1",
        "kind": {"group": "", "version": "v1", "kind": "ConfigMap"},
        "operation": "CREATE",
        "object": {"metadata": {"name": "a"}},
    }
    head = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
    return json.dumps(head | {"request": request | changes}).encode()


async def post(session, body, path=PATH, headers=JSON):
    async with session.post(path, data=body, headers=headers) as reply:
        return (await reply.json())["response"] if reply.status == 200 else reply.status


async def test_a_malformed_request_gets_a_4xx_and_the_next_is_served(serve):
    session = await serve(Validator(ConfigMap, allow))
    for body in (
        b"",
        b"[]",
        b"\xff\xfe",
        review()[:-9],
        review().replace(b"io/v1", b"io/v1beta1"),
        review().replace(b'"1"', b'"\xff"'),
        review(uid=""),
        review(object=None),
        review(object=[]),
        review(operation="UPDATE"),
        review(operation="DELETE", oldObject={}),
        review(kind={"version": "v1", "kind": "Secret"}),
        # Python 3.14 recurses as far as the C stack lets it, which is well past 50,000.
        review(object={"a": "deep"}).replace(b'"deep"', b"[" * 500_000 + b"]" * 500_000),
    ):
        assert await post(session, body) == 400, body[:200]
    assert await post(session, review(), headers={"Content-Type": "text/plain"}) == 415
    assert await post(session, review(), "/validate/other") == 404
    async with session.get(PATH) as reply:
        assert reply.status == 405
    assert (await post(session, review()))["allowed"]


async def test_an_oversized_request_gets_a_413(serve):
    async def chunks():
        for _ in range(MAX_BODY // 2**20 + 1):
            yield b" " * 2**20

    session = await serve(Validator(ConfigMap, allow))
    assert await post(session, io.BytesIO(b" " * (MAX_BODY + 1))) == 413
    assert await post(session, chunks()) == 413


async def test_an_object_that_does_not_fit_is_denied_by_its_field(serve):
    session = await serve(Validator(ConfigMap, allow))
    response = await post(session, review(object={"immutable": "hunter2"}))
    assert (response["allowed"], response["status"]["code"]) == (False, 422)
    assert "immutable" in response["status"]["message"]
    assert "hunter2" not in response["status"]["message"]


async def test_returning_false_does_not_let_a_request_through(serve):
    session = await serve(Validator(ConfigMap, lambda old, new, request: False))
    with capture_logs() as logs:
        assert not (await post(session, review()))["allowed"]
    assert "raise Deny to refuse" in logs[0]["exception"]


async def test_a_mutator_that_edits_nothing_sends_no_patch(serve):
    session = await serve(Mutator(ConfigMap, allow))
    obj = {"metadata": {"creationTimestamp": None}, "novel": 1}
    response = await post(session, review(object=obj), "/mutate/configmap")
    assert response == {"uid": "1", "allowed": True, "warnings": []}


async def test_a_hook_that_hangs_is_cancelled_at_its_timeout(serve):
    async def hang(old, new, request):
        await asyncio.Event().wait()

    session = await serve(Validator(ConfigMap, hang, timeout=1))
    assert await post(session, review()) == 504


async def test_leaving_lets_a_running_hook_finish(webhooks, authority):
    started, proceed = asyncio.Event(), asyncio.Event()

    async def slow(old, new, request):
        started.set()
        await proceed.wait()

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=authority.trust)
    ) as session:
        async with webhooks(Validator(ConfigMap, slow)) as server:
            url = f"https://127.0.0.1:{server.port}{PATH}"
            asking = asyncio.create_task(post(session, review(), url))
            await started.wait()
            asyncio.get_running_loop().call_later(0.1, proceed.set)
        assert (await asking)["allowed"]


async def test_leaving_cuts_a_peer_that_never_says_goodbye(webhooks, authority):
    def connect():
        plain = socket.create_connection(("127.0.0.1", server.port), timeout=10)
        peer = authority.trust.wrap_socket(plain, server_hostname="127.0.0.1")
        peer.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert peer.recv(4096).startswith(b"HTTP/1.1 404")
        return peer

    async with webhooks(Validator(ConfigMap, allow)) as server:
        peer = await asyncio.to_thread(connect)
    with socket.socket(fileno=peer.detach()) as plain:
        plain.settimeout(10)
        assert list(iter(lambda: plain.recv(4096), b""))


async def test_a_new_certificate_is_used_at_once_and_a_broken_one_never(webhooks, authority):
    async def presented():
        _, writer = await asyncio.open_connection("127.0.0.1", server.port, ssl=authority.trust)
        certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        writer.close()
        await writer.wait_closed()
        return certificate

    key = authority.folder / "tls.key"
    async with webhooks(Validator(ConfigMap, allow)) as server:
        first, first_key = await presented(), key.read_bytes()
        second = authority.issue()
        assert await presented() == second != first
        with capture_logs() as logs:
            key.write_bytes(first_key)
            assert await presented() == await presented() == second
            key.unlink()
            assert await presented() == second
        assert len(logs) == 2
        third = authority.issue()
        assert await presented() == third


async def test_a_failed_start_names_the_cause(webhooks, authority):
    hook = Validator(ConfigMap, allow)
    async with webhooks(hook) as first:
        with pytest.raises(ConfigError, match=f"127.0.0.1:{first.port}: .*in use"):
            await webhooks(hook, port=first.port).__aenter__()
    (authority.folder / "tls.key").write_text("junk")
    with pytest.raises(ConfigError, match="not a PEM certificate and its unencrypted key"):
        await webhooks(hook).__aenter__()
    (authority.folder / "tls.key").unlink()
    with pytest.raises(ConfigError, match=r"tls\.key: No such file"):
        await webhooks(hook).__aenter__()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Webhooks(), "one or more"),
        (lambda: Webhooks(Validator(Pod, allow), Validator(Pod, allow)), "give one of them a name"),
        (lambda: Webhooks(Validator(Pod, allow), port="9443"), "port must be .* not '9443'"),
        (lambda: Validator(Pod, allow, subresources=["eviction"]), "does not carry a Pod"),
        (lambda: Validator(Pod, None), "needs a function"),
        (lambda: Validator(Pod, allow, name="A/b"), "lower-case letters"),
        (lambda: Validator(Pod, allow, timout=3), 'did you mean "timeout"'),
        (lambda: Validator(Pod, allow, timeout=31), "from 1 to 30"),
        (lambda: Validator(Pod, allow, failure_policy="fail"), "Fail or Ignore"),
        (lambda: Validator(Pod, allow, labels="a>1"), "cannot select with"),
        (lambda: Mutator(Pod, allow, operations=["DELETE"]), "some of CREATE, UPDATE,"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


async def test_configurations_for_a_service_are_accepted_and_spare_its_own_pods(kube_client):
    server = Webhooks(Mutator(Pod, allow, subresources=["status"]), Validator(Namespace, allow))
    address = {"service": {"namespace": "ops", "name": "op", "port": 443}}
    mutating, validating = server.configurations("op", address, resolve=kind_info)
    for each in (mutating, validating):
        await kube_client.create(each, dry_run=True)
    [pods], [namespaces] = mutating["webhooks"], validating["webhooks"]
    assert "path" not in address["service"]
    assert pods["clientConfig"]["service"]["path"] == "/mutate/pod"
    assert pods["rules"][0]["resources"] == ["pods", "pods/status"]
    assert pods["namespaceSelector"]["matchExpressions"] == [
        {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["ops"]}
    ]
    assert namespaces["rules"][0]["scope"] == "Cluster"
    assert "namespaceSelector" not in namespaces


async def test_leaving_closes_a_connection_that_is_still_in_its_handshake(webhooks, authority):
    async with webhooks(Validator(ConfigMap, allow)) as server:
        reader, slow = await asyncio.open_connection("127.0.0.1", server.port)
        # Connections are accepted in order, so the server now holds the first.
        _, later = await asyncio.open_connection("127.0.0.1", server.port, ssl=authority.trust)
        later.transport.abort()
    try:
        assert await asyncio.wait_for(reader.read(), 5) == b""
    finally:
        slow.close()
        await slow.wait_closed()


async def test_a_chosen_port_is_the_same_at_every_address_of_the_host(authority, monkeypatch):
    addresses = ("127.0.0.1", "127.0.0.2")

    async def two_addresses(host, port, **_):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, port)) for each in addresses]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", two_addresses)
    hook = Validator(ConfigMap, allow)
    async with Webhooks(hook, host="localhost", port=0, cert_dir=authority.folder) as server:
        for address in addresses:
            _, writer = await asyncio.open_connection(
                address, server.port, ssl=authority.trust, server_hostname="127.0.0.1"
            )
            writer.close()
            await writer.wait_closed()
