"""Carries requests to one server, and their responses back."""

from controllerkit.client.transport._body import Reply, Stream, TooLarge
from controllerkit.client.transport._connection import Connection
from controllerkit.client.transport._interface import WebSocket
from controllerkit.client.transport._request import Metrics, Request

__all__ = ["Connection", "Metrics", "Reply", "Request", "Stream", "TooLarge", "WebSocket"]
