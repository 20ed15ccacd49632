"""Local, queryable copies of clusters and other sources, each in a SQLite file of its own."""

from controllerkit.inventory._api import Server
from controllerkit.inventory._changes import Changes
from controllerkit.inventory._collector import Collector
from controllerkit.inventory._container import Container
from controllerkit.inventory._database import Database
from controllerkit.inventory._fan_out import Found
from controllerkit.inventory._kubernetes import KubernetesCollector
from controllerkit.inventory._parity import Parity
from controllerkit.inventory._polling import PollingCollector
from controllerkit.inventory._records import Record, Writer
from controllerkit.inventory._sqlite_file import InventoryError
from controllerkit.inventory._where import Field, Predicate

__all__ = [
    "Changes",
    "Collector",
    "Container",
    "Database",
    "Field",
    "Found",
    "InventoryError",
    "KubernetesCollector",
    "Parity",
    "PollingCollector",
    "Predicate",
    "Record",
    "Server",
    "Writer",
]
