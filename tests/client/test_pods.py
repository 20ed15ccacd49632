"""`exec` and `logs`: through the real API server to the stand-in kubelet, and against a mock."""

import asyncio
import contextlib
import json
import os
from datetime import datetime, timedelta

import pytest
from aiohttp import web
from kubernetes_asyncio.client import CoreV1Api

import controllerkit as ck
from controllerkit.client import limits
from controllerkit.kinds.core.v1 import ConfigMap, Pod
from controllerkit.testing import Kubelet
from tests.client.servers import Hooks, Tunnel, config_map, tcp_server
from tests.support import eventually

V5 = "v5.channel.k8s.io"
SUCCESS = b'\3{"metadata":{},"status":"Success"}'


@pytest.fixture
def running(kube_client, kube_namespace):
    """Runs the Pod `db` under a stand-in with these handlers."""

    @contextlib.asynccontextmanager
    async def run(containers=("main",), **handlers):
        spec = {"containers": [{"name": name, "image": "db"} for name in containers]}
        await kube_client.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "db"}, "spec": spec}
        )
        try:
            async with Kubelet(kube_client, kube_namespace, node=kube_namespace, **handlers):
                yield await ck.until(kube_client, Pod, "db", ck.readiness, timeout=60)
        finally:
            await kube_client.delete(Pod, "db", grace_period=0)
            await kube_client.delete("v1/Node", kube_namespace)

    return run


def echo(pod, container, argv, stdin):
    return ck.ExecResult(len(argv) - 1, stdin, json.dumps([str(pod), container, argv]).encode())


async def collect(lines):
    return [line async for line in lines]


async def test_a_command_gets_its_arguments_and_input_exactly(kube_client, running):
    argv = ["my tool", "$(id); `id` | x", "", "a&command=b", "+ %41#?\n", "Zürich", "x" * 20_000]
    data = os.urandom(3 * 2**20)
    async with running(["main", "side"], on_exec=echo) as pod:
        result = await kube_client.exec(pod, argv, container="side", stdin=data)
        assert (result.exit_code, result.stdout == data) == (6, True)
        assert json.loads(result.stderr) == [str(ck.Key.of(pod)), "side", argv]
        assert repr(result) == "ExecResult(exit_code=6)"
        for named, stdin in (("db", None), (ck.Key.of(pod), "é"), (ck.to_dict(pod), b"")):
            result = await kube_client.exec(named, ["true"], container="main", stdin=stdin)
            assert (result.exit_code, result.stdout.decode()) == (0, stdin or "")


async def test_the_stand_in_also_answers_kubectl_and_the_generated_api(
    control_plane, kube_client, running
):
    async with running(on_exec=lambda *_: ck.ExecResult(3, b"out")):
        core, namespace = kube_client.api(CoreV1Api), kube_client.namespace
        said = await core.connect_get_namespaced_pod_exec("db", namespace, command="x", stdout=True)
        assert said == "out"
        flags = (f"--kubeconfig={control_plane.kubeconfig}", f"--namespace={namespace}")
        kubectl = await asyncio.create_subprocess_exec(
            control_plane.kubectl, *flags, "exec", "db", "--", "x", stdout=asyncio.subprocess.PIPE
        )
        assert ((await kubectl.communicate())[0], kubectl.returncode) == (b"out", 3)


@pytest.mark.usefixtures("each_protocol")
async def test_both_pass_through_a_fault_proxy(proxy, running):
    async with running(on_exec=echo, on_logs=lambda *_: ["up"]), proxy.client() as client:
        with proxy.answer(429, times=1, subresource="exec"):
            assert (await client.exec("db", ["cat"], stdin="in", timeout=10)).stdout == b"in"
        assert [each.status for each in proxy.sent(subresource="exec")] == [429, 101]
        cut = proxy.cut_replies(100, subresource="exec")
        with cut, pytest.raises(ck.Unreachable, match="may have run"):
            await client.exec("db", ["cat"], stdin="x" * 1000)
        assert await collect(client.logs("db")) == ["up"]


async def test_a_refusal_names_its_cause_and_runs_nothing(kube_client, running):
    calls = []
    async with running(["main", "side"], on_exec=lambda *given: calls.append(given)):
        for use in (
            lambda pod, **how: kube_client.exec(pod, ["true"], **how),
            lambda pod, **how: collect(kube_client.logs(pod, **how)),
        ):
            with pytest.raises(ck.NotFound, match='"gone" not found'):
                await use("gone")
            with pytest.raises(ck.Invalid, match=r"choose one of: \[main side\]"):
                await use("db")
            with pytest.raises(ck.Invalid, match="container other is not valid"):
                await use("db", container="other")
    assert not calls


async def test_a_handler_that_raises_fails_the_call_and_then_the_test(kube_client, running):
    def refuse(*_):
        raise LookupError("no such program")

    errors = []
    with pytest.raises(LookupError, match="no such program"):
        async with running(on_exec=refuse, on_logs=refuse):
            for use in (kube_client.exec("db", ["x"]), collect(kube_client.logs("db"))):
                with pytest.raises(ck.ApiError) as caught:
                    await use
                errors.append(str(caught.value))
    assert ["no such program" in error for error in errors] == [True, True]


async def test_a_command_is_bounded_in_time_and_in_output(kube_client, running):
    async def handle(pod, container, argv, stdin):
        if argv == ["hang"]:
            await asyncio.Event().wait()
        return ck.ExecResult(0, bytes(limits.MAX_OUTPUT_BYTES), bytes(int(argv[0])))

    async with running(on_exec=handle):
        with pytest.raises(ck.WaitTimeout, match="may still be running"):
            await kube_client.exec("db", ["hang"], timeout=0.3)
        assert len((await kube_client.exec("db", ["0"])).stdout) == limits.MAX_OUTPUT_BYTES
        with pytest.raises(ck.DecodeError, match="larger than the limit of 16,777,216"):
            await kube_client.exec("db", ["1"])


async def test_logs_come_as_lines_and_a_followed_one_ends_with_its_reader(kube_client, running):
    more, ended = asyncio.Queue(), []

    async def log(pod, container, follow):
        try:
            for line in ("one", "", "Zürich\u2028\r"):
                yield line
            while follow:
                yield await more.get()
        finally:
            ended.append(follow)

    async with running(on_logs=log):
        assert await collect(kube_client.logs("db")) == ["one", "", "Zürich\u2028"]
        assert await collect(kube_client.logs("db", tail=1)) == ["Zürich\u2028"]
        assert await collect(kube_client.logs("db", tail=0)) == []
        async with contextlib.aclosing(kube_client.logs("db", follow=True)) as lines:
            assert [await anext(lines) for _ in range(3)][:1] == ["one"]
            more.put_nowait("later")
            assert await anext(lines) == "later"
        await eventually(lambda: True in ended)


async def test_the_stand_in_stamps_lines_and_ends_a_follow_with_its_handler(kube_client, running):
    given = ["one", "two"]
    async with running(on_logs=lambda *_: given):
        stamped = await collect(kube_client.logs("db", timestamps=True))
        assert [line.split(" ")[1] for line in stamped] == given
        since = datetime.fromisoformat(stamped[-1].split(" ")[0]) + timedelta(microseconds=1)
        given.append("three")
        assert await collect(kube_client.logs("db", since=since)) == ["three"]
        assert await collect(kube_client.logs("db", since=timedelta(hours=1))) == given
        for _ in range(2):
            assert await collect(kube_client.logs("db", follow=True)) == given


async def test_the_rule_that_a_refusal_advises_is_enough(control_plane, kube_namespace, running):
    def operator(rbac):
        maps = ck.Controller(ConfigMap, print, rbac=rbac)
        return control_plane.client_for(ck.Manager(maps, namespaces=[kube_namespace]))

    uses = (lambda c: c.exec("db", ["true"]), lambda c: collect(c.logs("db")))
    async with running(on_exec=lambda *_: ck.ExecResult(), on_logs=lambda *_: ["up"]):
        rules = []
        async with operator([]) as client:
            for use in uses:
                with pytest.raises(ck.Forbidden) as caught:
                    await use(client)
                rules += json.loads(str(caught.value).partition("rbac=")[2])
        async with operator(rules) as client:
            assert [await use(client) for use in uses] == [ck.ExecResult(), ["up"]]


def answer(server, *script):
    """Each request gets the next of these: a response, or the messages of a WebSocket."""
    steps = iter(script)

    async def handler(request):
        if isinstance(step := next(steps), web.Response):
            return step
        if step is None:
            request.transport.abort()
            return web.Response()
        socket = web.WebSocketResponse(protocols=[V5])
        await socket.prepare(request)
        for message in step:
            await socket.send_bytes(message)
        return socket

    server.handler = handler


def refusal(status, **headers):
    return web.Response(status=status, headers=headers)


async def test_a_command_is_tried_again_only_if_it_cannot_have_started(server):
    async with server.client() as client:
        answer(server, refusal(429), refusal(503, **{"Retry-After": "0"}), [b"\1", b"\1a", SUCCESS])
        assert await client.exec("db", ["x"]) == ck.ExecResult(0, b"a")
        for step, error, text in (
            (refusal(502), ck.ApiError, "502"),
            (refusal(503), ck.ApiError, "503"),
            (None, ck.Unreachable, "may or may not"),
            ([b"\1half"], ck.Unreachable, "may have run"),
            ([b"\3not a status"], ck.ApiError, "not a status"),
        ):
            server.seen.clear()
            answer(server, step, [SUCCESS])
            with pytest.raises(error, match=text):
                await client.exec("db", ["x"])
            assert len(server.seen) == 1


@pytest.mark.parametrize("name", ["cluster.test", "other.test"])
async def test_a_command_through_socks_goes_by_the_tls_server_name(server, name):
    answer(server, [b"\1a", SUCCESS])
    async with tcp_server(Tunnel(server.port)) as port:
        cluster = {"server": f"https://localhost:{server.port}", "tls-server-name": name}
        cluster["proxy-url"] = f"socks5://127.0.0.1:{port}"
        async with server.client(cluster=cluster) as client:
            if name == "cluster.test":
                assert await client.exec("db", ["x"]) == ck.ExecResult(0, b"a")
            else:
                with pytest.raises(ck.ConfigError, match="not trusted"):
                    await client.exec("db", ["x"])


async def test_each_attempt_at_a_command_is_fenced_and_a_log_is_not(server):
    hooks = Hooks()

    async def lose_the_lease(request):
        hooks.fence = ck.LeadershipLost("gone")
        return refusal(429)

    async with server.client() as client:
        fenced, server.handler = client.view(hooks=hooks), lose_the_lease
        with pytest.raises(ck.LeadershipLost):
            await fenced.exec("db", ["x"])
        assert len(server.seen) == 1
        answer(server, refusal(502), web.Response(text="read\n"))
        assert await collect(fenced.logs("db")) == ["read"]


async def test_a_log_is_split_into_lines_however_it_arrives(server):
    async with server.client() as client:
        server.stream(lambda: [b"a\r\nZ\xc3", b"\xbcrich\n\xff\n", b"unfinished"])
        assert await collect(client.logs("db")) == ["a", "Zürich", "\ufffd", "unfinished"]
        server.stream(lambda: [b"fine\n", *[b"x" * 2**16] * 64])
        lines = client.logs("db")
        assert await anext(lines) == "fine"
        with pytest.raises(ck.DecodeError, match="longer than the limit of 1,048,576"):
            await anext(lines)


async def test_a_log_that_is_cut_does_not_pass_for_a_whole_one(server):
    heard = asyncio.Event()

    async def cut(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"whole\nhal")
        await heard.wait()
        request.transport.abort()
        return response

    server.handler = cut
    async with server.client() as client:
        lines = client.logs("db")
        assert await anext(lines) == "whole"
        heard.set()
        with pytest.raises(ck.Unreachable, match="cannot read the log"):
            await anext(lines)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"argv": "ls -l"}, "argv is a list"),
        ({"argv": []}, "begin with the program"),
        ({"argv": ["sleep", 1]}, r"argv\[1\] must be text"),
        ({"argv": ["a\0"]}, "NUL"),
        ({"stdin": 1}, "stdin must be bytes or text"),
        ({"timeout": 0}, "timeout must be a positive"),
        ({"container": 0}, "container must be"),
        ({"pod": "other/db"}, 'contains "/"'),
        ({"pod": config_map("db")}, "not a v1/ConfigMap"),
    ],
)
async def test_a_bad_command_is_refused_before_anything_is_sent(server, given, problem):
    async with server.client() as client:
        with pytest.raises((TypeError, ValueError), match=problem):
            await client.exec(**{"pod": "db", "argv": ["true"], **given})
    assert not server.seen


async def test_a_negative_tail_and_handlers_without_a_node_are_refused(server):
    async with server.client() as client:
        with pytest.raises(ValueError, match="tail must be"):
            await collect(client.logs("db", tail=-1))
        with pytest.raises(ValueError, match="need a node"):
            Kubelet(client, on_exec=echo)
