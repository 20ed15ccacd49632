"""Rewriting a kind's objects in its storage version. It needs only a client."""

from controllerkit.migration._owners import moved_entries
from controllerkit.migration._storage import migrate_storage

__all__ = ["migrate_storage", "moved_entries"]
