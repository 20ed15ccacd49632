"""Talking to the API server: kubeconfig, credentials, transport, discovery and `Client`.

This package is internal. `__all__` lists what the layers above it use, and is no promise to users.
"""

from controllerkit.client.api_resource import (
    ApiResource,
    PatchType,
    Write,
    WriteHooks,
    not_created_by_apply,
)
from controllerkit.client.client import Client
from controllerkit.client.history import History, version_number
from controllerkit.client.http import Metrics
from controllerkit.client.limits import (
    MAX_DEPTH,
    MAX_EVENT_BYTES,
    MAX_LINE_BYTES,
    MAX_OUTPUT_BYTES,
    MAX_PAGE_BYTES,
)
from controllerkit.client.list_reply import ListReply
from controllerkit.client.other_loop import for_another_loop
from controllerkit.client.partial_objects import (
    Reduction,
    is_metadata_only,
    is_reduced,
    was_read,
    whole_object,
)
from controllerkit.client.pods import ExecResult
from controllerkit.client.raw import RawClient, intercepting
from controllerkit.client.raw_json import Members, RawEvent, RawPage, encode_body, split_members
from controllerkit.client.results import Page, WatchEvent, all_pages, decode_object
from controllerkit.client.reviews import Granted, granted_in, review
from controllerkit.client.session import confine_to

__all__ = [
    "MAX_DEPTH",
    "MAX_EVENT_BYTES",
    "MAX_LINE_BYTES",
    "MAX_OUTPUT_BYTES",
    "MAX_PAGE_BYTES",
    "ApiResource",
    "Client",
    "ExecResult",
    "Granted",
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
    "encode_body",
    "for_another_loop",
    "granted_in",
    "intercepting",
    "is_metadata_only",
    "is_reduced",
    "not_created_by_apply",
    "review",
    "split_members",
    "version_number",
    "was_read",
    "whole_object",
]
