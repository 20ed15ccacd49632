"""Carries requests to one server, and their responses back."""

from controllerkit.client.http.body import Reply, Stream, TooLarge
from controllerkit.client.http.connection import Connection
from controllerkit.client.http.messages import Metrics, Request, WebSocket
from controllerkit.client.http.read_only import (
    RESOURCE_PATH,
    Planned,
    is_dry_run,
    is_harmless,
    only_dry_runs,
)

__all__ = [
    "RESOURCE_PATH",
    "Connection",
    "Metrics",
    "Planned",
    "Reply",
    "Request",
    "Stream",
    "TooLarge",
    "WebSocket",
    "is_dry_run",
    "is_harmless",
    "only_dry_runs",
]
