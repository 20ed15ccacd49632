"""Carries requests to one server, and their responses back."""

from controllerkit.client.http.body import Reply, Stream, TooLarge
from controllerkit.client.http.connection import Connection
from controllerkit.client.http.messages import Metrics, Request, WebSocket

__all__ = ["Connection", "Metrics", "Reply", "Request", "Stream", "TooLarge", "WebSocket"]
