"""The paths of one webhook server, and what its manager reads of them for health and metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from controllerkit._text import abridged
from controllerkit.admission._conversion import Conversion
from controllerkit.admission._converter import Converter
from controllerkit.admission._counters import Traffic
from controllerkit.admission._hooks import Hook, Mutator
from controllerkit.admission._review import Admission
from controllerkit.client import Client
from controllerkit.manager import Manager, Sample
from controllerkit.objects import GVK, Kind, Resource, crd_name

_FAILURES_SHOWN = 10
_CRD = GVK("apiextensions.k8s.io", "v1", "CustomResourceDefinition")

Endpoint = Admission | Conversion


class Endpoints:
    """One endpoint for each admission hook, and one for all converters."""

    def __init__(self, hooks: Sequence[Hook], converters: Iterable[Converter]) -> None:
        self.conversion = Conversion(converters)
        self.converts = bool(self.conversion.kinds)
        self.reads: Sequence[Kind] = tuple(dict.fromkeys(k for hook in hooks for k in hook.reads))
        self.reviews: Sequence[Kind] = [hook.kind for hook in hooks]
        self.versions: Sequence[Sequence[type[Resource]]] = [
            list(each.classes) for each in self.conversion.kinds.values()
        ]
        self.self_signed = False
        self.manager: Manager | None = None
        self.client: Client | None = None
        self._hooks = hooks
        self._traffic: list[Traffic] = []

    def open(self) -> list[tuple[Endpoint, Traffic]]:
        """Make the endpoints for one start of the server, each with fresh counters."""
        endpoints: list[Endpoint] = [Admission(hook, self.manager) for hook in self._hooks]
        if self.converts:
            endpoints.append(self.conversion)
        self._traffic = [Traffic(endpoint.path) for endpoint in endpoints]
        return list(zip(endpoints, self._traffic, strict=True))

    def trusting(self, configuration: str) -> list[tuple[GVK, str]]:
        sorts = {"Mutating" if isinstance(x, Mutator) else "Validating" for x in self._hooks}
        return [
            (
                GVK("admissionregistration.k8s.io", "v1", f"{sort}WebhookConfiguration"),
                configuration,
            )
            for sort in sorted(sorts)
        ] + [(_CRD, crd_name(classes[0])) for classes in self.versions]

    def failure_summary(self) -> str:
        messages = [each.message for each in self.conversion.failures()]
        return "; ".join(abridged(messages, _FAILURES_SHOWN))

    def samples(self) -> Iterator[Sample]:
        for traffic in self._traffic:
            yield from traffic.samples()
        for kind, count in self.conversion.failed.items():
            yield "controllerkit_conversion_failures_total", {"kind": kind}, count
        for kind, count in Counter(each.kind for each in self.conversion.failures()).items():
            yield "controllerkit_unconvertible_object", {"kind": kind}, count
