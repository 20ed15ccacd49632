"""The manager's `namespaces`, as one boundary for every read and for a run's writes.

Outside it lie only the namespace of the object at hand, those that `options` name, and the
operator's own. Sets and `ctx.client` do not ask.
"""

from collections.abc import Collection, Sequence

import msgspec

from controllerkit.client import Client
from controllerkit.errors import PermanentError
from controllerkit.objects import ListOptions, has_blank_namespace
from controllerkit.watch import Pool


class Caller(msgspec.Struct, frozen=True, gc=False):
    """On whose behalf a read or a write is made.

    `home` is the namespace of the object that is reconciled or admitted, if it has one, and `named`
    are those in its controller's `options`. `home_is_open` says that it may reach `home` even
    outside the scope, as the last run in a namespace that has left must.
    """

    home: str
    named: Collection[str]
    home_is_open: bool = True


class OutsideScope(PermanentError):
    """The namespace is one that the manager was told to leave alone."""


class Scope:
    """`given` is the manager's `namespaces`. The pool knows which those are at present."""

    def __init__(
        self, pool: Pool, client: Client, given: Sequence[str] | ListOptions | None
    ) -> None:
        self._pool = pool
        self._client = client
        self._given_one = isinstance(given, Sequence) and len(given) == 1

    def check(self, caller: Caller, namespace: str, action: str) -> None:
        """Raise unless the caller may reach into `namespace`."""
        pool = self._pool
        if not (
            pool.includes(namespace)
            or namespace in ("", self._client.namespace)
            or (namespace == caller.home and caller.home_is_open)
            or namespace in caller.named
            or namespace in pool.configured_namespaces
        ):
            raise OutsideScope(
                f'cannot {action}: "{namespace}" is outside the manager\'s `namespaces`; add it '
                "to them, or use the client, which they do not confine"
            )

    def check_list(self, caller: Caller, options: ListOptions | None, kind: object) -> None:
        """Raise unless this list of a namespaced kind says where, and may look there."""
        if options is not None and options.namespace:
            if not self._pool.includes(options.namespace):
                self.check(caller, options.namespace, f"list {kind}")
        elif options is not None and options.all_namespaces:
            return
        elif caller.home and not (self._given_one and self._pool.namespaces == (caller.home,)):
            raise PermanentError(
                f"a list of {kind} must say where: pass ck.ListOptions(key.namespace) for this "
                "object's namespace, or ck.ListOptions(ck.ALL_NAMESPACES) for every tenant's"
            )
        elif options is not None and has_blank_namespace(options) and not self._is_one():
            raise PermanentError(
                f"a list of {kind} was given an empty namespace, as from a field that is not set: "
                "pass a name, or ck.ListOptions(ck.ALL_NAMESPACES) for every tenant's"
            )

    def left_behind(self, caller: Caller) -> str | None:
        """The caller's namespace, if the scope no longer has it.

        A list of all namespaces still covers that one, or a last run would take it for empty.
        """
        home = caller.home if caller.home_is_open else ""
        return home if home and not (self._pool.includes(home) or home in caller.named) else None

    def spanned(self, caller: Caller) -> Sequence[str | None]:
        """What a list of all namespaces covers. `None` stands for the whole cluster."""
        if (names := self._pool.namespaces) is None:
            return (None,)
        return (*names, home) if (home := self.left_behind(caller)) else names

    def _is_one(self) -> bool:
        return self._given_one and len(self._pool.namespaces or ()) == 1
