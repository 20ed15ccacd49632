"""The type of a kind's objects, which ties a callback to the kind that it is given with.

A bare `ck.Finalizer` takes it for `Any`. Python 3.11's own `TypeVar` has no such default, so type
checkers get the one from `typing_extensions`, which they know without its being installed.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Obj = TypeVar("Obj", default=Any)
    Obj_contra = TypeVar("Obj_contra", contravariant=True, default=Any)
else:
    from typing import TypeVar

    Obj = TypeVar("Obj")
    Obj_contra = TypeVar("Obj_contra", contravariant=True)
