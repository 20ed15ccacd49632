"""A dict of bounded size, for caches whose entries can safely be dropped."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(OrderedDict[K, V]):
    """Keeps the `limit` keys that were set last, and calls `on_evict` with each key it drops."""

    def __init__(self, limit: int, on_evict: Callable[[K], object] | None = None) -> None:
        super().__init__()
        self._limit = limit
        self._on_evict = on_evict

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._limit:
            oldest, _ = self.popitem(last=False)
            if self._on_evict is not None:
                self._on_evict(oldest)
