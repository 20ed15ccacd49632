import asyncio
import sys
from subprocess import DEVNULL, check_call

import pytest

import controllerkit as ck
from controllerkit.admission import Deny, Validator, Webhooks
from controllerkit.kinds.apiextensions.v1 import CustomResourceDefinition
from controllerkit.migration import moved_entries
from controllerkit.testing import install, register_webhooks

NAMES = [f"b{number:02}" for number in range(20)]


@pytest.fixture
async def old_objects(kube_client, kind):
    await install(kube_client, kind.Old)
    await asyncio.gather(*(kube_client.apply(kind.v1(name, replicas=2)) for name in NAMES))


async def stored_versions(client, kind):
    return (await client.get(CustomResourceDefinition, kind.name)).status.stored_versions


async def versions_of(client, kind):
    return {obj.metadata.name: obj.metadata.resource_version for obj in await client.list(kind.New)}


@pytest.mark.usefixtures("old_objects", "converting")
async def test_a_migration_that_was_killed_trims_nothing_and_is_run_again(kube_client, kind):
    before = await versions_of(kube_client, kind)

    def kill(done, total):
        if done == 3:
            task.cancel()

    task = asyncio.create_task(ck.migrate_storage(kube_client, kind.New, progress=kill))
    await asyncio.wait([task])
    assert task.cancelled()
    assert await stored_versions(kube_client, kind) == ["v1", "v2"]
    half = await versions_of(kube_client, kind)
    done = [name for name in NAMES if half[name] != before[name]]
    assert 3 <= len(done) < len(NAMES)

    seen = []
    count = await ck.migrate_storage(kube_client, kind.Old, progress=lambda *at: seen.append(at))
    assert (count, seen) == (20, [(number, 20) for number in range(21)])
    assert await stored_versions(kube_client, kind) == ["v2"]
    after = await versions_of(kube_client, kind)
    assert all(after[name] != before[name] for name in NAMES)
    assert all(after[name] == half[name] for name in done)
    assert {obj.metadata.generation for obj in await kube_client.list(kind.New)} == {1}


@pytest.mark.usefixtures("old_objects")
async def test_an_object_that_cannot_be_rewritten_is_named_and_keeps_its_version(kube_client, kind):
    async def frozen(old, new, request):
        if request.key.name == "b07":
            raise Deny("frozen")

    webhooks = Webhooks(kind.converter, Validator(kind.New, frozen))
    async with register_webhooks(kube_client, webhooks), webhooks:
        with pytest.raises(ck.Error, match=r"(?s)^1 of 20 backups.* not migrated.*/b07: .*frozen"):
            await ck.migrate_storage(kube_client, kind.name)
    assert await stored_versions(kube_client, kind) == ["v1", "v2"]


@pytest.mark.usefixtures("old_objects", "converting")
async def test_writes_and_deletes_during_a_migration_are_kept(kube_client, kind):
    async def churn(name):
        for replicas in range(3, 8):
            await kube_client.patch(kind.V2, name, {"spec": {"replicas": replicas}})

    work = [churn(name) for name in NAMES[:4]] + [kube_client.delete(kind.V2, NAMES[-1])]
    await asyncio.gather(ck.migrate_storage(kube_client, kind.New), *work)
    replicas = [obj.spec.replicas for obj in await kube_client.list(kind.New)]
    assert replicas == [7] * 4 + [2] * 15


@pytest.mark.usefixtures("old_objects", "converting")
async def test_a_crd_that_changes_meanwhile_is_not_trimmed(kube_client, kind, control_plane):
    def edit(done, total):
        if not done:
            patch = '{"spec": {"names": {"categories": ["x"]}}}'
            kubectl = [control_plane.kubectl, "--kubeconfig", control_plane.kubeconfig]
            check_call([*kubectl, "patch", "crd", kind.name, "-p", patch], stdout=DEVNULL)

    with pytest.raises(ck.Conflict, match="changed meanwhile; migrate again"):
        await ck.migrate_storage(kube_client, kind.New, progress=edit)
    assert await stored_versions(kube_client, kind) == ["v1", "v2"]


@pytest.fixture
def migrate(control_plane):
    async def run(kind):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "controllerkit", "migrate", kind),
            *("--kubeconfig", control_plane.kubeconfig),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        out, err = await process.communicate()
        return process.returncode, out.decode(), err.decode()

    return run


@pytest.mark.usefixtures("old_objects", "converting")
async def test_the_command_shows_progress_and_the_next_step(kind, migrate):
    code, out, err = await migrate(kind.name)
    assert code == 0, err
    assert err.splitlines() == [f"{kind.name}: {done} of 20" for done in range(0, 21, 2)]
    assert out.startswith(f"{kind.name}: 20 objects are stored as v2\nv1 is still served")


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [("pods", 1, "only custom kinds"), ("nothings", 1, "nothings"), ("a//b", 2, "is not a kind")],
)
async def test_the_command_names_a_wrong_kind(migrate, name, code, cause):
    result = await migrate(name)
    assert result[:2] == (code, "")
    assert cause in result[2]
    assert "Traceback" not in result[2]


def test_a_manager_keeps_the_fields_that_still_exist_in_one_entry():
    def entry(version, time, **spec):
        fields = {"f:spec": {f"f:{name}": inner for name, inner in spec.items()}}
        head = {"manager": "edit", "operation": "Update", "apiVersion": version, "time": time}
        return head | {"fieldsV1": fields}

    entries = [
        entry("g/v2", "2", zone={}, tags={"f:b": {}}),
        entry("g/v1", "1", image={}, replicas={}, tags={}),
    ]
    spec = {"images": ["a"], "replicas": 1, "zone": "UTC", "tags": {"b": ""}}
    obj = {"apiVersion": "g/v2", "metadata": {"managedFields": entries}, "spec": spec}
    assert moved_entries(obj) == [
        entry("g/v2", "2", replicas={}, zone={}, tags={".": {}, "f:b": {}})
    ]
