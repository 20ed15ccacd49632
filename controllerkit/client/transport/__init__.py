"""Carries requests to one server, and their responses back."""

from controllerkit.client.transport._body import TooLarge
from controllerkit.client.transport._connection import Connection, explain
from controllerkit.client.transport._request import Metrics, Reply, Request
from controllerkit.client.transport._retry import send

__all__ = ["Connection", "Metrics", "Reply", "Request", "TooLarge", "explain", "send"]
