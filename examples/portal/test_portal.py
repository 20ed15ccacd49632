"""The portal under real uvicorn with two workers, and with only its generated RBAC."""

import asyncio
import itertools
import json
import os
import signal
import socket
import sys
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import httpx
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import controllerkit as ck
from controllerkit.kinds.batch.v1 import Job
from controllerkit.testing import ControlPlane, eventually, install
from examples.portal import main
from examples.portal.main import JOBS_PER_TEAM, TEAM, TrainingRun, outcome_of

LEASE = "coordination.k8s.io/v1/Lease"
NOW = "2030-01-01T00:00:00Z"


async def complete(client, job):
    """Kubernetes 1.30 refuses `SuccessCriteriaMet`, and later versions demand it."""
    is_old = json.loads(await client.raw.request("GET", "/version"))["minor"] == "30"
    types = ["Complete"] if is_old else ["SuccessCriteriaMet", "Complete"]
    conditions = [{"type": name, "status": "True"} for name in types]
    status = {"startTime": NOW, "completionTime": NOW, "conditions": conditions}
    await client.patch(Job, job, {"status": status}, subresource="status")


def application():
    """What uvicorn's workers run. The short Lease keeps takeovers quick."""
    return main.application(
        lease=ck.Lease("portal", duration=3, renew_deadline=2.5, retry_period=0.3)
    )


class MockTracker:
    """Counts how often each experiment was made. `on_call` runs before a call's reply."""

    def __init__(self):
        self.experiments, self.made, self.on_call = {}, Counter(), lambda method: None
        self.app = web.Application()
        self.app.router.add_route("*", "/experiments/{uid}", self.handle)

    async def handle(self, request):
        uid = request.match_info["uid"]
        if request.method == "PUT" and uid not in self.experiments:
            self.experiments[uid] = {"step": 7}
            self.made[uid] += 1
        found = (self.experiments.pop if request.method == "DELETE" else self.experiments.get)(
            uid, None
        )
        self.on_call(request.method)
        return web.json_response(found, status=200 if found else 404)


@pytest.fixture
async def tracker():
    mock = MockTracker()
    async with TestServer(mock.app) as server:
        mock.url = str(server.make_url("")).rstrip("/")
        yield mock


@pytest.fixture
async def plane():
    async with ControlPlane() as plane:
        async with plane.client() as client:
            await install(client, TrainingRun)
        yield plane


@asynccontextmanager
async def uvicorn(plane, tracker):
    """Yield its URL."""
    user = await plane.grant(main.manager(), namespace="default")
    kubeconfig = plane.kubeconfig_for(user, namespace="default")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "uvicorn", "examples.portal.test_portal:application"],
            *["--factory", "--workers", "2", "--fd", str(listener.fileno()), "--no-access-log"],
            *["--timeout-keep-alive", "600", "--timeout-worker-healthcheck", "60"],
            env=os.environ | {"KUBECONFIG": str(kubeconfig), "TRACKER_URL": tracker.url},
            cwd=Path(__file__).parents[2],
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


@asynccontextmanager
async def both_workers(url):
    """Yield a session for each worker's process ID, whose one connection leads to that worker."""
    sessions = {}

    async def connect():
        session = aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(limit=1, keepalive_timeout=600),
            raise_for_status=True,
        )
        if (
            sessions.setdefault((await ask(session, "GET", "/worker"))["pid"], session)
            is not session
        ):
            await session.close()

    async def reach_both():
        await asyncio.gather(*(connect() for _ in range(8)))  # A lone call goes to the same one.
        return len(sessions) == 2

    try:
        await eventually(reach_both, timeout=90)
        yield sessions
    finally:
        for session in sessions.values():
            await session.close()


async def ask(session, method, path, **options):
    async with session.request(method, path, **options) as reply:
        return await reply.json(content_type=None)


async def leader_of(workers):
    async def find():
        states = [await ask(session, "GET", "/worker") for session in workers.values()]
        return next((state["pid"] for state in states if state["leader"]), None)

    return await eventually(find, timeout=90)


async def test_no_request_fails_on_either_worker(plane, tracker):
    numbers, done, rounds = itertools.count(), asyncio.Event(), Counter()
    spec = {"team": "red", "image": "train:1"}

    async def keep_asking(pid, session):
        while not done.is_set():
            path = f"/runs/steady-{pid}"
            assert (await ask(session, "PUT", path, json=spec | {"team": "blue"}))["spec"]
            assert (await ask(session, "GET", path))["spec"]["team"] == "blue"
            assert (await ask(session, "GET", "/worker"))["pid"] == pid
            rounds[pid] += 1
            await asyncio.sleep(0.05)

    async def both_serve_and_one_reconciles():
        before = rounds.copy()
        for session in workers.values():
            name = f"run-{next(numbers)}"
            run = await ask(session, "PUT", f"/runs/{name}", json=spec | {"team": name})
            uid = run["metadata"]["uid"]
            await eventually(lambda uid=uid: uid in tracker.experiments, timeout=60)
            await ask(session, "DELETE", f"/runs/{name}")
            await eventually(lambda uid=uid: uid not in tracker.experiments, timeout=60)
        await eventually(lambda: len(rounds - before) == 2, timeout=60)

    async with (
        uvicorn(plane, tracker) as url,
        both_workers(url) as workers,
        both_workers(url) as onlookers,
        plane.client() as admin,
        asyncio.TaskGroup() as tasks,
    ):
        for pid, session in workers.items():
            tasks.create_task(keep_asking(pid, session))
        await both_serve_and_one_reconciles()

        first = await leader_of(workers)
        holder = (await admin.get(LEASE, "portal"))["spec"]["holderIdentity"]
        psutil.Process(first).suspend()
        await ck.until(admin, LEASE, "portal", lambda x: x["spec"]["holderIdentity"] != holder)
        psutil.Process(first).resume()
        assert await leader_of(workers) != first
        await both_serve_and_one_reconciles()

        await admin.delete(LEASE, "portal")
        await both_serve_and_one_reconciles()

        await plane.stop_api_server()
        await eventually(lambda: no_one_leads(onlookers), timeout=60)
        await plane.start_api_server()
        await both_serve_and_one_reconciles()
        done.set()
    assert set(tracker.made.values()) == {1}


async def no_one_leads(workers):
    return not any([(await ask(each, "GET", "/worker"))["leader"] for each in workers.values()])


async def test_kills_make_no_experiment_twice_and_pass_no_limit(plane, tracker):
    most, names = Counter(), [f"{team}-{n}" for team in ("red", "blue") for n in range(4)]

    async def count_jobs():
        active = {}
        async for event in admin.watch(Job):
            metadata = event.object.metadata
            active[metadata.name] = None if outcome_of(event.object) else metadata.labels[TEAM]
            most.update(Counter(filter(None, active.values())) - most)
            die_at("Job")

    def die_at(point):
        if point in doomed:
            os.kill(doomed.pop(point), signal.SIGKILL)

    async def kill_the_leader_at(point, cause):
        async with both_workers(url) as workers:
            doomed[point] = await leader_of(workers)
        await cause()
        await eventually(lambda: not doomed, timeout=60)

    async def submit():
        for name in names:
            spec = main.TrainingRunSpec(team=name.partition("-")[0], image="train:1")
            await admin.create(TrainingRun(metadata=ck.ObjectMeta(name=name), spec=spec))

    async def finish_jobs():
        for job in await admin.list(Job):
            if outcome_of(job) is None:
                await complete(admin, job.metadata.name)
        return all(run.status and run.status.outcome for run in await admin.list(TrainingRun))

    async def delete():
        for name in names:
            await admin.delete(TrainingRun, name)

    async def is_all_gone():
        return not await admin.list(TrainingRun)

    doomed, tracker.on_call = {}, die_at
    async with uvicorn(plane, tracker) as url, plane.client() as admin:
        counting = asyncio.create_task(count_jobs())
        try:
            await kill_the_leader_at("PUT", submit)  # The experiment exists, and nobody knows.
            await eventually(lambda: most.total() >= 2 * JOBS_PER_TEAM, timeout=60)
            await kill_the_leader_at("Job", finish_jobs)  # Two runs of each team compete for room.
            await eventually(finish_jobs, timeout=60)
            assert {run.status.step for run in await admin.list(TrainingRun)} == {7}
            await kill_the_leader_at("DELETE", delete)
            await eventually(is_all_gone, timeout=60)
        finally:
            counting.cancel()
            with suppress(asyncio.CancelledError):
                await counting
    assert most == {"red": JOBS_PER_TEAM, "blue": JOBS_PER_TEAM}
    assert (list(tracker.made.values()), tracker.experiments) == ([1] * len(names), {})


async def test_bad_requests_are_refused(kube_client, kube_namespace, tracker):
    await install(kube_client, TrainingRun)
    app = main.application(tracker_url=tracker.url, client=kube_client, namespaces=[kube_namespace])
    spec = {"team": "red", "image": "train:1"}

    async def is_gone():
        return (await http.get("/runs/a")).status_code == 404

    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://portal") as http,
    ):
        assert (await http.get("/operator/readyz")).text == "ok\n"
        assert (await http.get("/runs/a")).status_code == 404
        assert (await http.put("/runs/No_Name", json=spec)).status_code == 422
        assert (await http.put("/runs/a", json=spec | {"team": "No Team"})).status_code == 422
        assert (await http.put("/runs/a", json=spec)).status_code == 200
        assert (await http.put("/runs/a", json=spec | {"team": "blue"})).status_code == 422
        assert (await http.delete("/runs/a")).status_code == 202
        await eventually(is_gone)
