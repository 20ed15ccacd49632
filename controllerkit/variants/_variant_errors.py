"""The errors of variants."""

from controllerkit.errors import Error
from controllerkit.variants._rollout import Readiness


class VariantError(Error):
    """The file is wrong, or what it asks for cannot be done safely, or it was cancelled."""


class RolloutFailed(VariantError):
    """A variant will not become ready as it is. `readiness` has the cause."""

    def __init__(self, message: str, readiness: Readiness | None = None) -> None:
        super().__init__(message)
        self.readiness = Readiness() if readiness is None else readiness
