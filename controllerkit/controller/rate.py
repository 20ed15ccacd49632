"""The limit on how often a controller starts a run."""

from dataclasses import dataclass

from controllerkit._checks import check_positive


@dataclass(frozen=True)
class Rate:
    """At most `per_second` runs start in a second, after a first `burst` that starts at once.

    The burst builds up again while fewer start. Each controller that is given it counts alone.
    """

    per_second: float
    burst: int = 1

    def __post_init__(self) -> None:
        check_positive("a rate", self.per_second)
        if isinstance(self.burst, bool) or not isinstance(self.burst, int) or self.burst < 1:
            raise ValueError(f"burst must be a whole number, 1 or more, got {self.burst!r}")

    def __str__(self) -> str:
        return f"{self.per_second:g} a second"
