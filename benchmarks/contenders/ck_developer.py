"""What the author of `examples/webapp` waits for: a test, or the first reconcile of new code."""

import asyncio
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import controllerkit as ck
from benchmarks.contenders import probe
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.core.v1 import Namespace, Secret
from controllerkit.objects import encode
from controllerkit.testing import ControlPlane, install, rehearse, settle
from examples.webapp import main
from examples.webapp.main import WebApp, WebAppSpec, manager

COMMAND = [sys.executable, "-P", "-m", "controllerkit"]


def inputs():
    spec = WebAppSpec(image="shop:1", secret_name="keys", port=8000)
    secret = Secret(metadata=ck.ObjectMeta(name="keys"), data={"TOKEN": b"one"})
    return WebApp(metadata=ck.ObjectMeta(name="shop"), spec=spec), secret


def check(deployment, status):
    assert deployment.spec.template.spec.containers[0].image == "shop:1"
    assert status.conditions[0].status == "False"


async def rehearsed():
    app, secret = inputs()
    run = await rehearse(manager(), app, given=[secret])
    check(run.applied[0], run.status)


async def live(plane, namespace):
    """The work of the fixtures, except the start of the control plane, and of the test."""
    app, secret = inputs()
    async with plane.client(namespace=namespace) as client:
        await client.create(Namespace(metadata=ck.ObjectMeta(name=namespace)))
        await install(client, WebApp)
        await client.create(secret)
        await client.create(app)
        operator = manager(namespaces=[namespace], lease=None, http=None)
        async with plane.client_for(operator), operator:
            await settle(operator)
        check(await client.get(Deployment, "shop"), (await client.get(WebApp, "shop")).status)


async def time_tests(test, count):
    """The first is left out, since it pays for imports."""
    seconds = []
    for _ in range(count + 1):
        started = time.perf_counter()
        await test()
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


def source(version):
    """The example, with a controller whose name shows in its lines which version it is."""
    text = Path(main.__file__).read_text()
    return text.replace("WebApp, reconcile,", f'WebApp, reconcile, name="v{version}",')


def start(*arguments):
    return subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, encoding="utf-8")


def read_until(process, text):
    assert any(text in line for line in process.stdout), f"it never printed {text}"


def time_saves(count):
    Path("main.py").write_text(source(0))
    Path("objects.json").write_bytes(b"\n".join(map(encode, inputs())))
    seconds = []
    with start("dev", "main.py", "-f", "objects.json") as dev:
        try:
            read_until(dev, "v0/shop")
            for version in range(1, count + 1):
                time.sleep(1)  # Nobody saves again while the last version's runs are under way.
                started = time.perf_counter()
                Path("main.py").write_text(source(version))
                read_until(dev, f"v{version}/shop")
                seconds.append(time.perf_counter() - started)
        finally:
            dev.terminate()
            dev.communicate()
    return seconds


def time_cold_runs(plane, count):
    async def fill():
        async with plane.client() as client:
            await install(client, WebApp)
            for obj in inputs():
                await client.create(obj)

    asyncio.run(fill())
    seconds = []
    for version in range(count + 1):
        # Python would reuse the bytecode of a file that changed within a second and kept its size.
        Path(name := f"main{version}.py").write_text(source(version))
        started = time.perf_counter()
        with start("run", name, "--trace", "--kubeconfig", plane.kubeconfig) as run:
            try:
                read_until(run, f"v{version}/default/shop")
                seconds.append(time.perf_counter() - started)
            finally:
                run.terminate()
                run.communicate()
    return seconds[1:]


def measure(way, count):
    if way == "rehearse":
        return asyncio.run(time_tests(rehearsed, count))
    if way == "dev":
        return time_saves(count)
    with ControlPlane(controllers=True) as plane:
        if way == "run":
            return time_cold_runs(plane, count)
        names = (f"test-{number}" for number in itertools.count())
        return asyncio.run(time_tests(lambda: live(plane, next(names)), count))


if __name__ == "__main__":
    settings = probe.settings()
    os.environ |= {"KUBEBUILDER_ASSETS": settings["assets"], "HTTP_ADDRESS": "127.0.0.1:0"}
    os.environ.pop("KUBECONFIG")
    os.chdir(settings["folder"])
    probe.report("done", seconds=statistics.median(measure(sys.argv[1], settings["count"])))
