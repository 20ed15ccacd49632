"""What a manager needs to know of a webhook server, which is defined in a layer above it."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from controllerkit._measurements import Histogram
from controllerkit.client import Client
from controllerkit.objects import GVK, Kind, Resource

Sample = tuple[str, dict[str, str], float | Histogram]  # A metric's name, labels and value.


class WebhookEndpoints(Protocol):
    """The side of a webhook server that faces its manager, and is not public."""

    #: If true, the server opens before the caches sync, since listing its kinds needs conversions.
    converts: bool
    #: The kinds that its hooks read. They are cached before the manager is ready.
    reads: Sequence[Kind]
    #: The kinds that its hooks are called about.
    reviews: Sequence[Kind]
    #: The classes of each kind that it converts, conversion hub first.
    versions: Sequence[Sequence[type[Resource]]]
    #: Whether it makes its own certificate, and so writes a Secret and the `caBundle`s.
    self_signed: bool
    #: The manager sets these before it enters the server. The client is not fenced.
    manager: Any
    client: Client | None

    def trusting(self, configuration: str) -> list[tuple[GVK, str]]:
        """The objects that hold its `caBundle`, given the name of its webhook configurations."""

    def failure_summary(self) -> str:
        """The reason that `health()` shows for the server. The manager stays ready."""

    def samples(self) -> Iterable[Sample]: ...


class WebhookServer:
    """A runnable that the API server calls."""

    def __init__(self, endpoints: WebhookEndpoints) -> None:
        self._endpoints = endpoints


def endpoints_of(server: WebhookServer) -> WebhookEndpoints:
    return server._endpoints
