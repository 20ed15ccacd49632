"""The order in which a set's kinds are applied, and the sending of one phase's objects at once."""

import asyncio
import enum
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from controllerkit._tasks import together
from controllerkit.errors import ApiError, Error, LeadershipLost, Unreachable
from controllerkit.objects import GVK

_AT_ONCE = 32
_YIELD_EVERY = 8


class Phase(enum.IntEnum):
    """An object may need those of earlier phases, both to be accepted and to be finalized."""

    DEFINITIONS = enum.auto()
    POLICIES = enum.auto()
    CONFIGURATION = enum.auto()
    WORKLOADS = enum.auto()
    CUSTOM = enum.auto()
    # These send other requests through a Pod that is not running yet, so they go last.
    WEBHOOKS = enum.auto()


_KINDS = {
    Phase.DEFINITIONS: "Namespace CustomResourceDefinition",
    Phase.POLICIES: """
        ServiceAccount Role ClusterRole ResourceQuota LimitRange NetworkPolicy PersistentVolume
        PriorityClass RuntimeClass StorageClass IngressClass
    """,
    Phase.WORKLOADS: """
        Deployment StatefulSet DaemonSet ReplicaSet ReplicationController Job CronJob Pod
    """,
    Phase.WEBHOOKS: """
        MutatingWebhookConfiguration ValidatingWebhookConfiguration APIService
        MutatingAdmissionPolicyBinding ValidatingAdmissionPolicyBinding
    """,
}
_PHASES = {kind: phase for phase, kinds in _KINDS.items() for kind in kinds.split()}
# The built-in groups that have a dot. Others that end in k8s.io, such as Gateway API's, are CRDs.
_OWN_GROUPS = {
    f"{name}.k8s.io"
    for name in (
        *("admissionregistration", "apiextensions", "apiregistration", "certificates"),
        *("coordination", "discovery", "events", "flowcontrol.apiserver", "networking", "node"),
        *("rbac.authorization", "resource", "scheduling", "storage"),
    )
}


class _HasKind(Protocol):
    @property
    def gvk(self) -> GVK: ...


T = TypeVar("T", bound=_HasKind)


def is_built_in(gvk: GVK) -> bool:
    return "." not in gvk.group or gvk.group in _OWN_GROUPS


def in_phases(items: Iterable[T]) -> dict[Phase, list[T]]:
    """The phases that have objects, first to last."""
    phases = defaultdict(list)
    for item in items:
        built_in = is_built_in(item.gvk)
        phase = _PHASES.get(item.gvk.kind, Phase.CONFIGURATION) if built_in else Phase.CUSTOM
        phases[phase].append(item)
    return dict(sorted(phases.items()))


class Failures:
    """The objects that were refused in one call. Each is tried, and one error names them all."""

    def __init__(self, doing: str) -> None:
        self._doing = doing
        self._errors: list[tuple[str, Error]] = []
        self._unanswered = 0

    def __bool__(self) -> bool:
        return bool(self._errors)

    @property
    def are_refusals(self) -> bool:
        """Whether there are failures, and none of them may have been a write that went through."""
        return bool(self._errors) and all(
            isinstance(error, ApiError) and error.status < 500 for _, error in self._errors
        )

    def add(self, what: object, error: Error) -> None:
        self._errors.append((str(what), error))

    async def attempt(self, items: Sequence[T], work: Callable[[T], Awaitable[None]]) -> None:
        """Run `work` for each item, several at once, and collect the errors.

        It stops early only when the rest would fail too: the Lease is lost, or the server has left
        many requests unanswered.
        """
        pending = iter(items)

        async def worker() -> None:
            for count, item in enumerate(pending, 1):
                try:
                    await work(item)
                except LeadershipLost:
                    raise
                except Error as error:
                    self._unanswered += isinstance(error, Unreachable)
                    if self._unanswered >= _AT_ONCE:
                        raise
                    self.add(item, error)
                if count % _YIELD_EVERY == 0:
                    await asyncio.sleep(0)  # Cached work never yields to the loop by itself.

        if len(items) == 1:
            await worker()
        else:
            await together(worker() for _ in items[:_AT_ONCE])

    def check(self) -> None:
        """Raise an error of the narrowest class that all failures share, if there are any."""
        if not self._errors:
            return
        errors = [error for _, error in self._errors]
        causes = "; ".join(sorted(f"{what}: {error}" for what, error in self._errors))
        count = "1 object" if len(errors) == 1 else f"{len(errors)} objects"
        message = f"cannot {self._doing}: {count} failed: {causes}"
        first = errors[0]
        shared = next(
            cls
            for cls in type(first).__mro__
            if cls.__module__ == Error.__module__ and all(isinstance(e, cls) for e in errors)
        )
        if isinstance(first, ApiError) and issubclass(shared, ApiError):
            details = first.details if len(set(map(_cause_types, errors))) == 1 else None
            raise shared(message, first.status, first.reason, details, first.retry_after)
        raise shared(message)


def _cause_types(error: Error) -> frozenset[str]:
    """The reasons in an error's causes, by which a controller knows a terminating namespace."""
    causes = error.details.get("causes") if isinstance(error, ApiError) else None
    return frozenset(str(cause.get("reason")) for cause in causes or ())
