"""Small operators with one bug each, of the kinds that Sieve and Acto have found in real ones.

Each function gives a manager: with `bug` the faulty one, and otherwise its mended twin.
"""

import secrets
from contextlib import suppress
from typing import NamedTuple

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.batch.v1 import Job
from controllerkit.kinds.core.v1 import ConfigMap, Secret, Service
from controllerkit.kinds.rbac.v1 import ClusterRoleBinding
from tests.check.parts import (
    App,
    app,
    binding,
    config,
    deployment,
    job,
    named,
    operator,
    secret,
    service,
)


class Case(NamedTuple):
    make: object
    disturbance: str
    shows: str
    steps: tuple
    probe: object


CASES = {}
BUCKETS = {}


def case(disturbance, shows, *steps, probe=None):
    def register(make):
        CASES[make.__name__] = Case(make, disturbance, shows, steps or (app(),), probe)
        return make

    return register


@case("crash", "Job demo-seed is missing")
def two_writes_behind_one_test(bug):
    async def act(app, ctx):
        name = app.metadata.name
        if bug and await ctx.get(ConfigMap, name):
            return
        await ctx.create_if_missing(config(name), owner=app)
        await ctx.create_if_missing(job(f"{name}-seed"), owner=app)

    return operator(act, owns=[ConfigMap])


@case("crash", "Secret demo-url: data.url no longer agrees with Secret demo: data.login")
def one_password_generated_for_two_secrets(bug):
    async def act(app, ctx):
        name, password = app.metadata.name, secrets.token_hex(12)
        stored = await ctx.create_if_missing(secret(name, login=f"a:{password}!"), owner=app)
        if not bug:
            password = ck.from_dict(Secret, stored).data["login"].decode()[2:-1]
        await ctx.create_if_missing(secret(f"{name}-url", url=f"db://a:{password}@db"), owner=app)

    return operator(act, owns=[Secret])


@case("unsent", "The outside state: (number of entries) is 2, not 1", probe=lambda: BUCKETS)
def bucket_known_only_by_the_status(bug):
    async def act(app, ctx):
        async with ctx.status(app) as status:
            tagged = [name for name, uid in BUCKETS.items() if uid == app.metadata.uid]
            if "bucket" not in status.notes:
                name = secrets.token_hex(8) if bug or not tagged else tagged[0]
                BUCKETS[name], status.notes["bucket"] = app.metadata.uid, name

    async def cleanup(app, ctx):
        for name in [name for name, uid in BUCKETS.items() if uid == app.metadata.uid]:
            del BUCKETS[name]

    return operator(act, cleanup=cleanup)


@case("lost", "Job demo-* exists 2 times, not 1")
def generated_name_created_again(bug):
    async def act(app, ctx):
        name, backup = app.metadata.name, job("backup")
        async with ctx.status(app) as status:
            mine = ck.ListOptions(app.metadata.namespace, labels={"of": app.metadata.uid})
            if "job" not in status.notes:
                made = [] if bug else await ctx.client.list("batch/v1/Job", mine)
                owner = {"apiVersion": App.api_version, "kind": "App", "name": name}
                backup["metadata"] = {
                    "namespace": app.metadata.namespace,
                    "generateName": f"{name}-",
                    "labels": {"of": app.metadata.uid},
                    "ownerReferences": [owner | {"uid": app.metadata.uid}],
                }
                backup = made[0] if made else await ctx.client.create(backup)
                status.notes["job"] = backup["metadata"]["name"]

    return operator(act)


@case("lost", "keeps failing: cannot configure it")
def every_error_taken_for_permanent(bug):
    hopeless = ck.Error if bug else ck.Invalid

    async def act(app, ctx):
        account = named("v1", "ServiceAccount", "shared")
        account["metadata"]["namespace"] = "kube-public"
        try:
            with suppress(ck.AlreadyExists):
                await ctx.client.create(account)
        except hopeless:
            raise ck.PermanentError("cannot configure it") from None

    return operator(act)


@case("downtime", "ClusterRoleBinding default.demo should not exist")
def cleanup_without_a_finalizer(bug):
    async def reconcile(key, ctx):
        name = f"{key.namespace}.{key.name}"
        if await ctx.get(App, key):
            await ctx.apply(binding(name, key.namespace))
        else:
            await ctx.client.delete(ClusterRoleBinding, name)

    async def cleanup(app, ctx):
        await ctx.client.delete(ClusterRoleBinding, f"{app.metadata.namespace}.{app.metadata.name}")

    finalizer = None if bug else ck.Finalizer("check.example.com/cleanup", cleanup)
    controller = ck.Controller(App, reconcile, finalizer=finalizer)
    return ck.Manager(controller, name="sample", crds=[App])


@case("unseen", "ConfigMap demo-v1: data.replicas", app(), app(replicas=2), app(replicas=3))
def only_the_previous_revision_removed(bug):
    async def act(app, ctx):
        name, generation = app.metadata.name, app.metadata.generation
        await ctx.apply(config(f"{name}-v{generation}", replicas=app.spec.replicas), owner=app)
        if bug:
            previous = ck.Key(app.metadata.namespace, f"{name}-v{generation - 1}")
            await ctx.client.delete(ConfigMap, previous)
        else:
            await ctx.prune(app)

    return operator(act, owns=[ConfigMap])


@case("stale", 'ConfigMap demo: data.tls is "False", not "True"', [secret("tls", a="b"), app()])
def decided_once_from_a_cache_miss(bug):
    async def act(app, ctx):
        wanted = config(app.metadata.name, tls=bool(await ctx.get(Secret, "tls")))
        await (ctx.create_if_missing if bug else ctx.apply)(wanted, owner=app)

    return operator(act, owns=[ConfigMap], reads=[Secret])


@case("recreate", "Job demo is missing")
def remembered_by_name(bug):
    seeded = set()

    async def act(app, ctx):
        if (known_as := ck.Key.of(app) if bug else app.metadata.uid) not in seeded:
            await ctx.create_if_missing(job(app.metadata.name), owner=app)
            seeded.add(known_as)

    return operator(act, owns=[Job])


@case("restart", "Secret demo: data.password differs")
def password_kept_in_memory(bug):
    passwords = {}

    async def act(app, ctx):
        password = passwords.setdefault(app.metadata.uid, secrets.token_hex(12))
        write = ctx.apply if bug else ctx.create_if_missing
        await write(secret(app.metadata.name, password=password), owner=app)

    return operator(act, owns=[Secret])


@case("restart", 'status.conditions[Ready].status is "True", not "False"')
def readiness_read_without_a_watch(bug):
    async def act(app, ctx):
        async with ctx.status(app, condition="Ready"):
            wanted = job(app.metadata.name)
            wanted["metadata"]["namespace"] = app.metadata.namespace
            made = await (ctx.client.apply(wanted) if bug else ctx.apply(wanted, owner=app))
            ctx.require_ready(made)

    return operator(act, owns=[] if bug else [Job])


@case("process", "Deployment demo: spec.template.spec.containers[main].args")
def arguments_in_the_order_of_a_set(bug):
    async def act(app, ctx):
        flags = {"--fast", "--safe", "--quiet", "--small"}
        args = list(flags) if bug else sorted(flags)
        await ctx.apply(deployment(app.metadata.name, args=args), owner=app)

    return operator(act, owns=[Deployment])


@case("remove", "Service demo is missing")
def skipped_once_the_generation_is_observed(bug):
    async def act(app, ctx):
        if bug and app.status and app.status.observed_generation == app.metadata.generation:
            return
        async with ctx.status(app, condition="Ready"):
            await ctx.apply(service(app.metadata.name), owner=app)

    return operator(act, owns=[Service])


@case("edit", 'containers[main].image is "nginx-edited", not "nginx"')
def only_some_fields_compared(bug):
    async def act(app, ctx):
        live = await ctx.get(Deployment, app.metadata.name)
        if not (bug and live and live.spec.replicas == app.spec.replicas):
            await ctx.apply(deployment(app.metadata.name, app.spec.replicas), owner=app)

    return operator(act, owns=[Deployment])


@case("direct", "Service demo should not exist", app(expose=True), app())
def child_of_a_disabled_feature_left(bug):
    async def act(app, ctx):
        if app.spec.expose:
            await ctx.apply(service(app.metadata.name), owner=app)
        if not bug:
            await ctx.prune(app)

    return operator(act, owns=[Service])


@case("direct", 'data.replicas is "1", not "2"', app(), app(replicas=2))
def configuration_never_updated(bug):
    async def act(app, ctx):
        write = ctx.create_if_missing if bug else ctx.apply
        await write(config(app.metadata.name, replicas=app.spec.replicas), owner=app)

    return operator(act, owns=[ConfigMap])


@case("namespace", 'subjects[app].namespace is "default2", not "default"')
def cluster_wide_name_without_the_namespace(bug):
    def name_for(app):
        return app.metadata.name if bug else f"{app.metadata.namespace}.{app.metadata.name}"

    async def act(app, ctx):
        await ctx.client.apply(binding(name_for(app), app.metadata.namespace), force=True)

    async def cleanup(app, ctx):
        await ctx.client.delete(ClusterRoleBinding, name_for(app))

    watch = ck.Watch(ClusterRoleBinding, lambda b: b.subjects and key_of_binding(b))
    return operator(act, cleanup=cleanup, watches=[] if bug else [watch])


def key_of_binding(made):
    namespace, _, name = made.metadata.name.partition(".")
    return ck.Key(namespace, name) if name else None


@case("name", "app default/demo2 keeps failing")
def one_name_for_every_child(bug):
    async def act(app, ctx):
        await ctx.apply(config("settings" if bug else app.metadata.name, a=1), owner=app)

    return operator(act, owns=[ConfigMap])


@case("name", "Deployment demo and Deployment demo2 select the same Pods")
def one_selector_for_every_workload(bug):
    async def act(app, ctx):
        await ctx.apply(deployment(app.metadata.name, label="web" if bug else None), owner=app)

    return operator(act, owns=[Deployment])


@case("delete", "ConfigMap demo is left behind")
def child_without_an_owner(bug):
    async def act(app, ctx):
        await ctx.apply(config(app.metadata.name, a=1), owner=None if bug else app)

    return operator(act, owns=[ConfigMap])


@case("delete:inputs", "App demo is never deleted", [secret("login", a="b"), app()])
def cleanup_that_needs_an_input(bug):
    async def act(app, ctx):
        await ctx.require(Secret, "login")

    async def cleanup(app, ctx):
        await (ctx.require if bug else ctx.get)(Secret, "login")

    return operator(act, cleanup=cleanup, reads=[Secret])


@case("vary", "crashes: ZeroDivisionError")
def divided_by_the_replicas(bug):
    async def act(app, ctx):
        share = 1024 // (app.spec.replicas if bug else max(app.spec.replicas, 1))
        await ctx.apply(config(app.metadata.name, memory=share), owner=app)

    return operator(act, owns=[ConfigMap])


@case("vary", 'status.notes.url is "http://demo", and should not be there')
def status_never_cleared(bug):
    async def act(app, ctx):
        async with ctx.status(app) as status:
            if app.spec.expose:
                status.notes["url"] = f"http://{app.metadata.name}"
            elif not bug:
                status.notes.pop("url", None)

    return operator(act)


# Only an operator that is given by its name can be started in a new process.
def set_order_with_its_bug():
    return arguments_in_the_order_of_a_set(True)


def set_order_mended():
    return arguments_in_the_order_of_a_set(False)
