"""Gives each `Database` a SQLite file in `DATABASE_DIR`, a password, and servers for that file.

The servers are a StatefulSet, whose volume templates cannot be changed. So when `cacheSize` is
edited, the StatefulSet is made again around its running Pods, at the scale that it had.

The process may be killed at any line, because the next run can always tell what was done:

- The finalizer is on the object before its file exists, and comes off after the file is gone.
- The file is named after the object's UID, so there is no name to record, or to lose.
- The password is stored in the Secret before anything uses it, and is read back from there.
"""

import asyncio
import hashlib
import os
import secrets
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import controllerkit as ck
from controllerkit.kinds.apps.v1 import StatefulSet
from controllerkit.kinds.core.v1 import Secret

POLL_SECONDS = 30


class DatabaseSpec(ck.Struct):
    user: Annotated[str, ck.Schema(min_length=1, max_length=63)] = "app"
    quota_bytes: Annotated[int, ck.Schema(minimum=0)] = 100_000_000
    image: str = "registry.example.com/sqlite-server:1"
    cache_size: ck.Quantity = ck.Quantity("1Gi")  # Claims that exist keep their size.


class DatabaseStatus(ck.Struct):
    path: str | None = None
    size_bytes: int | None = None
    observed_generation: int | None = None
    conditions: list[ck.Condition] = []


class Database(
    ck.Resource,
    api_version="databases.example.com/v1",
    columns=[ck.Column("Size", ".status.sizeBytes"), ck.Column("Path", ".status.path")],
):
    spec: DatabaseSpec = ck.field(default_factory=DatabaseSpec)
    status: DatabaseStatus | None = None


@dataclass(frozen=True)
class Folder:
    """The system outside Kubernetes. Each method blocks, and is safe to repeat."""

    root: Path

    def path(self, database: Database) -> Path:
        return self.root / f"{database.metadata.uid}.db"

    def ensure(self, database: Database, password: bytes) -> int:
        """Make the file exist with this one account, and return its size."""
        path = self.path(database)
        path.touch(mode=0o660)  # Fails if the volume is not mounted, as it should.
        digest = hashlib.scrypt(password, salt=path.stem.encode(), n=2**14, r=8, p=1)
        account = (database.spec.user, digest)
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("CREATE TABLE IF NOT EXISTS account (user TEXT, scrypt BLOB)")
            if connection.execute("SELECT user, scrypt FROM account").fetchall() != [account]:
                connection.execute("DELETE FROM account")  # One transaction with the insert.
                connection.execute("INSERT INTO account VALUES (?, ?)", account)
        return path.stat().st_size

    def remove(self, database: Database) -> None:
        """Remove the file and SQLite's journals. A missing folder is an error, not a success."""
        for path in self.root.iterdir():
            if path.name.startswith(self.path(database).name):
                path.unlink(missing_ok=True)


def new_password_for(database: Database) -> Secret:
    return Secret(
        metadata=ck.ObjectMeta(name=f"{database.metadata.name}-password"),
        data={"password": secrets.token_urlsafe(32).encode()},
    )


def servers_for(database: Database, file: str, password: Secret) -> dict[str, Any]:
    name, labels = database.metadata.name, {"databases.example.com/name": database.metadata.name}
    container = {
        "name": "server",
        "image": database.spec.image,
        "args": [f"/databases/{file}"],
        "envFrom": [{"secretRef": {"name": password.metadata.name}}],
        "volumeMounts": [
            {"name": each, "mountPath": f"/{each}"} for each in ("databases", "cache")
        ],
    }
    shared = {"name": "databases", "persistentVolumeClaim": {"claimName": "databases"}}
    cache = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": database.spec.cache_size}},
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": name},
        "spec": {
            "replicas": 1,
            "serviceName": name,
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"containers": [container], "volumes": [shared]},
            },
            "volumeClaimTemplates": [{"metadata": {"name": "cache"}, "spec": cache}],
        },
    }


@dataclass(frozen=True)
class Operator:
    folder: Folder

    async def reconcile(self, key: ck.Key, ctx: ck.Context) -> ck.Requeue | None:
        database = await ctx.get(Database, key)
        if database is None:
            return None
        async with ctx.status(database, condition="Ready") as status:
            # The new password is thrown away if the Secret exists.
            secret = await ctx.create_if_missing(new_password_for(database), owner=database)
            if not (password := (secret.data or {}).get("password")):
                raise ck.PermanentError(f'Secret "{secret.metadata.name}" has no "password"')
            size = status.size_bytes or 0
            if not ctx.dry_run:
                size = await asyncio.to_thread(self.folder.ensure, database, password)
            path = self.folder.path(database)
            status.path, status.size_bytes = str(path), size
            ck.set_condition(status, "WithinQuota", size <= database.spec.quota_bytes, "Measured")
            servers = await ctx.apply(
                servers_for(database, path.name, secret),
                owner=database,
                initial=["spec.replicas"],  # Whoever scales the StatefulSet decides.
                recreate="Orphan",
            )
            ctx.require_ready(servers)
        return ck.Requeue(after=POLL_SECONDS)  # No watch tells us when the file grows.

    async def cleanup(self, database: Database, ctx: ck.Context) -> None:
        if ctx.dry_run:
            return
        await asyncio.to_thread(self.folder.remove, database)
        ctx.log.info("removed the database", path=str(self.folder.path(database)))


def manager(**overrides: Any) -> ck.Manager:
    """`overrides` are keywords of `ck.Manager`; tests pass their own client and namespaces."""
    operator = Operator(Folder(Path(os.environ.get("DATABASE_DIR", "/var/lib/databases"))))
    databases = ck.Controller(
        Database,
        operator.reconcile,
        when=ck.generation_changed,
        owns=[Secret, StatefulSet],
        finalizer=ck.Finalizer("databases.example.com/remove-file", operator.cleanup),
        side_effects=False,  # The code tests ctx.dry_run, so `controllerkit plan` may run it.
    )
    settings: dict[str, Any] = {
        "name": "database-operator",
        "lease": ck.Lease("database-operator"),
        "http": os.environ.get("HTTP_ADDRESS", ":8080"),
        "metrics": os.environ.get("METRICS_ADDRESS", ":8443"),
    }
    return ck.Manager(databases, crds=[Database], **settings | overrides)
