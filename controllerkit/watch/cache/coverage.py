"""Whether a cache can answer a query. A list is complete, or it raises."""

from collections.abc import Collection

from controllerkit.errors import PermanentError
from controllerkit.objects import FieldSelector, ListOptions, Selector
from controllerkit.watch.cache.cache_options import CacheOptions
from controllerkit.watch.cache.store import Query

_IN_EVERY_ENTRY = ("metadata.name", "metadata.namespace")


def answerable(
    name: str, spec: CacheOptions, query: Query, scope: Collection[str] | None, among_held: bool
) -> Query:
    """See `Cache.complete`."""
    held = spec.options or ListOptions()
    asked = _within(held, query) if among_held else query
    if lacking := _lacking(held.replace(raw=None) if among_held else held, asked, scope):
        raise PermanentError(
            f"cannot list {name} ({query}): its cache is narrowed to {lacking}, so the list could "
            "be incomplete; narrow the list's options as far, or widen the cache (if a "
            "controller's `options` narrow it, name the kind in `reads`)"
        )
    # The server has checked these terms, and the entries may have lost the fields.
    rest = [
        each for each in query.fields.requirements if each not in held.field_selector.requirements
    ]
    for path, _, _ in rest:
        if path in _IN_EVERY_ENTRY:
            continue
        if spec.transform or (spec.metadata_only and not path.startswith("metadata.")):
            keeps = "what a transform returns" if spec.transform else "only metadata"
            raise PermanentError(
                f'cannot list {name} ({query}): its cache keeps {keeps}, so "{path}" may be '
                "missing there; select by labels or by an index"
            )
    return query._replace(fields=FieldSelector(tuple(rest)))


def _within(held: ListOptions, query: Query) -> Query:
    """`query`, with the terms of `held` about each label and field on which it is silent."""
    keys = {each.key for each in query.labels.requirements}
    paths = {each.path for each in query.fields.requirements}
    labels = tuple(each for each in held.label_selector.requirements if each.key not in keys)
    fields = tuple(each for each in held.field_selector.requirements if each.path not in paths)
    return query._replace(
        labels=query.labels & Selector(labels), fields=query.fields & FieldSelector(fields)
    )


def _lacking(held: ListOptions, query: Query, scope: Collection[str] | None) -> str:
    """What the cache selects by and the query does not."""
    asked = scope if query.namespace is None else (query.namespace,)
    parts = []
    if held.namespace and (asked is None or any(each != held.namespace for each in asked)):
        parts.append(f'the namespace "{held.namespace}"')
    if not query.labels.implies(held.label_selector):
        parts.append(f'the labels "{held.labels}"')
    if not query.fields.implies(held.field_selector):
        parts.append(f'the fields "{held.fields}"')
    if held.raw:
        parts.append(f"the parameters {held.raw}")
    return " and ".join(parts)
