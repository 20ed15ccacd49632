"""What a manager asks of the API server, derived from what its runnables declare.

This is the one source of the generated RBAC, of the test kit's and of the check at the start.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

from controllerkit.client import Client
from controllerkit.controller import Controller, Reconciler, policy_rule, takes_context
from controllerkit.manager.fleet.fleet import Fleet
from controllerkit.manager.installed_names import InstalledNames
from controllerkit.manager.manager import Manager
from controllerkit.manager.webhook_server import WebhookServer, endpoints_of
from controllerkit.objects import Kind, ListOptions, guess_plural

Scope = Sequence[str | None]  # Namespaces, where `None` is the whole cluster.

# With these, the manager asks the cluster who may read its metrics.
_REVIEWS = (
    ("authentication.k8s.io", "tokenreviews"),
    ("authorization.k8s.io", "subjectaccessreviews"),
)


class Necessity(IntEnum):
    """What follows at the start if a permission is missing."""

    UNCHECKED = 0
    POSSIBLE = 1  # A warning.
    CERTAIN = 2  # An error.


class Permission(NamedTuple):
    """One verb on one resource or subresource. With `group` None, `resource` is a URL."""

    namespace: str | None
    group: str | None
    resource: str
    name: str
    verb: str


class Served(NamedTuple):
    """Where a kind is served."""

    group: str
    plural: str
    namespaced: bool
    has_status: bool


def runnables_of(runnables: Iterable[Any], *, members: bool) -> list[Any]:
    """Those that run in the members of a fleet, or those that run on the hub."""
    return [
        each for each in runnables if (isinstance(each, Controller) and each.per_cluster) == members
    ]


def declared_kinds(runnables: Iterable[Any]) -> Iterator[Kind]:
    """The kinds that these runnables reach through an API server."""
    for each in runnables:
        if isinstance(each, Controller):
            if _is_fed_by_server(each) or each.finalizer is not None or each.owns:
                yield each.kind
            yield from (*each.owns, *each.reads, *(watch.kind for watch in each.watches))
        elif isinstance(each, WebhookServer):
            yield from endpoints_of(each).reads


def _is_fed_by_server(controller: Controller) -> bool:
    return controller.informer is None or isinstance(controller.informer.source, Client)


class Rules:
    """`permissions` holds all that `manager` needs to run `runnables`, in a stable order.

    `places` has every declared kind, and those of the manager's `caches` that are known. `home()`
    is the default namespace, and is asked for only if it matters. With `members`, the permissions
    are those needed in each cluster of the fleet, and not on the hub. `name` is the installation's,
    by default that of this process. `watched` replaces the manager's `namespaces`, and is empty for
    all of them.

    `instead` has, for each permission, narrower ones that would do if all were granted: a Role
    may be limited to the one object that is needed.
    """

    def __init__(
        self,
        manager: Manager,
        runnables: Iterable[Any],
        places: Mapping[Kind, Served],
        home: Callable[[], str],
        *,
        members: bool = False,
        name: str | None = None,
        watched: tuple[str, ...] | None = None,
    ) -> None:
        self.permissions: dict[Permission, Necessity] = {}
        self.instead: dict[Permission, set[Permission]] = {}
        self._places = places
        self._session = manager.client.raw.session
        scope = manager._scope if watched is None else watched
        self._fixed = scope if isinstance(scope, tuple) else ()
        self._selects = isinstance(scope, ListOptions)
        self._everywhere: Scope = self._fixed or [None]
        self._narrowed: dict[tuple[str, str], ListOptions] = {}
        configured = [(places[c.kind], c.options) for c in manager.caches if c.kind in places]
        for place, options in configured:
            self._narrowed[place[:2]] = self._narrowed.get(place[:2], ListOptions()).merge(options)
        for each in runnables:
            if isinstance(each, Controller):
                self._controller(each)
            elif isinstance(each, Reconciler) and takes_context(each.reconcile):
                self._events(self._everywhere)
            elif isinstance(each, WebhookServer):
                for kind in endpoints_of(each).reads:
                    self._read(places[kind], self._scope(places[kind]))
                if endpoints_of(each).self_signed:
                    own = InstalledNames.of_this_process(manager.name, home())
                    self._certificates(each, own._replace(name=name or own.name), manager)
            for rule in getattr(each, "rbac", ()):
                self._add_rule(policy_rule(rule))
        for place, _ in configured:
            # Such a cache starts at its first use, which may never come.
            self._read(place, self._scope(place), None, Necessity.POSSIBLE)
        if self._selects:
            self._grant(Served("", "namespaces", False, True), [None], "list watch")
        if manager.fleet is not None:
            self._fleet(manager.fleet, members)
        if not members:
            self._leases(manager, home)
        if not members and manager.metrics is not None:
            for group, plural in _REVIEWS:
                self._grant(Served(group, plural, False, False), [None], "create")

    def _certificates(self, server: WebhookServer, own: InstalledNames, manager: Manager) -> None:
        """Only the named objects: whoever may patch any webhook configuration owns the cluster."""
        trusting = endpoints_of(server).trusting(own.configuration(server, manager.runnables))
        objects = [(None, gvk.group, guess_plural(gvk.kind), name) for gvk, name in trusting]
        for each in ((own.namespace, "", "secrets", own.authority), *objects):
            for verb in ("get", "list", "watch", "patch"):
                self._add(Permission(*each, verb), Necessity.CERTAIN)

    def _fleet(self, fleet: Fleet, members: bool) -> None:
        for rule in fleet.rbac if members else fleet.hub_rbac:
            self._add_rule(rule)
        if members and fleet.rbac:
            self._events(self._everywhere)
        if not members and (secrets := fleet.secrets) is not None:
            place, scope = Served("", "secrets", True, False), [secrets.namespace]
            self._grant(place, scope, "list watch", name=_name(secrets))
            self._events(scope)

    def _leases(self, manager: Manager, home: Callable[[], str]) -> None:
        leases = Served("coordination.k8s.io", "leases", True, False)
        if (lease := manager.lease) is not None:
            scope = [lease.namespace or home()]
            self._grant(leases, scope, "list watch get create update", name=lease.name)
            # A Role cannot limit `create` to one name. Those who limit it to this Lease create the
            # Lease beforehand, so the right to update it will do.
            update = Permission(scope[0], leases.group, leases.plural, lease.name, "update")
            create = update._replace(name="", verb="create")
            self.instead[create] = self.instead[create] - {create._replace(name=lease.name)} | {
                update
            }
        if (shards := manager.shards) is not None:
            self._grant(leases, [shards.namespace or home()], "list watch get create update delete")

    def _controller(self, controller: Controller) -> None:
        places = self._places
        scope = self._everywhere
        if (own := places.get(controller.kind)) is not None:
            scope = self._own_kind(controller, own)
        # The children of a namespaced owner are in its namespace.
        owners = controller.options if own is not None and own.namespaced else None
        for kind in controller.owns:
            where = self._scope(places[kind], owners)
            self._read(places[kind], where)
            self._grant(places[kind], where, "create patch delete")
            if places[kind].namespaced:
                # Under a full quota, `recreate` must know that the successor will fit.
                quotas = Served("", "resourcequotas", True, True)
                self._grant(quotas, where, "list", Necessity.UNCHECKED)
        for kind in controller.reads:
            self._read(places[kind], self._scope(places[kind]))
        for watch in controller.watches:
            self._read(
                places[watch.kind], self._scope(places[watch.kind], watch.options), watch.options
            )
        if _has_context(controller):
            if own is not None and not own.namespaced and self._fixed:
                # Events about a cluster-scoped object are kept in `default`.
                scope = ["default", *self._everywhere]
            self._events(scope)

    def _own_kind(self, controller: Controller, own: Served) -> Scope:
        if (informer := controller.informer) is None:
            scope = self._scope(own, controller.options)
            # A finalizer is also looked for on objects that the selector does not match.
            self._read(own, scope, None if controller.finalizer else controller.options)
        else:
            # The user's own informer ignores the manager's `namespaces`, and may have other rights.
            options, source = informer.spec.options, informer.source
            scope = [options.namespace if options and own.namespaced else None]
            if isinstance(source, Client):
                shared = source.raw.session is self._session
                self._read(
                    own, scope, options, Necessity.CERTAIN if shared else Necessity.UNCHECKED
                )
        if controller.finalizer is not None:
            self._grant(own, scope, "get patch")
        if own.has_status and _has_context(controller):
            self._grant(own, scope, "patch", Necessity.POSSIBLE, "/status")
        if controller.owns:
            # Before a child is made, its owner is read from the server to see that it is not going.
            self._grant(own, scope, "get", Necessity.UNCHECKED)
            # Some clusters, OpenShift among them, ask for this to set `blockOwnerDeletion`.
            self._grant(own, scope, "update", Necessity.UNCHECKED, "/finalizers")
        return scope

    def _scope(self, place: Served, options: ListOptions | None = None) -> Scope:
        if not place.namespaced:
            return [None]
        for narrowing in (options, self._narrowed.get(place[:2])):
            if narrowing is not None and narrowing.namespace:
                return [narrowing.namespace]
        return self._everywhere

    def _read(
        self,
        place: Served,
        scope: Scope,
        options: ListOptions | None = None,
        need: Necessity = Necessity.CERTAIN,
    ) -> None:
        name = _name(options, self._narrowed.get(place[:2]))
        self._grant(place, scope, "list watch", need, name=name)
        self._grant(place, scope, "get", min(need, Necessity.POSSIBLE), name=name)

    def _events(self, scope: Scope) -> None:
        events = Served("events.k8s.io", "events", True, False)
        self._grant(events, scope, "create patch", Necessity.POSSIBLE)

    def _add_rule(self, rule: Mapping[str, list[str]]) -> None:
        verbs, names = rule["verbs"], rule.get("resourceNames") or [""]
        for url, verb in product(rule.get("nonResourceURLs", ()), verbs):
            self._add(Permission(None, None, url, "", verb), Necessity.CERTAIN)
        for group, resource in product(rule.get("apiGroups", [""]), rule.get("resources", ())):
            wide = self._fixed and self._is_cluster_scoped(group, resource)
            for namespace, name, verb in product(
                [None] if wide else self._everywhere, names, verbs
            ):
                need = Necessity.UNCHECKED if self._selects else Necessity.CERTAIN
                self._add(Permission(namespace, group, resource, name, verb), need)

    def _is_cluster_scoped(self, group: str, resource: str) -> bool:
        from controllerkit.kinds import lookup

        plural = resource.partition("/")[0]
        for place in self._places.values():
            if place[:2] == (group, plural):
                return not place.namespaced
        info = lookup(f"{plural}.{group}") if "/" not in group else None
        return info is not None and info.gvk.group == group and not info.namespaced

    def _grant(
        self,
        place: Served,
        scope: Scope,
        verbs: str,
        need: Necessity = Necessity.CERTAIN,
        suffix: str = "",
        *,
        name: str = "",
    ) -> None:
        if self._selects and place.namespaced and scope is self._everywhere:
            need = Necessity.UNCHECKED  # It may be granted in each namespace as that is made.
        for namespace, verb in product(scope, verbs.split()):
            self._add(
                Permission(namespace, place.group, place.plural + suffix, "", verb), need, name
            )

    def _add(self, permission: Permission, need: Necessity, name: str = "") -> None:
        self.permissions[permission] = max(need, self.permissions.get(permission, need))
        least = permission._replace(name=name) if name else permission
        self.instead.setdefault(permission, set()).add(least)


def _has_context(controller: Controller) -> bool:
    return takes_context(controller.reconcile) or controller.finalizer is not None


def _name(*options: ListOptions | None) -> str:
    """The name to which a field selector limits a watch. A Role may be limited to it too."""
    required = (r for each in options if each for r in each.field_selector.requirements)
    return next((r.value for r in required if r.equal and r.path == "metadata.name"), "")
