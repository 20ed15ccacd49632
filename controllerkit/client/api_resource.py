"""Where a kind lives on the server, and the description of one write."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol
from urllib.parse import quote

from controllerkit._opaque import Opaque
from controllerkit.errors import PermanentError
from controllerkit.objects import GVK, Key

PatchType = Literal["merge", "json", "strategic"]
Verb = Literal["create", "update", "apply", "patch", "delete"]


def segment(text: str) -> str:
    """Encode one segment of a path, which must not be able to name another."""
    if text.isascii() and text.replace("-", "").replace(".", "").isalnum():
        return text
    if text in ("", ".", "..") or "/" in text:
        raise ValueError(f"{text!r} cannot be a name: it is empty, only dots, or has a slash")
    return quote(text, safe="")


def group_path(group: str, version: str) -> str:
    return f"/apis/{segment(group)}/{segment(version)}" if group else f"/api/{segment(version)}"


@dataclass(frozen=True)
class ApiResource:
    """A kind as the server serves it."""

    gvk: GVK
    plural: str
    namespaced: bool
    verbs: frozenset[str] = frozenset()
    subresources: frozenset[str] = frozenset()

    @property
    def scope(self) -> Literal["Namespaced", "Cluster"]:
        return "Namespaced" if self.namespaced else "Cluster"

    @cached_property
    def _path(self) -> tuple[str, str]:
        """What comes before a namespace, and after it."""
        return group_path(self.gvk.group, self.gvk.version), segment(self.plural)

    def __str__(self) -> str:
        return f"{self.plural}.{self.gvk.group}" if self.gvk.group else self.plural


def path_of(
    resource: ApiResource,
    namespace: str | None,
    name: str | None = None,
    subresource: str | None = None,
) -> str:
    path, plural = resource._path
    if namespace and resource.namespaced:
        path = f"{path}/namespaces/{segment(namespace)}"
    path = f"{path}/{plural}"
    if name is None:
        return path
    path = f"{path}/{segment(name)}"
    return f"{path}/{segment(subresource)}" if subresource else path


def phrase(
    verb: str,
    resource: ApiResource,
    namespace: str | None,
    name: str = "",
    subresource: str | None = None,
) -> str:
    """Name a request for an error: `list secrets in namespace "shop"`."""
    text = f"{verb} {resource}/{subresource}" if subresource else f"{verb} {resource}"
    if name:
        text += f' "{name}"'
    if not resource.namespaced:
        return text
    return f'{text} in namespace "{namespace}"' if namespace else f"{text} in all namespaces"


class Write(Opaque):
    """One write. `body` is JSON-shaped, and `key.name` is empty for a generated name.

    With `source`, the code's own form of the body, a field in it that the server does not know is
    an error. `ours` are paths in it that we added, such as `"status.observedGeneration"`.
    `initial` are the parsed paths of an apply whose values are left to other writers.
    """

    verb: Verb
    resource: ApiResource
    key: Key
    body: Any = None
    subresource: str | None = None
    patch_type: PatchType | None = None
    force: bool = False
    dry_run: bool = False
    field_manager: str | None = None
    source: Any = None
    ours: tuple[str, ...] = ()
    initial: Sequence[tuple[object, ...]] = ()


class WriteHooks(Protocol):
    """Lets a manager fence the writes of its view of a client, and see their results."""

    def before_write(self, write: Write) -> None:
        """Called right before each attempt goes out, after all waiting. Raise to stop it."""

    def is_reconciled(self, write: Write) -> bool:
        """Whether it is for the object that the caller reconciles, which no apply may create."""

    async def after_write(self, write: Write, reply: bytes | None) -> None:
        """Called after a success, except a dry run's. `reply` is `None` if nothing was deleted."""

    def after_failure(self, write: Write, may_have_landed: bool) -> None:
        """Called for a write that may have been stored after all, and for one that conflicted."""


def not_created_by_apply(write: Write) -> PermanentError:
    return PermanentError(
        f'{write.resource.gvk.kind} "{write.key}" does not exist, and no apply creates the '
        "reconciled object; return when `ctx.get` gives None, or use `client.create`"
    )
