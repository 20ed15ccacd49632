"""Runs a Job on a schedule. Its kind has two versions, and old manifests keep working."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import controllerkit as ck
from controllerkit.admission import Converter, Deny, Request, Validator, Webhooks
from controllerkit.kinds.batch.v1 import Job, JobSpec
from controllerkit.kinds.core.v1 import Container, PodSpec, PodTemplateSpec

LATEST_START = timedelta(minutes=10)  # A run that was missed by more is skipped.
SHORT_NAME = ck.Schema(rules=["size(self.metadata.name) <= 52"])  # Jobs add their time to it.

# The patterns let the server store only what the converters below can take.
Line = Annotated[str, ck.Schema(pattern=r"^[-*/,0-9]+( [-*/,0-9]+){4}$")]
Field = Annotated[str, ck.Schema(pattern=r"^[-*/,0-9]+$")]


class CronJobStatus(ck.Struct):
    last_schedule_time: datetime | None = None


class CronJobSpecV1(ck.Struct):
    schedule: Line
    image: str
    suspend: bool = False


class CronJobV1(
    ck.Resource,
    api_version="batch.example.com/v1",
    kind="CronJob",
    deprecated="batch.example.com/v1 CronJob is deprecated; use v2",
    schema=SHORT_NAME,
):
    spec: CronJobSpecV1
    status: CronJobStatus | None = None


class Schedule(ck.Struct):
    minute: Field = "*"
    hour: Field = "*"
    day_of_month: Field = "*"
    month: Field = "*"
    day_of_week: Field = "*"


class CronJobSpec(ck.Struct):
    schedule: Schedule
    time_zone: str | None = None  # v1 cannot express this, and a v1 client does not erase it.
    image: str
    suspend: bool = False


class CronJob(ck.Resource, api_version="batch.example.com/v2", schema=SHORT_NAME):
    spec: CronJobSpec
    status: CronJobStatus | None = None


def v1_to_v2(old: CronJobV1) -> CronJob:
    minute, hour, day, month, weekday = old.spec.schedule.split()
    schedule = Schedule(
        minute=minute, hour=hour, day_of_month=day, month=month, day_of_week=weekday
    )
    spec = CronJobSpec(schedule=schedule, image=old.spec.image, suspend=old.spec.suspend)
    return CronJob(spec=spec, status=old.status)


def v2_to_v1(new: CronJob) -> CronJobV1:
    at = new.spec.schedule
    line = f"{at.minute} {at.hour} {at.day_of_month} {at.month} {at.day_of_week}"
    spec = CronJobSpecV1(schedule=line, image=new.spec.image, suspend=new.spec.suspend)
    return CronJobV1(spec=spec, status=new.status)


def numbers(field: str, low: int, high: int) -> list[int]:
    """What a field such as `1-5`, `*/15` or `0,30` stands for."""
    found: set[int] = set()
    for part in field.split(","):
        span, _, step = part.partition("/")
        first, _, last = (f"{low}-{high}" if span == "*" else span).partition("-")
        start, end = int(first), int(last or (high if step else first))
        if not (low <= start <= end <= high and int(step or 1) > 0):
            raise ValueError(f'"{part}" is not within {low}-{high}')
        found.update(range(start, end + 1, int(step or 1)))
    return sorted(found)


def times(spec: CronJobSpec, after: datetime) -> Iterator[datetime]:
    """The scheduled moments that follow `after`, for the next eight years."""
    at, zone = spec.schedule, ZoneInfo(spec.time_zone) if spec.time_zone else UTC
    minutes, hours = numbers(at.minute, 0, 59), numbers(at.hour, 0, 23)
    days, months = numbers(at.day_of_month, 1, 31), numbers(at.month, 1, 12)
    weekdays = {day % 7 for day in numbers(at.day_of_week, 0, 7)}
    # As in cron, two restricted day fields are alternatives.
    matches = all if "*" in at.day_of_month + at.day_of_week else any
    for offset in range(8 * 366):
        day = after.astimezone(zone).date() + timedelta(days=offset)
        if day.month in months and matches((day.day in days, day.isoweekday() % 7 in weekdays)):
            moments = (datetime.combine(day, time(h, m), zone) for h in hours for m in minutes)
            yield from sorted(x for each in moments if (x := each.astimezone(UTC)) > after)


async def check(old: CronJob | None, new: CronJob, request: Request) -> None:
    """The server converts a v1 request first, so one validator serves both versions."""
    try:
        if next(times(new.spec, datetime.now(UTC)), None) is None:
            raise Deny("this schedule never comes round")
    except (ValueError, ZoneInfoNotFoundError) as error:
        raise Deny(f"the schedule or its time zone is wrong: {error}") from None


def job_for(cron: CronJob, moment: datetime) -> Job:
    pod = PodSpec(containers=[Container(name="job", image=cron.spec.image)], restart_policy="Never")
    return Job(
        # The name makes sure that one moment never gets two Jobs.
        metadata=ck.ObjectMeta(name=f"{cron.metadata.name}-{int(moment.timestamp()) // 60}"),
        spec=JobSpec(template=PodTemplateSpec(spec=pod), ttl_seconds_after_finished=3600),
    )


async def reconcile(key: ck.Key, ctx: ck.Context) -> ck.Requeue | None:
    cron, now = await ctx.get(CronJob, key), ctx.now()
    if cron is None or cron.spec.suspend or cron.metadata.deletion_timestamp:
        return None
    async with ctx.status(cron) as status:
        since = status.last_schedule_time or cron.metadata.creation_timestamp or now
        for moment in times(cron.spec, max(since, now - LATEST_START)):
            if moment > now:
                return ck.Requeue(at=moment)
            await ctx.create_if_missing(job_for(cron, moment), owner=cron)
            status.last_schedule_time = moment
    return None


def manager(**overrides: Any) -> ck.Manager:
    converter = Converter(CronJobV1, CronJob, up=v1_to_v2, down=v2_to_v1)
    webhooks = Webhooks(converter, Validator(CronJob, check))
    settings: dict[str, Any] = {
        "name": "cronjob-operator",
        "lease": ck.Lease("cronjob-operator"),
        "http": os.environ.get("HTTP_ADDRESS", ":8080"),
        "metrics": os.environ.get("METRICS_ADDRESS", ":8443"),
    }
    return ck.Manager(
        ck.Controller(CronJob, reconcile, owns=[Job], side_effects=False),
        webhooks,
        crds=[CronJob],
        **settings | overrides,
    )
