"""Operators in files, their plans, and what their real runs do."""

import asyncio
import json
import os
import runpy
import sys
import sysconfig
import textwrap
from dataclasses import dataclass
from pathlib import Path

import controllerkit as ck
from controllerkit.manager import connect
from controllerkit.plan.fields import ABSENT, field_changes
from controllerkit.testing import eventually, settle
from tests.support.operators import Gadget

ROOT = Path(__file__).parents[2]
SCRIPT = Path(sysconfig.get_path("scripts"), "controllerkit")
KINDS = [
    *("v1/ConfigMap", "v1/Secret", "v1/Service", "v1/ServiceAccount"),
    *("apps/v1/Deployment", "apps/v1/StatefulSet", "batch/v1/Job"),
    f"{Gadget.api_version}/Gadget",
]
PREAMBLE = """
import asyncio, os
import controllerkit as ck
from tests.plan.support import deployment, job, service
from tests.support.operators import Gadget, config_map, gadget

OWNS = ["v1/ConfigMap", "v1/Secret", "v1/Service", "apps/v1/Deployment", "batch/v1/Job"]

def for_gadgets(body, **options):
    async def reconcile(key, ctx):
        if (owner := await ctx.get(Gadget, key)) is not None:
            return await body(owner, ctx)
    return ck.Controller(Gadget, reconcile, **{"owns": OWNS, "side_effects": False} | options)
"""
MANAGER = """
if "manager" not in globals():
    manager = ck.Manager(for_gadgets(body, **globals().get("OPTIONS", {})), name="tested")
"""


def deployment(name, image="web:1", replicas=3, selector="a", **env):
    labels = {"app": name, "selector": selector}
    container = {"name": "web", "image": image}
    if env:
        container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def service(name, port=80):
    spec = {"selector": {"app": name}, "ports": [{"name": "http", "port": port}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def job(name, image="job:1"):
    pod = {"restartPolicy": "Never", "containers": [{"name": "job", "image": image}]}
    spec = {"template": {"spec": pod}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def data(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def actions(self):
        return [f"{c['action']} {c['kind']} {c['name']}" for c in self.data["changes"]]

    @property
    def gaps(self):
        return [(gap["cause"], gap["message"]) for gap in self.data["gaps"]]

    @property
    def effects(self):
        """In the form of `effects`."""
        return {
            (c["kind"], c["name"]): (c["action"], _comparable(c["fields"]))
            for c in self.data["changes"]
            if c["action"] != "temporary" and (c["fields"] or not c["onTheWay"])
        }


class Bench:
    """One namespace, and the versions of an operator for it."""

    def __init__(self, plane, client, folder):
        self.plane, self.client, self.folder = plane, client, folder
        self.namespace = client.namespace
        self.kubeconfig = plane.kubeconfig_for(namespace=self.namespace)
        self.file = folder / "main.py"

    def write(self, source):
        """The source defines a `manager`, or the `body(owner, ctx)` of a controller of Gadgets."""
        self.file.write_text(PREAMBLE + textwrap.dedent(source) + MANAGER)

    def load(self):
        manager = runpy.run_path(str(self.file))["manager"]
        connect(manager, self.plane.client(namespace=self.namespace))
        return manager

    async def run(self, source=None, until=None):
        """Really run the operator until it rests, and `until` is true."""
        if source is not None:
            self.write(source)
        async with self.load() as manager:
            await settle(manager, 60)
            if until is not None:
                await eventually(until)
                await settle(manager, 60)

    async def plan(self, source=None, *flags, text=False, target=None, kubeconfig=None, env=()):
        """It runs the installed script, as users do, whose frame lies under all of ours."""
        if source is not None:
            self.write(source)
        flags = (*flags, "--kubeconfig", kubeconfig or self.kubeconfig, *["--json"] * (not text))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-B", SCRIPT, "plan", target or self.file),
            *map(str, flags),
            cwd=self.folder,
            env={
                k: v for k, v in (os.environ | {"PYTHONPATH": str(ROOT), **dict(env)}).items() if v
            },
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        out, err = await process.communicate()
        return Outcome(process.returncode, out.decode(), err.decode())

    async def objects(self, kinds=KINDS):
        """Without those that Kubernetes adds to each namespace, and without the records of sets."""
        options = ck.ListOptions(self.namespace, labels="!controllerkit.dev/set-record")
        return {
            (obj["kind"], obj["metadata"]["name"]): obj
            for kind in kinds
            for obj in await self.client.list(kind, options)
            if obj["metadata"]["name"] not in ("default", "kube-root-ca.crt")
        }

    async def check(self, source=None, *flags, until=None):
        """Plan, really upgrade, and assert that both did the same. Return the plan."""
        before = await self.objects()
        plan = await self.plan(source, *flags)
        assert plan.gaps == []
        assert effects(before, await self.objects()) == {}
        await self.run(until=until)

        async def is_as_planned():  # The garbage collector takes a moment.
            assert plan.effects == effects(before, await self.objects())
            return True

        await eventually(is_as_planned, 15)
        assert plan.code == bool(plan.effects)
        return plan


def effects(before, after):
    """What has happened to each object: the action, and the fields that differ."""
    found = {}
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if new is None:
            found[name] = ("delete", {})
            continue
        changes = field_changes(_content(old), _content(new))
        fields = [{k: v for k, v in c._asdict().items() if v is not ABSENT} for c in changes]
        if name[0] == "Secret":
            hidden = {"old": "(hidden)", "new": "(hidden)"}
            fields = [
                f | {k: v for k, v in hidden.items() if k in f and f["path"].startswith("data")}
                for f in fields
            ]
        if old is None:
            found[name] = ("create", _comparable(fields))
        elif old["metadata"]["uid"] != new["metadata"]["uid"]:
            found[name] = ("recreate", _comparable(fields))
        elif _comparable(fields):
            found[name] = ("change", _comparable(fields))
    return found


def _content(obj):
    if obj is None:
        return {}
    names = ("labels", "annotations", "finalizers", "ownerReferences")
    metadata = {name: obj["metadata"][name] for name in names if name in obj["metadata"]}
    rest = {k: v for k, v in obj.items() if k not in ("apiVersion", "kind", "metadata", "status")}
    return rest | ({"metadata": metadata} if metadata else {})


def _comparable(fields):
    """Without what the server draws at a creation, and what the Deployment controller adds."""
    drawn = ("clusterIP", "controller-uid", "deployment.kubernetes.io/revision")
    return {
        f["path"]: (f.get("old"), f.get("new"))
        for f in fields
        if not any(d in f["path"] for d in drawn)
    }
