"""Each example's reconcile, on a real API server and in `rehearse`: the writes must be the same."""

import contextlib
import re
import secrets
import sqlite3
from datetime import UTC, datetime, timedelta
from itertools import groupby
from pprint import pformat

import pytest

import controllerkit as ck
from controllerkit.apply import SET_LABEL
from controllerkit.controller import current_run, reporting, wrapping_runs
from controllerkit.kinds.apps.v1 import Deployment, StatefulSet
from controllerkit.kinds.batch.v1 import Job
from controllerkit.kinds.core.v1 import ConfigMap, Namespace, Secret, Service
from controllerkit.manager import snapshot_of
from controllerkit.testing import eventually, install, register_webhooks, rehearse
from examples.backup import main as backups
from examples.cronjob import main as cronjob
from examples.database import main as database
from examples.fleet import main as fleet
from examples.gitops import main as gitops
from examples.labeler import main as labeler
from examples.portal import main as portal
from examples.providers import main as providers
from examples.replicator import main as replicator
from examples.sync import main as sync
from examples.webapp import main as webapp

UID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@pytest.fixture
async def client(own_control_plane):
    """Kubernetes' own controllers do not run here, so nothing else changes the objects."""
    name = f"rehearsal-{secrets.token_hex(4)}"
    async with own_control_plane.client(namespace=name) as client:
        await client.create(Namespace(metadata=ck.ObjectMeta(name=name)))
        yield client


def named(name, **more):
    return ck.ObjectMeta(name=name, **more)


def stable(value):
    """Versions, new UIDs and the times of conditions differ by their nature."""
    if isinstance(value, dict):
        skipped = ("resourceVersion", "lastTransitionTime")
        return {name: stable(inner) for name, inner in value.items() if name not in skipped}
    if isinstance(value, str):
        return value if "\n" not in value else UID.sub("", value)  # In the record of a set.
    return [stable(each) for each in value] if isinstance(value, list) else value


def in_set(write):
    return SET_LABEL in (write[4] or {}).get("metadata", {}).get("labels", ())


def summary(report):
    writes = [each.write for each in report.writes]
    sent = [(w.verb, w.resource.gvk, w.key, w.subresource, stable(w.body)) for w in writes]
    # A set sends the objects of one phase at once, so their replies come in any order.
    sent = [w for many, ws in groupby(sent, in_set) for w in (sorted(ws, key=str) if many else ws)]
    return sent, report.result, str(report.waiting), repr(report.error)


async def both_ways(client, factory, obj, *kinds, ahead=0, namespaces=()):
    """Rehearse on what the server holds, run for real, compare, and name the writes."""
    key, now, reports = ck.Key.of(obj), datetime.now(UTC) + timedelta(seconds=ahead), []
    namespaces = [client.namespace, *namespaces]
    settings = {"client": client, "namespaces": namespaces, "lease": None}
    settings |= {"http": None, "metrics": None}
    given = [
        each
        for kind in (type(obj), *kinds)
        for each in await client.list(kind)
        if each.metadata.namespace in ("", *namespaces)
    ]
    with wrapping_runs(reporting(reports.append)):
        await rehearse(factory(**settings), key, given=given, now=now)

    manager = factory(**settings)
    [controller] = [each for each in manager.runnables if isinstance(each, ck.Controller)]

    def once(call):
        reported = reporting(reports.append)(call)

        async def first_run_only(other):
            ours = current_run.get().keys.name == controller.name
            return await reported(key) if ours and other == key and len(reports) == 1 else None

        return first_run_only

    controller.enqueue(key)
    snapshot_of(manager).clock.hold_at(now)
    with wrapping_runs(once):
        async with contextlib.AsyncExitStack() as stack:
            if factory is cronjob.manager:
                await stack.enter_async_context(register_webhooks(client, manager))
            await stack.enter_async_context(manager)
            await eventually(lambda: len(reports) == 2)
    rehearsed, real = map(summary, reports)
    assert pformat(rehearsed).splitlines() == pformat(real).splitlines()
    assert reports[1].error is None
    return [f"{verb} {subresource or gvk.kind}" for verb, gvk, _, subresource, _ in real[0]]


async def test_webapp(client):
    await install(client, webapp.WebApp)
    spec = webapp.WebAppSpec(image="shop:1", secret_name="keys", port=8000)
    app = await client.create(webapp.WebApp(metadata=named("shop"), spec=spec))

    def run():
        return both_ways(client, webapp.manager, app, Secret, Deployment, Service)

    assert await run() == ["patch status"]
    await client.create(Secret(metadata=named("keys"), data={"TOKEN": b"one"}))
    assert await run() == ["apply Deployment", "apply Service", "patch status"]
    assert await run() == []
    await client.patch(webapp.WebApp, "shop", {"spec": {"port": None, "image": "shop:2"}})
    assert await run() == ["apply Deployment", "delete Service", "patch status"]


async def test_database(client, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_DIR", str(tmp_path))
    monkeypatch.setattr(database.secrets, "token_urlsafe", lambda size: "not random")
    await install(client, database.Database)
    orders = await client.create(database.Database(metadata=named("orders")))

    def run():
        return both_ways(client, database.manager, orders, Secret, StatefulSet)

    assert await run() == ["patch Database", "create Secret", "apply StatefulSet", "patch status"]
    await client.delete(database.Database, "orders")
    assert await run() == ["patch Database"]
    assert await client.get(database.Database, "orders") is None


async def a_deployment(client):
    app = webapp.WebApp(metadata=named("shop"), spec=webapp.WebAppSpec(image="a", secret_name="b"))
    return await client.create(webapp.deployment_for(app, Secret()))


async def test_labeler(client):
    await client.patch(Namespace, client.namespace, {"metadata": {"labels": {labeler.TEAM: "red"}}})
    deployment = await a_deployment(client)
    assert await both_ways(client, labeler.manager, deployment, Namespace) == ["patch Deployment"]


async def test_portal(client, monkeypatch):
    async def step_of(tracker, run):
        return 7

    monkeypatch.setattr(portal.Tracker, "step_of", step_of)
    await install(client, portal.TrainingRun)
    spec = portal.TrainingRunSpec(team="red", image="train:1")
    run = await client.create(portal.TrainingRun(metadata=named("first"), spec=spec))
    writes = await both_ways(client, portal.manager, run, portal.Job)
    assert writes == ["patch TrainingRun", "create Job", "patch status"]


async def test_replicator(client):
    other = f"{client.namespace}-to"
    consent = replicator.consent_to(client.namespace)
    await client.create(Namespace(metadata=named(other, labels=consent)))
    marks = {"labels": {replicator.ROLE: "source"}, "annotations": {replicator.TO: other}}
    source = await client.create(Secret(metadata=named("registry", **marks), data={"a": b"1"}))

    def run():
        return both_ways(
            client, replicator.manager, source, Namespace, ConfigMap, namespaces=[other]
        )

    assert "apply Secret" in await run()
    await client.patch(Secret, "registry", {"stringData": {"a": "2"}})
    assert await run() == ["apply Secret"]
    await client.delete(Secret, "registry")
    assert "delete Secret" in await run()


async def test_cronjob(client):
    await install(client, cronjob.CronJob)
    spec = cronjob.CronJobSpec(schedule=cronjob.Schedule(), image="report:1")
    cron = await client.create(cronjob.CronJob(metadata=named("report"), spec=spec))
    try:
        writes = await both_ways(client, cronjob.manager, cron, Job, ahead=120)
    finally:
        await client.delete(cronjob.CronJob, "report")
    assert (set(writes), writes[-1]) == ({"create Job", "patch status"}, "patch status")


async def test_sync(client, tmp_path, monkeypatch):
    monkeypatch.setenv("SYNC_DIR", str(tmp_path))
    await install(client, sync.Sync)
    spec = sync.SyncSpec(kinds=["v1/ConfigMap"])
    backup = await client.create(sync.Sync(metadata=named(client.namespace), spec=spec))
    assert await both_ways(client, sync.manager, backup) == ["patch status"]


async def test_gitops(client, tmp_path, monkeypatch):
    monkeypatch.setenv("BUNDLE_DIR", str(tmp_path))
    (tmp_path / "shop").mkdir()
    for name, kind in (("a", "ConfigMap"), ("b", "Secret")):
        text = f"{{apiVersion: v1, kind: {kind}, metadata: {{name: {name}}}}}"
        (tmp_path / "shop" / f"{name}.yaml").write_text(text)
    await install(client, gitops.Bundle)
    spec = gitops.BundleSpec(folder="shop")
    bundle = await client.create(gitops.Bundle(metadata=named("shop"), spec=spec))

    def run():
        return both_ways(client, gitops.manager, bundle, ConfigMap, Secret)

    assert {"apply ConfigMap", "apply Secret"} < set(await run())
    assert await run() == []
    (tmp_path / "shop" / "b.yaml").unlink()
    assert "delete Secret" in await run()
    await client.delete(gitops.Bundle, "shop")
    assert "delete ConfigMap" in await run()


async def test_backup(client, tmp_path, monkeypatch):
    for variable in ("DATABASE_DIR", "BACKUP_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    await install(client, backups.Backup)
    spec = backups.BackupSpec(database="shop.db")
    backup = await client.create(backups.Backup(metadata=named("nightly"), spec=spec))

    def run():
        return both_ways(client, backups.manager, backup)

    assert await run() == ["patch Backup", "patch status"]
    (tmp_path / client.namespace).mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / client.namespace / "shop.db")) as shop:
        # The lock keeps the real task from ending within the run, as a rehearsed one never does.
        shop.executescript("CREATE TABLE orders (item); BEGIN EXCLUSIVE")
        assert await run() == ["patch status"]
    await client.delete(backups.Backup, "nightly")
    assert await run() == ["patch Backup"]


async def test_fleet():
    policy = fleet.Policy(metadata=named("limits"), spec=fleet.PolicySpec(hard={}))
    with pytest.raises(NotImplementedError, match="cannot stand in for a fleet"):
        await rehearse(fleet.manager(), policy)


async def test_providers(client, tmp_path):
    def manager(**settings):
        return ck.Manager(providers.Fleet(tmp_path).controller, **settings)

    await install(client, providers.Provider)
    spec = providers.ProviderSpec(server="https://127.0.0.1:1", secret_name="none", kinds=["pods"])
    provider = await client.create(providers.Provider(metadata=named("eu"), spec=spec))
    assert await both_ways(client, manager, provider, Secret) == ["patch status"]
