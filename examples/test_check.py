"""`check` finds nothing in the examples. It cannot run those that need a second cluster."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import controllerkit as ck
from controllerkit.testing import ControlPlane, check

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def passes():
    with ControlPlane() as plane:

        async def run(example, *steps, **options):
            operator = HERE / example / "main.py"
            report = await check(operator, *steps, control_plane=plane, **options)
            assert not report.stopped
            assert not [note for note in report.notes if "still waits" in note]

        yield run


def made(api_version, kind, name, metadata=(), **content):
    metadata = {"name": name, **dict(metadata)}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **content}


async def test_labeler(passes):
    def team(name):
        return made("v1", "Namespace", "shop", {"labels": {"example.com/team": name}})

    deployment = ck.load_yaml(HERE / "variants" / "shop.yaml")[0]
    deployment["metadata"]["namespace"] = "shop"
    await passes("labeler", [team("red"), deployment], team("blue"))


async def test_webapp(passes):
    await passes("webapp", HERE / "webapp" / "create.yaml", HERE / "webapp" / "scale.yaml")


async def test_database(passes, tmp_path, monkeypatch):
    def database(**spec):
        return made("databases.example.com/v1", "Database", "orders", spec=spec)

    monkeypatch.setenv("DATABASE_DIR", str(tmp_path))
    steps = database(), database(cacheSize="2Gi")
    await passes("database", *steps, probe=lambda: os.listdir(tmp_path))


async def test_backup(passes, tmp_path, monkeypatch):
    for folder in ("copies", "default", "default2"):
        (tmp_path / folder).mkdir()
    for namespace in ("default", "default2"):
        with closing(sqlite3.connect(tmp_path / namespace / "orders")) as database:
            database.execute("CREATE TABLE orders (id)")
    monkeypatch.setenv("DATABASE_DIR", str(tmp_path))
    monkeypatch.setenv("BACKUP_DIR", str(tmp_path / "copies"))
    backup = made("storage.example.com/v1", "Backup", "nightly", spec={"database": "orders"})
    await passes("backup", backup, probe=lambda: os.listdir(tmp_path / "copies"))


async def test_cronjob(passes):
    spec = {"schedule": "* * * * *", "image": "busybox"}
    await passes("cronjob", made("batch.example.com/v1", "CronJob", "report", spec=spec))


async def test_replicator(passes):
    def source(to, token):
        marks = {
            "labels": {"replicator.example.com/role": "source"},
            "annotations": {"replicator.example.com/to": to},
        }
        return made("v1", "Secret", "registry", marks, stringData={"token": token})

    consent = {"labels": {"from.replicator.example.com/default": "accept"}}
    willing = [made("v1", "Namespace", name, consent) for name in ("store", "blog")]
    await passes("replicator", [*willing, source("store,blog", "first")], source("blog", "second"))


async def test_gitops(passes, tmp_path, monkeypatch):
    for folder, names in {"old": ["a", "b"], "new": ["b", "c"]}.items():
        (tmp_path / folder).mkdir()
        for name in names:
            manifest = made("v1", "ConfigMap", name, data={"from": folder})
            (tmp_path / folder / f"{name}.json").write_text(json.dumps(manifest))
    monkeypatch.setenv("BUNDLE_DIR", str(tmp_path))
    steps = [
        made("gitops.example.com/v1", "Bundle", "site", spec={"folder": folder})
        for folder in ("old", "new")
    ]
    await passes("gitops", *steps)


async def test_sync(passes, tmp_path, monkeypatch):
    def files():
        return [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.json")]

    monkeypatch.setenv("SYNC_DIR", str(tmp_path))
    sync = made("sync.example.com/v1", "Sync", "all", spec={"kinds": ["v1/ConfigMap"]})
    await passes("sync", [sync, made("v1", "ConfigMap", "notes")], probe=files)


async def test_portal(passes, monkeypatch):
    experiments = set()

    async def answer(request):
        if request.method == "PUT":
            experiments.add(request.match_info["uid"])
        elif request.match_info["uid"] not in experiments:
            raise web.HTTPNotFound
        elif request.method == "DELETE":
            experiments.remove(request.match_info["uid"])
        return web.json_response({"step": 1})

    tracker = web.Application()
    tracker.router.add_route("*", "/experiments/{uid}", answer)
    run = made("ml.example.com/v1", "TrainingRun", "first", spec={"team": "red", "image": "torch"})
    async with TestServer(tracker) as server:
        monkeypatch.setenv("TRACKER_URL", str(server.make_url("")))
        await passes("portal", run, probe=lambda: experiments)
