"""`Fleet`, the user's handle on the clusters. `fleet_members.py` carries out its changes."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from controllerkit.client import Client
from controllerkit.controller import check_printable_name, policy_rule
from controllerkit.manager.arguments import check_type
from controllerkit.objects import ListOptions, refuse_blank_namespace

if TYPE_CHECKING:
    from controllerkit.manager.fleet.fleet_members import Members


class Fleet:
    """Named clusters that a manager works on, beside its own cluster, the hub.

    With `secrets`, each matching Secret of the hub is a cluster of its name, and has a kubeconfig
    under `kubeconfig` or `value`, which may name a `proxy-url` only with `allow_proxy`. `rbac` and
    `hub_rbac` add rules, as in a Role, to those generated for the members and for the hub: they
    cover what is done through `ctx.on` and `ctx.hub`.

    Secrets in two namespaces that share a name get an Event. A cluster is known by its UID, not its
    URL, so finished tasks and waiting keys outlast a new kubeconfig for the same cluster. One that
    falls silent delays a reconcile by about 4 s, once, and then counts as down.
    """

    def __init__(
        self,
        secrets: ListOptions | None = None,
        *,
        allow_proxy: bool = False,
        rbac: Iterable[Mapping[str, Any]] = (),
        hub_rbac: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        if secrets is not None:
            check_type("secrets", secrets, ListOptions, "(namespace, labels=...)")
            refuse_blank_namespace(secrets, "a fleet's `secrets`")
        self.secrets, self.allow_proxy = secrets, allow_proxy
        self.rbac = tuple(map(policy_rule, rbac))
        self.hub_rbac = tuple(map(policy_rule, hub_rbac))
        self._clients: dict[str, Client] = {}  # Those that were put by hand.
        self._membership: Members | None = None

    async def put(self, name: str, client: Client) -> None:
        """Add a cluster, or give a known one another client. This does not wait for the cluster.

        The manager keeps the client open for as long as it is in the fleet.
        """
        check_printable_name("a cluster's name", name)
        check_type("client", client, Client)
        if self._membership is not None and self._clients.get(name) is not client:
            self._membership.put(name, client)
        self._clients[name] = client

    async def remove(self, name: str, release: bool = False) -> None:
        """Drain the cluster's controllers and close its client. Nothing in it is deleted.

        With `release`, the finalizers of `per_cluster` controllers are taken off first, without a
        clean-up. If that fails, the error is raised and the cluster stays.
        """
        if self._membership is not None:
            await self._membership.remove(name, release)
        elif release:
            raise RuntimeError("release=True needs a running manager")
        else:
            self._clients.pop(name, None)
