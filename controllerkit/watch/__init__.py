"""Following a kind: the list-and-watch loop, caches, informers, change streams and waits."""

from controllerkit.watch.cache.cache import Cache
from controllerkit.watch.cache.cache_options import CacheOptions
from controllerkit.watch.cache.coverage import answerable
from controllerkit.watch.cache.entry import Entry, EntryMaker, cut_managed_fields, header_of
from controllerkit.watch.cache.namespace_informer import UNREADABLE, Departure
from controllerkit.watch.cache.pool import Pool
from controllerkit.watch.cache.relisting import catch_up, distrust, relist
from controllerkit.watch.cache.store import Facet, IndexValue, Query
from controllerkit.watch.cache.write_through import Reply
from controllerkit.watch.change import Change, ChangeType
from controllerkit.watch.field_paths import check_field_selector, shapes_at
from controllerkit.watch.informer import Informer
from controllerkit.watch.reflector import Reflector, State
from controllerkit.watch.source import ListWatch, ServerSource
from controllerkit.watch.stream import ChangeStream, running, streaming
from controllerkit.watch.waits import delete_and_wait, until, until_deleted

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
    "IndexValue",
    "Informer",
    "ListWatch",
    "Pool",
    "Query",
    "Reflector",
    "Reply",
    "ServerSource",
    "State",
    "answerable",
    "catch_up",
    "check_field_selector",
    "cut_managed_fields",
    "delete_and_wait",
    "distrust",
    "header_of",
    "relist",
    "running",
    "shapes_at",
    "streaming",
    "until",
    "until_deleted",
]
