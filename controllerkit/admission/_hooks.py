"""What a user declares: hooks, and what their functions are given and may raise."""

import builtins
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypedDict, TypeVar, Unpack, overload

from controllerkit._calls import must_await_methods
from controllerkit._names import DNS_SUBDOMAIN, LABEL_VALUE
from controllerkit._text import suggestion
from controllerkit.cluster import Cluster
from controllerkit.controller import checked_kinds
from controllerkit.errors import Error
from controllerkit.manager import Manager, hub_of
from controllerkit.objects import GVK, Key, Kind, LabelSelector, ListOptions, Selector, gvk_of
from controllerkit.watch import IndexValue

T = TypeVar("T")

_CONDITION_NAME = re.compile(f"([-a-z0-9.]+/)?{LABEL_VALUE.pattern}")
_MAX_NAME = 150
_MAX_CONDITIONS = 64
# Their reviews hold a Scale, an Eviction and so on, which a hook for the parent cannot read.
_OF_ANOTHER_KIND = ("binding", "eviction", "scale", "token")


class Deny(Error):
    """Raise this from a hook to refuse the request. The requester sees the message."""

    def __init__(self, message: str, *, code: int = 403) -> None:
        if not 400 <= code <= 599:
            raise ValueError(f"a denial's code must be from 400 to 599, not {code}")
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class User:
    """Who made a request, as the API server authenticated them."""

    name: str
    groups: tuple[str, ...] = ()
    uid: str = ""
    extra: Mapping[str, list[str]] = field(default_factory=dict, repr=False)


@must_await_methods
@dataclass(frozen=True, kw_only=True)
class Request:
    """The request that a hook judges.

    `operation` is `CREATE`, `UPDATE` or `DELETE`. The name in `key` is empty while the server has
    yet to generate it. A hook must change nothing outside the object when `dry_run` is set.
    """

    operation: str
    key: Key
    user: User
    dry_run: bool = False
    subresource: str | None = None
    uid: str = ""
    warnings: builtins.list[str] = field(default_factory=builtins.list)
    _manager: Manager | None = field(default=None, repr=False, compare=False)

    def warn(self, message: str) -> None:
        """Show the requester a warning, whether the request is allowed or denied."""
        # A warning travels in an HTTP header: the server drops one that holds a control character.
        line = "".join(char if char.isprintable() else " " for char in message)
        self.warnings.append(" ".join(line.split()))

    @overload
    async def get(self, kind: type[T], key: Key | str) -> T | None: ...

    @overload
    async def get(self, kind: GVK | str, key: Key | str) -> dict[str, Any] | None: ...

    async def get(self, kind: Kind, key: Key | str) -> Any:
        """Read from the manager's cache. A bare name is one in the request's namespace."""
        if isinstance(key, str) and self.key.namespace:
            key = Key(self.key.namespace, key)
        return await self._reader().get(kind, key, self.key.namespace)

    @overload
    async def list(
        self, kind: type[T], options: ListOptions | None = None, index: IndexValue | None = None
    ) -> builtins.list[T]: ...

    @overload
    async def list(
        self, kind: GVK | str, options: ListOptions | None = None, index: IndexValue | None = None
    ) -> builtins.list[dict[str, Any]]: ...

    async def list(
        self, kind: Kind, options: ListOptions | None = None, index: IndexValue | None = None
    ) -> builtins.list[Any]:
        """Read the matching objects from the manager's cache. Say where, as for `ctx.list`."""
        return await self._reader().list(kind, options, index, self.key.namespace)

    def _reader(self) -> Cluster:
        if self._manager is None:
            raise RuntimeError("cached reads need a Manager that has the Webhooks as a runnable")
        return hub_of(self._manager)


class HookOptions(TypedDict, total=False):
    """The keywords of `Validator` and `Mutator`."""

    name: str
    operations: Iterable[Literal["CREATE", "UPDATE", "DELETE"]]
    subresources: Iterable[str]
    labels: str | Mapping[str, str] | LabelSelector
    match_conditions: Mapping[str, str] | Iterable[str | Mapping[str, str]]
    failure_policy: Literal["Fail", "Ignore"]
    reinvocation_policy: Literal["Never", "IfNeeded"]
    timeout: int
    reads: Iterable[Kind]


class Hook:
    """A function that the API server calls about one kind."""

    verb: ClassVar[str]
    _possible: ClassVar[tuple[str, ...]]

    @overload
    def __init__(
        self,
        kind: type[T],
        fn: Callable[[T | None, T, Request], Awaitable[None] | None],
        **options: Unpack[HookOptions],
    ) -> None: ...

    @overload
    def __init__(
        self,
        kind: GVK | str,
        fn: Callable[[dict[str, Any] | None, dict[str, Any], Request], Awaitable[None] | None],
        **options: Unpack[HookOptions],
    ) -> None: ...

    def __init__(self, kind: Kind, fn: Callable[..., Any], **options: Unpack[HookOptions]) -> None:
        what = type(self).__name__
        known = HookOptions.__annotations__
        for option in sorted(options.keys() - known):
            raise TypeError(f'{what} has no keyword "{option}"{suggestion(option, known)}')
        if not callable(fn):
            raise TypeError(f"{what} needs a function fn(old, new, request), not {fn!r}")
        self.kind = kind
        self.fn = fn
        self.gvk = gvk_of(kind)
        self.name = options.get("name", self._default_name())
        self.operations = _words(options.get("operations", ("CREATE", "UPDATE")))
        self.subresources = _words(options.get("subresources", ()))
        self.labels = Selector.parse(options.get("labels"))
        self.failure_policy = options.get("failure_policy", "Fail")
        self.match_conditions = _conditions(options.get("match_conditions", ()))
        self.reinvocation_policy = options.get("reinvocation_policy", "Never")
        self.timeout = options.get("timeout", 10)
        self.reads = checked_kinds("reads", options.get("reads", ()))
        self._check(what)

    @property
    def path(self) -> str:
        """Where the server answers for this hook."""
        return f"/{self.verb}/{self.name}"

    def _default_name(self) -> str:
        # Not the function's name: old and new replicas must agree on the path during an upgrade.
        if self.gvk is None:
            return str(self.kind).lower()
        return f"{self.gvk.kind.lower()}.{self.gvk.group}".rstrip(".")

    def _check(self, what: str) -> None:
        check_name(self.name, f"a {what}'s name", _MAX_NAME)
        if not self.operations or not set(self.operations) <= set(self._possible):
            raise ValueError(
                f"a {what}'s operations must be some of {', '.join(self._possible)}, "
                f"not {list(self.operations)}"
            )
        for subresource in self.subresources:
            check_name(subresource, "a subresource", 63)
            if self.gvk is not None and subresource in _OF_ANOTHER_KIND:
                raise ValueError(
                    f'the subresource "{subresource}" does not carry a {self.gvk.kind}, '
                    "so every request to it would fail; leave it out"
                )
        if self.failure_policy not in ("Fail", "Ignore"):
            raise ValueError(f"failure_policy must be Fail or Ignore, not {self.failure_policy!r}")
        if (policy := self.reinvocation_policy) not in ("Never", "IfNeeded"):
            raise ValueError(f"reinvocation_policy must be Never or IfNeeded, not {policy!r}")
        if policy != "Never" and self.verb != "mutate":
            raise ValueError("only a Mutator has a reinvocation_policy: validators run last")
        if type(self.timeout) is not int or not 1 <= self.timeout <= 30:
            raise ValueError(f"timeout must be from 1 to 30 whole seconds, not {self.timeout!r}")
        if any(requirement.op in "<>" for requirement in self.labels.requirements):
            raise ValueError(f'a webhook cannot select with < or >, as in "{self.labels}"')


class Validator(Hook):
    """Calls `fn(old, new, request)`, which allows by returning and refuses by raising `Deny`.

    `old` is `None` for a create, and `new` is `None` for a delete. A plain `def` runs in a thread.

    Each hook has up to 40 threads of its own. At its `timeout` an async function is cancelled,
    while a thread runs on.

    The keywords, also of `Mutator`, are `name`, `operations`, `subresources`, `labels`,
    `match_conditions`, `failure_policy`, `timeout` and `reads`. `match_conditions` is a list of up
    to 64 CEL expressions that must all hold, or a mapping from names to them. The subresources
    `scale`, `eviction`, `binding` and `token` carry another kind, and are refused unless `kind` is
    a kubectl name.
    """

    verb = "validate"
    _possible = ("CREATE", "UPDATE", "DELETE")


class Mutator(Hook):
    """Calls `fn(old, new, request)`, which edits `new` in place or raises `Deny`.

    Only the edits reach the server, so fields that the class does not know are kept.
    """

    verb = "mutate"
    _possible = ("CREATE", "UPDATE")


def check_name(name: str, what: str, limit: int) -> None:
    """Refuse a name that cannot be part of a webhook's name and path."""
    if len(name) > limit or not DNS_SUBDOMAIN.fullmatch(name):
        raise ValueError(
            f'{what} must be at most {limit} lower-case letters, digits, "-" and ".", not {name!r}'
        )


def _conditions(given: Mapping[str, str] | Iterable[str | Mapping[str, str]]) -> dict[str, str]:
    """CEL by name. A list holds bare expressions, or entries as Kubernetes writes them."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(given, Mapping):
        pairs += given.items()
    else:
        for number, each in enumerate([given] if isinstance(given, str) else given, 1):
            entry = each if isinstance(each, Mapping) else {"expression": each}
            pairs.append((entry.get("name", f"condition-{number}"), entry.get("expression")))
    for name, expression in pairs:
        if not (isinstance(name, str) and _CONDITION_NAME.fullmatch(name)):
            raise ValueError(f'a match condition is named like "not-from-nodes", not {name!r}')
        if not (isinstance(expression, str) and expression.strip()):
            raise ValueError(f'the match condition "{name}" needs a CEL expression as text')
    if len(dict(pairs)) < len(pairs) or len(pairs) > _MAX_CONDITIONS:
        raise ValueError(f"a hook has up to {_MAX_CONDITIONS} match conditions, of different names")
    return dict(pairs)


def _words(words: Iterable[str]) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else tuple(dict.fromkeys(words))
