"""Rewriting a kind's objects in its storage version. It needs only a client."""

from controllerkit.migration.managed_fields import moved_entries
from controllerkit.migration.storage import migrate_storage

__all__ = ["migrate_storage", "moved_entries"]
