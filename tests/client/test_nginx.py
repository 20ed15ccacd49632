"""A client behind a real nginx, which may buffer, and closes idle connections at a reload."""

import asyncio
import contextlib
import grp
import os
import pwd
import signal
import time

import psutil
import pytest
import yaml

from controllerkit import Client, ListOptions, Unreachable
from controllerkit.testing._assets import Software, installed
from controllerkit.testing._processes import Port, ProcessGroup
from tests.client.servers import CONFIG_MAPS, config_map, kubeconfig, save
from tests.support import eventually

NGINX = Software("nginx 1", ["nginx >=1.25.1,<2"], ["nginx"])
# Started by root, nginx would look for the group "nobody", which Debian lacks.
ME = {"user": pwd.getpwuid(os.getuid()).pw_name, "group": grp.getgrgid(os.getgid()).gr_name}
CONFIG = """
user {user} {group}; daemon off; pid nginx.pid; events {{}}
http {{
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; scgi_temp_path temp; uwsgi_temp_path temp;
    log_format short '$request_method $server_protocol $status';
    access_log access.log short;
    upstream api {{ server {backend}; keepalive 32; }}
    server {{
        listen 127.0.0.1:{port} ssl; http2 on;
        ssl_certificate server.pem; ssl_certificate_key server.pem;
        location / {{
            proxy_pass https://api; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering {buffering};
        }}
    }}
}}
"""


@pytest.fixture(scope="session")
def program():
    return installed(NGINX, lambda: time.sleep(0.05)).parent / "sbin" / "nginx"


@pytest.fixture
def group(authority):
    with contextlib.closing(ProcessGroup()) as made:
        authority.server.private_key_and_cert_chain_pem.write_to_path(made.folder / "server.pem")
        yield made


async def count_up(client, name, until):
    """Each write is guarded by the last one's version, so it fails if it is lost or repeated."""
    stored, count = await client.create(config_map(name)), 0
    while not until.is_set():
        count += 1
        guard = {"resourceVersion": stored["metadata"]["resourceVersion"]}
        patch = {"metadata": guard, "data": {"count": str(count)}}
        stored = await client.patch("v1/ConfigMap", name, patch)
    assert (await client.get("v1/ConfigMap", name))["data"] == {"count": str(count)}
    return count


def workers(nginx):
    return {worker.pid for worker in psutil.Process(nginx.pid).children()}


@pytest.fixture
def buffering():
    return "off"


@pytest.fixture
async def behind_nginx(program, group, control_plane, kube_namespace, server, buffering):
    """nginx's process, and a kubeconfig that leads through it."""

    def is_listening():
        assert not group.exited(), group.last_lines("nginx")
        return psutil.Process(nginx.pid).net_connections() and workers(nginx)

    with contextlib.closing(Port()) as port:
        backend, config = control_plane.server.removeprefix("https://"), group.folder / "nginx.conf"
        text = CONFIG.format(backend=backend, port=port.number, buffering=buffering, **ME)
        config.write_text(text)
        argv = [program, "-p", group.folder, "-c", config, "-e", "stderr"]
        nginx = group.spawn("nginx", argv, {})
        await eventually(is_listening)
        user = yaml.safe_load(control_plane.kubeconfig.read_text())["users"][0]["user"]
        cluster = server.cluster | {"server": f"https://127.0.0.1:{port.number}"}
        settings = kubeconfig(cluster, user, {"namespace": kube_namespace})
        yield nginx, save(group.folder / "kubeconfig", settings)


@pytest.mark.parametrize("buffering", ["on"])
async def test_no_watch_opens_if_nginx_would_hold_back_events(behind_nginx, kube_client, timings):
    timings(late_head=0.1)
    page = await kube_client.list_page("v1/ConfigMap", ListOptions(kube_client.namespace))
    options = ListOptions(kube_client.namespace, resource_version=page.resource_version)
    async with Client(behind_nginx[1], timeout=2) as client:
        with pytest.raises(Unreachable, match="proxy_buffering off"):
            await client.raw.watch(CONFIG_MAPS, options, timeout_seconds=60).__aenter__()


async def test_no_write_fails_or_is_repeated_when_nginx_reloads(behind_nginx, group, busy):
    (nginx, settings), done = behind_nginx, asyncio.Event()

    def logged(line):
        return (group.folder / "access.log").read_text().count(line)

    async def reload_when_busy():
        fast, old = logged("PATCH HTTP/1.1 200"), workers(nginx)
        await eventually(lambda: logged("PATCH HTTP/1.1 200") > fast + 40)
        nginx.send_signal(signal.SIGHUP)
        await eventually(lambda: not old & workers(nginx))

    async with Client(settings) as client, asyncio.TaskGroup() as tasks:
        writers = [tasks.create_task(count_up(client, f"w{n}", done)) for n in range(8)]
        for _ in range(8):
            await reload_when_busy()
        done.set()
    writes = sum(writer.result() for writer in writers)
    await eventually(lambda: logged("PATCH HTTP/1.1 200") + logged("PATCH HTTP/2.0 200") == writes)
    assert not logged(" 409")
