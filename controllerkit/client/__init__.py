"""Talking to the API server: kubeconfig, credentials, transport, discovery and `Client`."""

from controllerkit.client._client import Client, Page, WatchEvent
from controllerkit.client._json import Members, RawEvent, RawPage, split_members
from controllerkit.client._limits import MAX_DEPTH, MAX_EVENT_BYTES, MAX_PAGE_BYTES
from controllerkit.client._resource import ApiResource, Write, WriteHooks

__all__ = [
    "MAX_DEPTH",
    "MAX_EVENT_BYTES",
    "MAX_PAGE_BYTES",
    "ApiResource",
    "Client",
    "Members",
    "Page",
    "RawEvent",
    "RawPage",
    "WatchEvent",
    "Write",
    "WriteHooks",
    "split_members",
]
