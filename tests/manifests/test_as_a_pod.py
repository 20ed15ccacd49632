"""A new project's Deployment, run from the wheel as its Pod would be, but with no runtime.

`unshare` makes it PID 1 and user 65532, under a read-only root that holds only Python, the wheel
and the declared dependencies. It keeps this machine's network.
"""

import asyncio
import base64
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import psutil
import yaml
from click.testing import CliRunner
from packaging.requirements import Requirement

import controllerkit as ck
from controllerkit.cli import main
from controllerkit.testing import Kubelet, eventually
from controllerkit.testing._processes import Port, ProcessGroup
from tests.support.accounts import metrics_reader, token_of

NAMES = ("shop-operator", "controllerkit")
ACCOUNT = "var/run/secrets/kubernetes.io/serviceaccount"
# The arguments are the root, the folders of this machine that it shares, and the command.
# Python itself may be under /tmp, so that is mounted first.
ENTER = """
root=$1; shared=$2; shift 2
mount --bind "$root" "$root"
mount -t tmpfs tmp "$root/tmp"
for each in $shared; do mkdir -p "$root$each"; mount --rbind "$each" "$root$each"; done
mount -o remount,bind,ro "$root"
exec unshare --map-user=$USER_ID --map-group=$GROUP_ID --pid --mount-proc --kill-child \
    --root="$root" "$@"
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed(requirements, extras=("",)):
    """The installed distributions that these requirements lead to."""
    for each in map(Requirement, requirements or ()):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
            yield each.name
            yield from needed(metadata.requires(each.name), ("", *each.extras))


def build_image(root, source, project):
    """Do what the Dockerfile does, but take the dependencies from here and not from an index."""
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", project / "wheels", source)
    run(Path(sys.executable).resolve(), "-m", "venv", "--without-pip", venv := root / "venv")
    pip = sys.executable, "-m", "pip", "--python", venv / "bin/python"
    run(*pip, "install", "--no-deps", "--no-compile", *project.glob("wheels/*.whl"), project)
    [packages] = venv.glob("lib/*/site-packages")
    [own], [framework] = (metadata.distributions(name=x, path=[str(packages)]) for x in NAMES)
    extras = ["", *(extra for each in own.requires for extra in Requirement(each).extras)]
    for name in set(needed(framework.requires, extras)):
        for file in metadata.files(name):
            if file.parts[0] != ".." and file.locate().exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                (packages / file).write_bytes(file.read_binary())
    script = venv / "bin/controllerkit"
    script.write_text(script.read_text().replace(str(venv), "/venv"))
    shared = [x for x in ("/usr", "/lib", "/lib64", "/dev", sys.base_prefix) if os.path.exists(x)]
    for folder in ("/tmp", "/proc", f"/{ACCOUNT}"):
        (root / folder[1:]).mkdir(parents=True, exist_ok=True)
    return " ".join(shared)


async def test_a_new_project_runs_as_its_pod_would(
    control_plane, kube_client, tmp_path, monkeypatch, pytestconfig
):
    home, root, project = kube_client.namespace, tmp_path / "root", tmp_path / "shop-operator"
    monkeypatch.chdir(tmp_path)
    new = ["new", project.name, f"--group={home}.example.com", "--kind=Shop"]
    assert CliRunner().invoke(main, new).exit_code == 0
    with closing(Port()) as probes, closing(Port()) as metrics, closing(ProcessGroup()) as programs:
        code = project / "shop_operator/main.py"
        text = code.read_text().replace("8080", str(probes.number))
        code.write_text(text.replace("8443", str(metrics.number)))
        shared = await asyncio.to_thread(build_image, root, pytestconfig.rootpath, project)

        arguments = "shop_operator.main", "--image=x", "-n", home, "--watch-namespace", home
        printed = run(sys.executable, "-m", "controllerkit", "manifests", *arguments, cwd=project)
        definition, *_, deployment = [await kube_client.create(x) for x in ck.load_yaml(printed)]
        await ck.until(kube_client, "crds", definition["metadata"]["name"], ck.readiness, 60)
        pod = deployment["spec"]["template"]["spec"]
        [container] = pod["containers"]
        assert [each["mountPath"] for each in container["volumeMounts"]] == ["/tmp"]
        cluster = yaml.safe_load(control_plane.kubeconfig.read_text())["clusters"][0]["cluster"]
        (root / ACCOUNT / "ca.crt").write_bytes(
            base64.b64decode(cluster["certificate-authority-data"])
        )
        (root / ACCOUNT / "namespace").write_text(home)
        (root / ACCOUNT / "token").write_text(
            await token_of(kube_client, pod["serviceAccountName"])
        )
        reader = {"Authorization": f"Bearer {await metrics_reader(kube_client)}"}
        server = urlsplit(cluster["server"])
        env = {each["name"]: each["value"] for each in container["env"]} | {
            "PATH": "/venv/bin:/usr/bin:/bin",
            "KUBERNETES_SERVICE_HOST": server.hostname,
            "KUBERNETES_SERVICE_PORT": str(server.port),
            "USER_ID": str(pod["securityContext"]["runAsUser"]),
            "GROUP_ID": str(pod["securityContext"]["runAsGroup"]),
        }
        command = json.loads(re.search("^CMD (.*)", (project / "Dockerfile").read_text(), re.M)[1])
        enter = ["unshare", "--map-root-user", "--mount", "sh", "-ec", ENTER, "sh", root, shared]
        outer = programs.spawn("pod", [*enter, *command], env)
        ports = {each["name"]: each["containerPort"] for each in container["ports"]}

        async def status(scheme, port, path, **options):
            assert outer.poll() is None, programs.last_lines("pod")
            url = f"{scheme}://127.0.0.1:{ports[port]}{path}"
            try:
                async with aiohttp.request("GET", url, ssl=False, **options) as reply:
                    return reply.status
            except aiohttp.ClientConnectionError:
                return None

        async def passes_its_probes():
            probes = (
                container[f"{x}Probe"]["httpGet"] for x in ("startup", "liveness", "readiness")
            )
            return {await status("http", x["port"], x["path"]) for x in probes} == {200}

        await eventually(passes_its_probes, timeout=60)
        [operator] = psutil.Process(outer.pid).children()
        inside = Path(f"/proc/{operator.pid}")
        assert re.search(r"NSpid:.*\t1\n", (inside / "status").read_text())
        assert (inside / "uid_map").read_text().split()[0] == "65532"
        assert re.search(r"^\S+ / \S+ ro,", (inside / "mounts").read_text(), re.M)
        assert await status("https", "metrics", "/metrics") == 401
        assert await status("https", "metrics", "/metrics", headers=reader) == 200

        async with Kubelet(kube_client, home):
            [sample] = ck.load_yaml(project / "sample.yaml")
            await kube_client.create(sample)
            await ck.until(kube_client, definition["metadata"]["name"], "sample", ck.readiness, 60)
        operator.send_signal(signal.SIGTERM)
        code = await asyncio.to_thread(outer.wait, pod["terminationGracePeriodSeconds"])
        assert code == 0, programs.last_lines("pod")
        assert not (await kube_client.get("leases", project.name))["spec"].get("holderIdentity")
        await kube_client.delete("crds", definition["metadata"]["name"])
