"""Copies a SQLite database for each Backup. All of it is plain `def`, since sqlite3 blocks."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import controllerkit as ck

PAGES_A_STEP = 1024


class BackupSpec(ck.Struct):
    # The pattern keeps the name inside its namespace's folder.
    database: Annotated[str, ck.Schema(pattern=r"^[a-z0-9][-a-z0-9.]{0,99}$")]


class BackupStatus(ck.Struct):
    file: str | None = None
    tables: int | None = None
    finished_at: datetime | None = None
    conditions: list[ck.Condition] = []


class Backup(ck.Resource, api_version="storage.example.com/v1"):
    spec: Annotated[BackupSpec, ck.Schema(rules=["self == oldSelf"])]
    status: BackupStatus | None = None


def copy(task_ctx: ck.SyncTaskContext, source: Path, target: Path) -> int:
    """Return the number of tables. This may take hours, and starts afresh after a restart."""

    def give_way(status: int, remaining: int, total: int) -> None:
        if task_ctx.stopping:
            raise InterruptedError

    partial = target.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    with (
        closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True, timeout=1)) as old,
        closing(sqlite3.connect(partial)) as new,
    ):
        old.backup(new, pages=PAGES_A_STEP, progress=give_way)
        (tables,) = new.execute("SELECT count(*) FROM sqlite_master WHERE type='table'").fetchone()
    partial.replace(target)
    return int(tables)


@dataclass
class Backups:
    databases: Path
    copies: Path

    def target(self, backup: Backup) -> Path:
        """Named by the UID, so that `cleanup` can only ever delete this object's own copy."""
        return self.copies / f"{backup.metadata.uid}.db"

    def reconcile(self, key: ck.Key, ctx: ck.SyncContext) -> None:
        if (backup := ctx.get(Backup, key)) is None:
            return
        with ctx.status(backup, condition="Ready") as status:
            if status.finished_at is not None:
                return  # Only the status tells another process that the work is done.
            source, target = (
                self.databases / key.namespace / backup.spec.database,
                self.target(backup),
            )
            if not source.is_file():
                raise ck.NotReady("DatabaseMissing", f"there is no file {source.name}", after=10)
            task = ctx.ensure_task("copy", copy, source, target)
            if task.error is not None:
                raise ck.NotReady("Retrying", str(task.error))
            if not task.done:
                raise ck.NotReady("Copying")  # The task's end wakes this key.
            status.file, status.tables, status.finished_at = target.name, task.result, ctx.now()

    def cleanup(self, backup: Backup, ctx: ck.SyncContext) -> None:
        """A copy that was under way has ended by now."""
        for suffix in (".db", ".partial", ".partial-journal"):
            self.target(backup).with_suffix(suffix).unlink(missing_ok=True)


def manager(**overrides: Any) -> ck.Manager:
    backups = Backups(
        Path(os.environ.get("DATABASE_DIR", "/var/lib/databases")).absolute(),
        Path(os.environ.get("BACKUP_DIR", "/var/lib/backups")),
    )
    finalizer = ck.Finalizer("storage.example.com/copy", backups.cleanup)
    settings: dict[str, Any] = {
        "name": "backup-operator",
        "lease": ck.Lease("backup-operator"),
        "http": os.environ.get("HTTP_ADDRESS", ":8080"),
        "metrics": os.environ.get("METRICS_ADDRESS", ":8443"),
    }
    controller = ck.Controller(Backup, backups.reconcile, finalizer=finalizer)
    return ck.Manager(controller, crds=[Backup], **settings | overrides)
