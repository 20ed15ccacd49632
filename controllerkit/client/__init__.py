"""Talking to the API server: kubeconfig, credentials, transport, discovery and `Client`.

This package is internal. `__all__` lists what the layers above it use, and is no promise to users.
"""

from controllerkit.client._client import Client
from controllerkit.client._history import History, version_number
from controllerkit.client._json import Members, RawEvent, RawPage, split_members
from controllerkit.client._limits import (
    MAX_DEPTH,
    MAX_EVENT_BYTES,
    MAX_LINE_BYTES,
    MAX_OUTPUT_BYTES,
    MAX_PAGE_BYTES,
)
from controllerkit.client._link import confine_to
from controllerkit.client._lists import ListReply
from controllerkit.client._other_loop import for_another_loop
from controllerkit.client._pages import all_pages
from controllerkit.client._partial import (
    Reduction,
    is_metadata_only,
    is_reduced,
    was_read,
    whole_object,
)
from controllerkit.client._pods import ExecResult
from controllerkit.client._raw import RawClient
from controllerkit.client._resource import ApiResource, PatchType, Write, WriteHooks
from controllerkit.client._results import Page, WatchEvent, decode_object
from controllerkit.client.transport import Metrics

__all__ = [
    "MAX_DEPTH",
    "MAX_EVENT_BYTES",
    "MAX_LINE_BYTES",
    "MAX_OUTPUT_BYTES",
    "MAX_PAGE_BYTES",
    "ApiResource",
    "Client",
    "ExecResult",
    "History",
    "ListReply",
    "Members",
    "Metrics",
    "Page",
    "PatchType",
    "RawClient",
    "RawEvent",
    "RawPage",
    "Reduction",
    "WatchEvent",
    "Write",
    "WriteHooks",
    "all_pages",
    "confine_to",
    "decode_object",
    "for_another_loop",
    "is_metadata_only",
    "is_reduced",
    "split_members",
    "version_number",
    "was_read",
    "whole_object",
]
