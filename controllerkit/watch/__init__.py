"""Following a kind: the list-and-watch loop, caches, informers, change streams and waits."""

from controllerkit.watch._entry import Header, cut_managed_fields, header_of
from controllerkit.watch._loop import Follower, Sink, State, version_number
from controllerkit.watch._source import ListWatch, ServerSource

__all__ = [
    "Follower",
    "Header",
    "ListWatch",
    "ServerSource",
    "Sink",
    "State",
    "cut_managed_fields",
    "header_of",
    "version_number",
]
