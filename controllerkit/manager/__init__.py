"""The manager: lifecycle, changing kinds, replicas, and what it tells about itself."""

from controllerkit.controller import Health
from controllerkit.manager._kinds import per_kind
from controllerkit.manager._main import run
from controllerkit.manager._manager import Manager
from controllerkit.manager._replicas import Lease, Shards

__all__ = ["Health", "Lease", "Manager", "Shards", "per_kind", "run"]
