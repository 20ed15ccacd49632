"""Checks of arguments that several layers take, so that a mistake reads the same everywhere."""

import math


def check_positive(name: str, number: float | None, *, optional: bool = False) -> None:
    """Refuse anything but a finite number above zero, or with `optional` also `None`."""
    if number is None and optional:
        return
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} must be a positive number, got {number!r}")
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a positive number and finite, got {number!r}")
