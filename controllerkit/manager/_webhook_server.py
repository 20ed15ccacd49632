"""What a manager needs to know of a webhook server, which is defined in a layer above it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from controllerkit._metrics import Histogram
from controllerkit.objects import Kind

Sample = tuple[str, dict[str, str], float | Histogram]  # A metric's name, labels and value.


class WebhookServer(ABC):
    """A service that the API server calls.

    One that `converts` opens without waiting for caches, since listing its kinds takes conversions.
    The kinds in `reads` are cached before the manager is ready.
    """

    converts: bool
    reads: Sequence[Kind]

    @abstractmethod
    def join(self, manager: Any) -> None:
        """Called before it is entered."""

    @abstractmethod
    def trouble(self) -> str:
        """What `health()` shows as its reason. The manager stays ready."""

    @abstractmethod
    def samples(self) -> Iterable[Sample]: ...
