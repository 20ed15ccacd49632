"""Following a kind: the list-and-watch loop, caches, informers, change streams and waits."""

from controllerkit.client import version_number
from controllerkit.watch._cache import Cache, kind_name
from controllerkit.watch._change import Change, ChangeType
from controllerkit.watch._coverage import answerable
from controllerkit.watch._entry import Entry, EntryMaker, Header, cut_managed_fields, header_of
from controllerkit.watch._field_paths import check_field_selector, shapes_at
from controllerkit.watch._informer import Informer
from controllerkit.watch._namespace import UNREADABLE, Departure
from controllerkit.watch._options import CacheOptions
from controllerkit.watch._pool import Pool
from controllerkit.watch._reflector import Reflector, Sink, State
from controllerkit.watch._relisting import catch_up, distrust, relist
from controllerkit.watch._source import ListWatch, ServerSource
from controllerkit.watch._store import Facet, IndexValue, Query
from controllerkit.watch._stream import ChangeStream, running, streaming
from controllerkit.watch._waits import delete_and_wait, until, until_deleted
from controllerkit.watch._writes import Reply

__all__ = [
    "UNREADABLE",
    "Cache",
    "CacheOptions",
    "Change",
    "ChangeStream",
    "ChangeType",
    "Departure",
    "Entry",
    "EntryMaker",
    "Facet",
    "Header",
    "IndexValue",
    "Informer",
    "ListWatch",
    "Pool",
    "Query",
    "Reflector",
    "Reply",
    "ServerSource",
    "Sink",
    "State",
    "answerable",
    "catch_up",
    "check_field_selector",
    "cut_managed_fields",
    "delete_and_wait",
    "distrust",
    "header_of",
    "kind_name",
    "relist",
    "running",
    "shapes_at",
    "streaming",
    "until",
    "until_deleted",
    "version_number",
]
