"""The database example as two real processes, with only its generated RBAC."""

import hashlib
import math
import os
import sqlite3
import sys
from contextlib import closing

import controllerkit as ck
from controllerkit.kinds.core.v1 import Secret
from controllerkit.testing import install
from examples.database.main import Database, manager
from tests.replicas.support import BRIEF, STEADY, holder
from tests.support import eventually

PROGRAM = """
import controllerkit as ck
from examples.database.main import manager

ck.run(manager(namespaces=[{namespace!r}], lease=ck.Lease("database-operator", **{timings!r})))
"""


async def test_killing_the_leader_in_mid_reconcile_rotates_no_password_and_leaks_no_file(
    control_plane, kube_client, kube_namespace, proxy, processes, tmp_path, pytestconfig
):
    folder = tmp_path / "databases"
    folder.mkdir()
    await install(kube_client, Database)
    user = await control_plane.grant(manager(namespaces=[kube_namespace]), namespace=kube_namespace)

    async def start(kubeconfig, timings):
        env = os.environ | {
            "KUBECONFIG": str(kubeconfig),
            "DATABASE_DIR": str(folder),
            "HTTP_ADDRESS": "127.0.0.1:0",
            "METRICS_ADDRESS": "127.0.0.1:0",
        }
        program = PROGRAM.format(namespace=kube_namespace, timings=timings)
        return await processes.start(
            sys.executable, "-c", program, env=env, cwd=pytestconfig.rootpath
        )

    leader = await start(proxy.kubeconfig_for(user), BRIEF)
    identity = await eventually(lambda: holder(kube_client, "database-operator"))
    standby = await start(control_plane.kubeconfig_for(user, namespace=kube_namespace), STEADY)
    await eventually(lambda: "started" in processes.output(standby))

    # The leader gets stuck after it has stored a password, or after it has made a file.
    def is_for_early(request):
        return request.body["metadata"]["name"] == "early-password"

    early = proxy.delay_replies(math.inf, verb="create", resource="secrets", where=is_for_early)
    late = proxy.go_silent(resource="databases", subresource="status")
    files = {}
    for name in ("early", "late", "doomed"):
        made = await kube_client.create(Database(metadata=ck.ObjectMeta(name=name)))
        files[name] = folder / f"{made.metadata.uid}.db"

    async def password(name):
        secret = await kube_client.get(Secret, f"{name}-password")
        return secret and secret.data["password"]

    await eventually(lambda: early.hits == 1 and late.hits == 2)
    before = {name: await eventually(lambda n=name: password(n)) for name in ("early", "late")}
    assert set(folder.iterdir()) == {files["late"], files["doomed"]}
    assert await holder(kube_client, "database-operator") == identity
    await processes.kill(leader)
    await kube_client.delete(Database, "doomed")

    await eventually(lambda: standby.returncode is None and not files["doomed"].exists())
    for name, old in before.items():
        await ck.until(kube_client, Database, name, lambda x: x.status and x.status.path, 30)
        assert await password(name) == old
        digest = hashlib.scrypt(old, salt=files[name].stem.encode(), n=2**14, r=8, p=1)
        with closing(sqlite3.connect(files[name])) as connection:
            assert connection.execute("SELECT scrypt FROM account").fetchall() == [(digest,)]
    assert set(folder.iterdir()) == {files["early"], files["late"]}

    for name in before:
        database = await kube_client.get(Database, name)
        await kube_client.delete(Database, name)
        await ck.until_deleted(kube_client, database, timeout=30)
    assert list(folder.iterdir()) == []
    standby.terminate()
    assert await standby.wait() == 0
    assert "forbidden" not in (processes.output(leader) + processes.output(standby)).lower()
