from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest

import controllerkit as ck
from controllerkit.kinds.batch.v1 import Job
from controllerkit.testing import register_webhooks, settle, skip_ahead
from examples.cronjob.main import CronJob, CronJobSpecV1, CronJobV1, manager, times, v1_to_v2


def old_cron_job(schedule, name="report"):
    spec = CronJobSpecV1(schedule=schedule, image="report:1")
    return CronJobV1(metadata=ck.ObjectMeta(name=name), spec=spec)


@pytest.fixture
async def operator(control_plane, kube_client, kube_namespace):
    made = manager(namespaces=[kube_namespace], http=None, metrics=None)
    async with control_plane.client_for(made), register_webhooks(kube_client, made), made:
        yield made


@pytest.mark.parametrize(
    ("schedule", "zone", "expected"),
    [
        ("*/20 9 * * *", None, ["03-28 09:00", "03-28 09:20", "03-28 09:40"]),
        ("0 9 * * *", "Europe/Berlin", ["03-28 08:00", "03-29 07:00", "03-30 07:00"]),
        ("0 0 1 * 1", None, ["03-30 00:00", "04-01 00:00", "04-06 00:00"]),
    ],
)
def test_a_schedule_gives_its_moments(schedule, zone, expected):
    spec = v1_to_v2(old_cron_job(schedule)).spec
    spec.time_zone = zone
    moments = islice(times(spec, datetime(2026, 3, 28, tzinfo=UTC)), 3)
    assert [f"{each:%m-%d %H:%M}" for each in moments] == expected


async def test_an_every_minute_schedule_makes_three_jobs_in_three_minutes(operator, kube_client):
    await kube_client.create(old_cron_job("* * * * *"))
    # Real time passes too, so start well clear of the next minute.
    await skip_ahead(operator, 61 - datetime.now(UTC).second)
    before = len(await kube_client.list(Job, ck.ListOptions(kube_client.namespace)))
    await skip_ahead(operator, 180)
    assert len(await kube_client.list(Job, ck.ListOptions(kube_client.namespace))) == before + 3


async def test_each_missed_moment_gets_one_job(operator, kube_client):
    cron = old_cron_job("* * * * *")
    cron.spec.suspend = True
    await kube_client.create(cron)
    last = datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(minutes=3)
    status = {"status": {"lastScheduleTime": last}}
    await kube_client.patch(CronJobV1, "report", status, subresource="status")
    await kube_client.patch(CronJobV1, "report", {"spec": {"suspend": False}})
    await ck.until(kube_client, CronJob, "report", lambda x: x.status.last_schedule_time > last)
    names = sorted(
        job.metadata.name
        for job in await kube_client.list(Job, ck.ListOptions(kube_client.namespace))
    )
    assert names[:3] == [f"report-{int(last.timestamp()) // 60 + n}" for n in (1, 2, 3)]


async def test_a_v1_client_does_not_erase_the_time_zone(operator, kube_client):
    await kube_client.create(old_cron_job("0 3 1 1 *"))
    await kube_client.patch(CronJob, "report", {"spec": {"timeZone": "Asia/Tokyo"}})
    await settle(operator)
    old = await kube_client.get(CronJobV1, "report")
    old.spec.schedule = "0 4 1 1 *"
    await kube_client.update(old)
    spec = (await kube_client.get(CronJob, "report")).spec
    assert (spec.schedule.hour, spec.time_zone) == ("4", "Asia/Tokyo")


async def test_a_wrong_schedule_is_refused_in_either_version(operator, kube_client):
    with pytest.raises(ck.Forbidden, match='"61" is not within 0-59'):
        await kube_client.create(old_cron_job("61 * * * *"))
    with pytest.raises(ck.Forbidden, match="never comes round"):
        await kube_client.create(old_cron_job("0 0 30 2 *"))
    new = v1_to_v2(old_cron_job("0 0 * * *"))
    new.metadata.name, new.spec.time_zone = "report", "Mars/Olympus"
    with pytest.raises(ck.Forbidden, match="Mars/Olympus"):
        await kube_client.create(new)
    with pytest.raises(ck.Error, match="schedule"):
        await kube_client.create(old_cron_job("daily"))
