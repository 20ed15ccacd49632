"""What a manager can be given to run, for type checkers. `name_of` checks the same at run time."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from controllerkit.controller import Reconciler

if TYPE_CHECKING:
    from controllerkit.manager.manager import Manager


class HasRun(Protocol):
    def run(self, manager: "Manager", /) -> object: ...


AnyRunnable: TypeAlias = (
    Reconciler[Any] | AbstractAsyncContextManager[Any] | HasRun | Callable[["Manager"], object]
)
