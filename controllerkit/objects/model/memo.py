"""Remembers what is derived from a class, without keeping every class ever made alive."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def per_class(function: F) -> F:
    """A bounded cache that, unlike `lru_cache`, keeps the function's signature for mypy."""
    return cast(F, functools.lru_cache(maxsize=2048)(function))
