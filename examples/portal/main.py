"""A portal for training runs: a FastAPI service with a manager inside its lifespan.

Any worker stores a request as a TrainingRun. The one that holds the Lease gives each run an
experiment in an outside tracker, and a Job once its team has room. The portal has no login, so keep
it inside the cluster.

    uvicorn examples.portal.main:application --factory --workers 2
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import aiohttp
import tenacity
from fastapi import FastAPI, HTTPException, Path

import controllerkit as ck
from controllerkit.kinds.batch.v1 import Job, JobSpec
from controllerkit.kinds.core.v1 import Container, PodSpec, PodTemplateSpec

TEAM = "ml.example.com/team"
JOBS_PER_TEAM = 2
NAME = r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"
Name = Annotated[str, Path(pattern=NAME)]
HANDLERS_RULE = {
    "apiGroups": ["ml.example.com"],
    "resources": ["trainingruns"],
    "verbs": ["create", "patch", "delete"],
}


class TrainingRunSpec(ck.Struct):
    team: Annotated[str, ck.Schema(pattern=NAME)]
    image: str


class TrainingRunStatus(ck.Struct):
    step: int | None = None
    outcome: str | None = None
    conditions: list[ck.Condition] = []


class TrainingRun(ck.Resource, api_version="ml.example.com/v1"):
    spec: Annotated[TrainingRunSpec, ck.Schema(rules=["self == oldSelf"])]
    status: TrainingRunStatus | None = None


@dataclass
class Tracker:
    """An experiment is named by its run's UID, so no crash or retry can make a second one."""

    url: str

    async def step_of(self, run: TrainingRun) -> int:
        """How far the training has come. This makes the experiment if it is missing."""
        found = await self._call("GET", run) or await self._call("PUT", run)
        return int(found["step"])

    async def forget(self, run: TrainingRun, ctx: ck.Context) -> None:
        await self._call("DELETE", run)

    async def _call(self, method: str, run: TrainingRun) -> Any:
        url = f"{self.url}/experiments/{run.metadata.uid}"
        async with aiohttp.request(method, url, timeout=aiohttp.ClientTimeout(10)) as reply:
            if reply.status == 404 and method != "PUT":
                return None
            if reply.status == 429:
                raise ck.NotReady("Throttled", "the tracker asks for fewer calls", after=5)
            reply.raise_for_status()
            return await reply.json()


def job_for(run: TrainingRun) -> Job:
    pod = PodSpec(
        containers=[Container(name="train", image=run.spec.image)], restart_policy="Never"
    )
    return Job(
        metadata=ck.ObjectMeta(name=ck.child_name(run, "train"), labels={TEAM: run.spec.team}),
        spec=JobSpec(template=PodTemplateSpec(spec=pod)),
    )


def outcome_of(job: Job) -> str | None:
    conditions = (job.status and job.status.conditions) or ()
    ends = (c.type for c in conditions if c.type in ("Complete", "Failed") and c.status == "True")
    return next(ends, None)


def manager(tracker_url: str | None = None, **overrides: Any) -> ck.Manager:
    tracker = Tracker(tracker_url or os.environ.get("TRACKER_URL", "http://tracker"))

    async def reconcile(key: ck.Key, ctx: ck.Context) -> None:
        if (run := await ctx.get(TrainingRun, key)) is None:
            return
        async with ctx.status(run, condition="Finished") as status:
            if status.outcome is not None:
                return
            # `group_by` runs one key of a team at a time, so this count holds until the create.
            team = ck.ListOptions(key.namespace, labels={TEAM: run.spec.team})
            active = [each for each in await ctx.list(Job, team) if outcome_of(each) is None]
            started = await ctx.get(Job, ck.child_name(run, "train"))
            if started is None and len(active) >= JOBS_PER_TEAM:
                raise ck.NotReady("Queued", f"the team has {len(active)} Jobs running")
            status.step = await tracker.step_of(run)
            status.outcome = outcome_of(await ctx.create_if_missing(job_for(run), owner=run))
            if status.outcome is None:
                raise ck.NotReady("Training", after=10)  # Only polling shows the tracker's news.

    controller = ck.Controller(
        TrainingRun,
        reconcile,
        owns=[Job],
        finalizer=ck.Finalizer("ml.example.com/experiment", tracker.forget),
        group_by=lambda run: run.spec.team,
        rate=ck.Rate(10, burst=20),  # A reconcile calls the tracker at most twice.
        rbac=[HANDLERS_RULE],
    )
    settings: dict[str, Any] = {"name": "portal", "lease": ck.Lease("portal")}
    return ck.Manager(controller, crds=[TrainingRun], **settings | overrides)


def is_passing(error: BaseException) -> bool:
    """An API server that has just started may also refuse a caller, or not know a kind yet."""
    if isinstance(error, ck.ApiError) and error.status >= 500:
        return True
    return isinstance(error, ck.Unreachable | ck.Forbidden | ck.KindNotServed)


# Each handler is safe to repeat, so a request can wait out a restart of the API server.
patiently = tenacity.retry(
    retry=tenacity.retry_if_exception(is_passing),
    wait=tenacity.wait_random_exponential(0.1, max=2),
    stop=tenacity.stop_after_delay(60),
    reraise=True,
)


def application(**overrides: Any) -> FastAPI:
    kube = manager(**overrides)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with kube:  # Requests are served only once the caches are synced.
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/operator", kube.asgi())

    @app.put("/runs/{name}")
    @patiently
    async def submit(name: Name, spec: TrainingRunSpec) -> TrainingRun:
        run = TrainingRun(metadata=ck.ObjectMeta(name=name), spec=spec)
        try:
            return await kube.client.unfenced().apply(run)
        except (ck.Invalid, ck.FieldConflict) as error:
            raise HTTPException(422, str(error)) from None

    @app.get("/runs/{name}")
    @patiently
    async def show(name: Name) -> TrainingRun:
        # The other worker may have stored it a moment ago, so a miss asks the server.
        run = await kube.get(TrainingRun, name) or await kube.client.get(TrainingRun, name)
        if run is None:
            raise HTTPException(404)
        return run

    @app.delete("/runs/{name}", status_code=202)
    @patiently
    async def cancel(name: Name) -> None:
        await kube.client.unfenced().delete(TrainingRun, name)

    @app.get("/worker")
    async def worker() -> dict[str, int | bool]:
        return {"pid": os.getpid(), "leader": kube.is_leader}

    return app
