"""A controller: a reconciler that an informer feeds."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypedDict, Unpack, overload

from controllerkit._checks import check_positive
from controllerkit._typing import Obj
from controllerkit.controller.argument_checks import check_filter, checked_kinds, policy_rule
from controllerkit.controller.finalizers.finalizer import Finalizer
from controllerkit.controller.loop.inbox import Inbox
from controllerkit.controller.loop.run import Requeue
from controllerkit.controller.predicates import Watch, When
from controllerkit.controller.rate import Rate
from controllerkit.controller.reconciler import Reconcile, Reconciler
from controllerkit.objects import (
    GVK,
    Key,
    Kind,
    ListOptions,
    as_key,
    gvk_of,
    refuse_blank_namespace,
)
from controllerkit.queue import Pending, RateLimiter
from controllerkit.watch import Informer


class _Keywords(TypedDict, total=False):
    """The keywords of a controller whose types do not depend on its kind."""

    name: str | None
    options: ListOptions | None
    owns: Iterable[Kind]
    reads: Iterable[Kind]
    watches: Iterable[Watch]
    resync: float | None
    rbac: Iterable[Mapping[str, Any]]
    workers: int
    rate: Rate | None
    rate_limiter: RateLimiter | None
    timeout: float | None
    max_retries: int | None
    on_give_up: Callable[[Key, BaseException], object] | None
    needs_lease: bool
    per_cluster: bool
    side_effects: bool


class Controller(Reconciler[Key]):
    """Reconciles the key of every object of a kind, at the start and whenever it changes.

    `options` narrow the objects, and `when(old, new)` the changes. A change to a child of one of
    the `owns` kinds wakes its owner. `reads` names the other kinds that the callback reads, and
    `watches` maps further kinds to keys. `resync` queues every object that often. `rbac` adds
    rules, as in a Role, to the generated ones. With `per_cluster` it runs in each cluster of the
    manager's fleet, and not on the hub. The other keywords are those of `Reconciler`, except
    that `group_by` is given the object.
    """

    @overload
    def __init__(
        self,
        kind_or_informer: type[Obj] | Informer[Obj],
        reconcile: Reconcile[Key],
        *,
        when: When[Obj] | None = None,
        finalizer: Finalizer[Obj] | None = None,
        group_by: Callable[[Obj], Hashable] | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

    @overload
    def __init__(
        self,
        kind_or_informer: GVK | str,
        reconcile: Reconcile[Key],
        *,
        when: When[dict[str, Any]] | None = None,
        finalizer: Finalizer[dict[str, Any]] | None = None,
        group_by: Callable[[dict[str, Any]], Hashable] | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

    def __init__(
        self,
        kind_or_informer: Kind | Informer[Any],
        reconcile: Reconcile[Key],
        *,
        name: str | None = None,
        options: ListOptions | None = None,
        when: When[Any] | None = None,
        owns: Iterable[Kind] = (),
        reads: Iterable[Kind] = (),
        watches: Iterable[Watch] = (),
        resync: float | None = None,
        finalizer: Finalizer[Any] | None = None,
        rbac: Iterable[Mapping[str, Any]] = (),
        workers: int = 4,
        rate: Rate | None = None,
        group_by: Callable[[Any], Hashable] | None = None,
        rate_limiter: RateLimiter | None = None,
        timeout: float | None = 600,
        max_retries: int | None = None,
        on_give_up: Callable[[Key, BaseException], object] | None = None,
        needs_lease: bool = True,
        per_cluster: bool = False,
        side_effects: bool = True,
    ) -> None:
        self.informer: Informer[Any] | None = None
        if isinstance(kind_or_informer, Informer):
            if options is not None:
                raise ValueError("give `options` to the informer, not to its controller")
            if per_cluster:
                raise ValueError("an informer follows one cluster; with per_cluster, give a kind")
            self.informer, kind_or_informer = kind_or_informer, kind_or_informer.kind
        self.kind: Kind = kind_or_informer
        gvk = gvk_of(self.kind)
        super().__init__(
            name if name is not None else (gvk.kind if gvk else str(self.kind)).lower(),
            reconcile,
            workers=workers,
            rate=rate,
            group_by=group_by,
            rate_limiter=rate_limiter,
            timeout=timeout,
            max_retries=max_retries,
            on_give_up=on_give_up,
            needs_lease=needs_lease,
            side_effects=side_effects,
        )
        if when is not None:
            check_filter(when, "when", "old", "new")
        check_positive("resync", resync, optional=True)
        self.options = _of_type("options", options, ListOptions)
        if options is not None:
            refuse_blank_namespace(options, "a controller's `options`")
        self.when = when
        self.owns = checked_kinds("owns", owns)
        self.reads = checked_kinds("reads", reads)
        self.watches: tuple[Watch, ...] = tuple(_of_type("a watch", w, Watch) for w in watches)
        self.resync = resync
        self.finalizer: Finalizer | None = _of_type("finalizer", finalizer, Finalizer)
        self.rbac = tuple(map(policy_rule, rbac))
        self._has_default_name = name is None
        self.per_cluster = per_cluster
        self._cluster_inboxes: dict[str, Inbox] = {}

    def enqueue(self, key: Key | str, cluster: str | None = None) -> None:
        """Queue a key, or its text `namespace/name`. Safe from any thread.

        A name alone is in the client's default namespace, if the kind has namespaces. A
        `per_cluster` controller needs the name of the `cluster`.
        """
        if cluster is None and not self.per_cluster:
            super().enqueue(_key(key))
        else:
            self.enqueue_after(key, 0, cluster)

    def enqueue_after(self, key: Key | str, seconds: float, cluster: str | None = None) -> None:
        """Queue a key, or its text, in `seconds`. Safe from any thread."""
        self._inbox_for(cluster).put(Pending(_key(key), Requeue(max(seconds, 0)).after, 0, False))

    def enqueue_all(self, cluster: str | None = None) -> None:
        """Queue every cached object at low priority, whatever `when` says. Safe from any thread.

        A `per_cluster` controller does so in the `cluster` that is named, or else in each.
        """
        if self.per_cluster and cluster is None:
            for inbox in list(self._cluster_inboxes.values()):
                inbox.put_all()
        else:
            self._inbox_for(cluster).put_all()

    def _inbox_for(self, cluster: str | None) -> Inbox:
        if self.per_cluster and cluster is None:
            raise ValueError(f'"{self.name}" runs in each cluster, so name one with cluster=')
        if cluster is not None and not self.per_cluster:
            raise ValueError(f'"{self.name}" runs only on the hub, so leave out cluster=')
        if cluster is None:
            return self._inbox
        return self._cluster_inboxes.setdefault(cluster, Inbox())


def _key(key: Key | str) -> Key:
    return Key.parse(key) if isinstance(key, str) else as_key(key, "")


def _of_type(what: str, value: Any, cls: type) -> Any:
    if value is not None and not isinstance(value, cls):
        raise TypeError(f"{what} must be a {cls.__name__}, not a {type(value).__name__}")
    return value
