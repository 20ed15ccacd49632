"""What the user says about the cache of one kind."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, overload

from controllerkit._typing import Obj
from controllerkit.objects import GVK, Kind, ListOptions, decoder, encode, gvk_of
from controllerkit.watch.cache.store import Indexes

_Index = Callable[[Obj], Iterable[Hashable] | Hashable]


@dataclass(frozen=True, eq=False)
class CacheOptions:
    """How to cache one kind.

    `options` narrows it, and `metadata_only` drops all but `metadata`. `transform(obj)` returns
    what to keep of each object. `indexes` maps names to functions that return an object's values.
    `compress=False` spends memory to save a few microseconds on each read and change.

    A list that could be incomplete because of these settings raises `PermanentError`.

    An index function returns one value, several, or `None`. If it raises, so does a list by that
    index which could have held the object. With `metadata_only`, the kind's class must require no
    other field. If `transform` raises, the whole object is kept and a warning is logged. A manager
    merges several `CacheOptions` for one kind.
    """

    kind: Kind
    _: KW_ONLY
    options: ListOptions | None = None
    metadata_only: bool = False
    transform: Callable[[Any], Any] | None = None
    indexes: Indexes | None = None
    compress: bool = True

    if TYPE_CHECKING:
        # The class is not generic, since in a list of several kinds each would be taken for `Any`.
        @overload
        def __init__(
            self,
            kind: type[Obj],
            *,
            options: ListOptions | None = None,
            metadata_only: bool = False,
            transform: Callable[[Obj], object] | None = None,
            indexes: Mapping[str, _Index[Obj]] | None = None,
            compress: bool = True,
        ) -> None: ...

        @overload
        def __init__(
            self,
            kind: GVK | str,
            *,
            options: ListOptions | None = None,
            metadata_only: bool = False,
            transform: Callable[[dict[str, Any]], object] | None = None,
            indexes: Mapping[str, _Index[dict[str, Any]]] | None = None,
            compress: bool = True,
        ) -> None: ...

        def __init__(self, kind: Kind, **keywords: Any) -> None: ...

    def __post_init__(self) -> None:
        gvk_of(self.kind)
        if not isinstance(self.options, ListOptions | None):
            raise TypeError(f"options is a ListOptions, not {type(self.options).__name__}")
        if self.transform is not None and not callable(self.transform):
            raise TypeError("transform is a function of one object")
        indexes = {} if self.indexes is None else self.indexes
        if not isinstance(indexes, Mapping) or not all(map(callable, indexes.values())):
            raise TypeError("indexes maps names to functions of one object")
        if any(map(inspect.iscoroutinefunction, (self.transform, *indexes.values()))):
            raise TypeError("a transform or an index must be a plain function, not async")


def merged(given: Sequence[CacheOptions]) -> CacheOptions:
    """All that several options for one kind ask for. Transforms apply in the order given."""
    kind = next((each.kind for each in given if each.indexes or each.transform), given[0].kind)

    def adapted(function: Callable[[Any], Any], wanted: Kind) -> Callable[[Any], Any]:
        return lambda obj: function(decoder(wanted)(encode(obj)))

    options, indexes = ListOptions(), dict[str, Callable[[Any], Any]]()
    for each in given:
        options = options.merge(each.options)
        for name, function in (each.indexes or {}).items():
            if name in indexes:
                raise ValueError(
                    f'two CacheOptions for {gvk_of(kind) or kind} have an index "{name}"'
                )
            indexes[name] = function if each.kind == kind else adapted(function, each.kind)
    steps = [adapted(each.transform, each.kind) for each in given if each.transform]

    def transform(obj: Any) -> Any:
        for step in steps:
            obj = step(obj)
        return obj

    return CacheOptions(
        kind,
        options=options,
        metadata_only=any(each.metadata_only for each in given),
        transform=transform if steps else None,
        indexes=indexes,
        compress=all(each.compress for each in given),
    )
