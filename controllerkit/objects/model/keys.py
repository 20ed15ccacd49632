"""Names of objects and of kinds. A key that passed `as_key` is safe to put in a URL's path."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from controllerkit._names import DNS_LABEL

_is_namespace = functools.lru_cache(1024)(DNS_LABEL.fullmatch)
_GVK = re.compile(
    r"(?:([a-z0-9](?:[-a-z0-9.]*[a-z0-9])?)/)?([a-z][-a-z0-9]*)/([A-Za-z][-A-Za-z0-9]*)"
)


class Key(NamedTuple):
    """An object's namespace and name. The namespace of a cluster-scoped object is `""`."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @classmethod
    def parse(cls, text: str) -> "Key":
        """Read `namespace/name` or `name`."""
        namespace, slash, name = text.rpartition("/")
        if "/" in namespace or (slash and not namespace):
            raise ValueError(f'{text!r} is not a key: write "namespace/name" or "name"')
        return as_key(name, namespace)

    @classmethod
    def of(cls, obj: Any) -> "Key":
        """The key of a `Resource`, a kubernetes_asyncio model or a dict."""
        # Asking `Mapping` is slow, and a struct never is one.
        is_struct = hasattr(obj, "__struct_fields__")
        if type(obj) is dict or (not is_struct and isinstance(obj, Mapping)):
            fields = obj.get("metadata") or {}
            return cls(fields.get("namespace") or "", fields.get("name") or "")
        if isinstance(obj, type) or not hasattr(obj, "metadata"):
            raise not_an_object(obj)
        meta = obj.metadata
        return cls("", "") if meta is None else cls(meta.namespace or "", meta.name or "")


class GVK(NamedTuple):
    """A kind's API group, version and name. The core group is `""`."""

    group: str
    version: str
    kind: str

    def __str__(self) -> str:
        return f"{self.api_version}/{self.kind}"

    @property
    def api_version(self) -> str:
        """`apps/v1`, or `v1` for the core group."""
        return f"{self.group}/{self.version}" if self.group else self.version

    @classmethod
    def parse(cls, text: str) -> "GVK":
        """Read `apps/v1/Deployment` or `v1/Pod`."""
        found = _GVK.fullmatch(text)
        if found is None:
            raise ValueError(
                f"{text!r} is not a kind: write group/version/Kind, "
                'such as "apps/v1/Deployment" or "v1/Pod"'
            )
        return cls(found[1] or "", found[2], found[3])


def not_an_object(value: object, struct: str = "Resource") -> TypeError:
    """The error for a value that has none of an object's three shapes."""
    what = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
    return TypeError(f"expected a {struct}, a kubernetes_asyncio model or a dict, not {what}")


def check_namespace(namespace: str) -> None:
    """Raise unless this is `""` or a name that a namespace can have."""
    if not isinstance(namespace, str):
        raise TypeError(f"a namespace is a string, not {type(namespace).__name__}")
    if namespace and not _is_namespace(namespace):
        raise ValueError(
            f"{namespace!r} is not a namespace: use up to 63 lower-case letters, digits and "
            "inner hyphens"
        )


def as_key(key: Key | str, default_namespace: str) -> Key:
    """Validate a key. A string is only a name, so it never leaves the default namespace."""
    if isinstance(key, str):
        key = Key(default_namespace, key)
    elif not isinstance(key, Key):
        raise TypeError(f"expected a Key or a name, not {type(key).__name__}")
    namespace, name = key
    if not isinstance(name, str):
        raise TypeError(f"a name is a string, not {type(name).__name__}")
    if "/" in name:
        raise ValueError(
            f'the name {name!r} contains "/"; for another namespace pass Key(namespace, name)'
        )
    if name in ("", ".", "..") or "%" in name:
        raise ValueError(f'{name!r} is not a name: it is empty, "." or "..", or contains "%"')
    check_namespace(namespace)
    return key
