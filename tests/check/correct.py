"""Correct operators that do what makes two runs differ, or makes a state depend on its past."""

import asyncio
import hashlib
import random
import secrets
import time
from datetime import UTC, datetime, timedelta

import controllerkit as ck
from controllerkit.admission import Deny, Mutator, Validator, Webhooks
from controllerkit.kinds.apps.v1 import Deployment, StatefulSet
from controllerkit.kinds.batch.v1 import Job
from controllerkit.kinds.core.v1 import ConfigMap, PersistentVolumeClaim, Pod, Secret, Service
from tests.check.parts import App, app, config, deployment, job, named, operator, secret, service

CASES = {}
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}


def case(*steps):
    def register(make):
        CASES[make.__name__] = make, steps or (app(),)
        return make

    return register


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:10]


@case(app(), app(replicas=2))
def generated_passwords_and_hashed_names():
    async def act(app, ctx):
        name = app.metadata.name
        login = await ctx.create_if_missing(secret(name, password=secrets.token_hex(9)), owner=app)
        settings = config(f"{name}-{digest((app.metadata.uid, app.spec))}", n=app.spec.replicas)
        await ctx.apply(settings, owner=app)
        args = [digest(login["data"]), settings["metadata"]["name"], app.metadata.uid]
        await ctx.apply(deployment(name, args=args), owner=app)
        await ctx.prune(app)

    return operator(act, owns=[Secret, ConfigMap, Deployment])


@case(app(), app(replicas=2), app(replicas=2, expose=True))
def timestamps_counters_and_history():
    async def act(app, ctx):
        name = app.metadata.name
        made = config(name, at=datetime.now(UTC), epoch=int(time.time()), zone=random.random())
        await ctx.create_if_missing(made, owner=app)
        await ctx.create_if_missing(job(f"{name}-migrate-{app.metadata.generation}"), owner=app)
        async with ctx.status(app, condition="Ready") as status:
            notes = status.notes
            if notes.get("replicas") != app.spec.replicas:
                notes["ups"] = notes.get("ups", 0) + (app.spec.replicas > notes.get("replicas", 0))
                notes["previous"], notes["replicas"] = notes.get("replicas", 0), app.spec.replicas
            notes["polls"], notes["polledAt"] = notes.get("polls", 0) + 1, ctx.now().isoformat()
        return ck.Requeue(after=30)

    return operator(act, owns=[ConfigMap, Job], when=ck.generation_changed)


@case(app(replicas=2), app())
def kept_claims_and_pods():
    async def act(app, ctx):
        name, namespace = app.metadata.name, app.metadata.namespace
        servers = deployment(name, app.spec.replicas, kind="StatefulSet")
        servers["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": CLAIM}]
        async with ctx.status(app, condition="Ready") as status:
            claim = named("v1", "PersistentVolumeClaim", f"{name}-backups", spec=CLAIM)
            ctx.require_ready(
                await ctx.create_if_missing(claim), await ctx.apply(servers, owner=app)
            )
            pods = await ctx.list(Pod, ck.ListOptions(namespace, labels={"app": name}))
            status.notes["members"] = sorted(p.metadata.name for p in pods if ck.readiness(p))

    return operator(act, owns=[StatefulSet], reads=[Pod, PersistentVolumeClaim])


@case(app(expose=True), app(replicas=2))
def a_set_in_its_own_namespace_with_initial_fields():
    async def act(app, ctx):
        home = f"{app.metadata.namespace}-{app.metadata.name}"
        members = [deployment("web", app.spec.replicas), *[service("web")] * app.spec.expose]
        members[0]["metadata"]["annotations"] = {"controllerkit.dev/initial": "spec.replicas"}
        objects = [named("v1", "Namespace", home), *members]
        await ctx.apply_set("all", objects, namespace=home, adopt=True)

    async def cleanup(app, ctx):
        await ctx.delete_set("all")

    return operator(act, cleanup=cleanup)


@case()
def tasks_and_plain_functions():
    def prepare(task_ctx, uid):
        time.sleep(0.05)
        return digest(uid)

    async def follow(task_ctx):
        await asyncio.Future()

    def reconcile(key, ctx):
        if (app := ctx.get(App, key)) is None:
            return
        ctx.ensure_task("follow", follow)
        with ctx.status(app, condition="Ready") as status:
            if "result" not in status.notes:
                if not (task := ctx.ensure_task("prepare", prepare, app.metadata.uid)).done:
                    raise ck.NotReady("Preparing")
                status.notes["result"] = task.result
            ctx.apply(config(key.name, result=status.notes["result"]), owner=app)

    return ck.Manager(ck.Controller(App, reconcile, owns=[ConfigMap]), name="sample", crds=[App])


@case(app(), app(replicas=2))
def webhooks():
    async def stamp(old, new, request):
        kept = ((old and old.metadata.annotations) or {}).get("ticket") or secrets.token_hex(8)
        new.metadata.annotations = (new.metadata.annotations or {}) | {"ticket": kept}

    async def only_grow(old, new, request):
        if old and new.spec.replicas < old.spec.replicas:
            raise Deny("an App cannot shrink")

    async def act(app, ctx):
        ticket = app.metadata.annotations["ticket"]
        await ctx.apply(config(app.metadata.name, ticket=ticket, n=app.spec.replicas), owner=app)

    return operator(act, Webhooks(Mutator(App, stamp), Validator(App, only_grow)), owns=[ConfigMap])


@case()
def ports_allocated_among_peers():
    async def act(app, ctx):
        peers = await ctx.list(App, ck.ListOptions(ck.ALL_NAMESPACES))
        keys = sorted(str(ck.Key.of(each)) for each in peers)
        port = 9000 + keys.index(str(ck.Key.of(app)))
        await ctx.apply(config(app.metadata.name, port=port, peers=keys), owner=app)
        shared = config("shared", purpose="serves every App")
        await ctx.apply(shared | {"metadata": {"name": "shared", "namespace": "default"}})

    return operator(act, owns=[ConfigMap])


@case()
def waits_on_its_clock_and_refuses_values():
    async def act(app, ctx):
        if app.spec.replicas == 0:
            raise ValueError("an App needs a replica")
        await ctx.apply(service(app.metadata.name), owner=app)

    async def cleanup(app, ctx):
        if ctx.now() < app.metadata.deletion_timestamp + timedelta(seconds=90):
            raise ck.NotReady("Draining", after=60)

    return operator(act, owns=[Service], cleanup=cleanup)
