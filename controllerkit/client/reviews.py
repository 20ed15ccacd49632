"""Asking the API server who a caller is, and what it may do. A review stores nothing."""

from typing import Generic, TypeVar

import msgspec

from controllerkit._json import Json
from controllerkit.client.client import Client
from controllerkit.errors import DecodeError

T = TypeVar("T")

# A SelfSubjectRulesReview needs a namespace. For one that cannot exist, it returns only the
# cluster-wide rules.
_NO_NAMESPACE = "controllerkit.no-namespace"


class _Review(msgspec.Struct, Generic[T]):
    status: T


class _Rule(msgspec.Struct, rename="camel"):
    verbs: list[str] | None = None
    api_groups: list[str] | None = None
    resources: list[str] | None = None
    resource_names: list[str] | None = None
    urls: list[str] | None = msgspec.field(default=None, name="nonResourceURLs")


class Granted(msgspec.Struct, rename="camel"):
    """A client's own rules. They are `incomplete` where an authorizer besides RBAC may add more."""

    resource_rules: list[_Rule] | None = None
    non_resource_rules: list[_Rule] | None = None
    incomplete: bool = False

    def allows(
        self, verb: str, group: str, resource: str | None = None, name: str | None = None
    ) -> bool:
        """`None` asks about any resource or name. The name `""` asks about every object."""
        subresource = (resource or "").partition("/")[2]
        return any(
            _has(rule.verbs, verb)
            and _has(rule.api_groups, group)
            and (resource is None or _has(rule.resources, resource, f"*/{subresource}"))
            and (name is None or not rule.resource_names or name in rule.resource_names)
            for rule in self.resource_rules or ()
        )

    def allows_url(self, verb: str, path: str) -> bool:
        return any(
            url == path or (url.endswith("*") and path.startswith(url[:-1]))
            for rule in self.non_resource_rules or ()
            if _has(rule.verbs, verb)
            for url in rule.urls or ()
        )


async def review(
    client: Client, group: str, kind: str, spec: Json, status: type[T], *, retry: bool = False
) -> T:
    """Create a review of `authentication` or `authorization`, and return its status."""
    version = f"{group}.k8s.io/v1"
    body = {"apiVersion": version, "kind": kind} | ({"spec": spec} if spec else {})
    path = f"/apis/{version}/{kind.lower()}s"
    reply = await client.raw.request("POST", path, body=body, retry=retry)
    try:
        answer: _Review[T] = msgspec.json.decode(reply, type=_Review[status])  # type: ignore[valid-type]
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DecodeError(f"the answer to a {kind} is malformed: {error}") from None
    return answer.status


async def granted_in(client: Client, namespace: str | None, *, retry: bool = False) -> Granted:
    """The client's rules in a namespace, or for `None` only those that hold everywhere."""
    spec = {"namespace": namespace or _NO_NAMESPACE}
    kind = "SelfSubjectRulesReview"
    return await review(client, "authorization", kind, spec, Granted, retry=retry)


def _has(values: list[str] | None, *wanted: str) -> bool:
    return any(each in (values or ()) for each in ("*", *wanted))
