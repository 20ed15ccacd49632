"""From selectors, predicates and an order to SQL. Whatever a caller gave is a bound value."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from controllerkit.inventory._sqlite_file import Connection
from controllerkit.inventory._where import MAX_COMPARISONS, Predicate, Scalar, Steps, parse_path
from controllerkit.inventory._writer import as_json
from controllerkit.objects import SELECTABLE, ListOptions

MAX_ORDER = 8
_MAX_ODD_KEYS = 2

# SQLite cuts a value or a key short at a NUL, depending on its version. So NULs in JSON are
# escaped as `_without_nul` does.
_ESCAPED = (
    r"replace(replace(replace(o.body, '\\', '\u005c'), '\u0001', '\u0001\u0002'),"
    r" '\u0000', '\u0001\u0001')"
)
# SQLite refuses JSON past some depth. Such an object has no fields here, and fails no query.
_BODY = (
    r"CASE WHEN NOT json_valid(o.body) THEN NULL WHEN o.body NOT GLOB '*\u000[01]*' THEN o.body"
    f" ELSE {_ESCAPED} END"
)
_PLAIN_KEY = re.compile(r'[^"\\<>&\x00-\x1f\u2028\u2029]+')
_NUMBER = "('integer', 'real')"


class Query:
    """The objects of one kind that match. Run it within one transaction."""

    def __init__(
        self,
        kind: str,
        options: ListOptions,
        where: Predicate | None = None,
        order_by: str | Sequence[str] = (),
    ) -> None:
        if where is not None and not isinstance(where, Predicate):
            raise TypeError('where takes a predicate, such as Field("status.phase") == "Running"')
        paths: list[Any] = list(order_by) if isinstance(order_by, list | tuple) else [order_by]
        if not all(isinstance(path, str) for path in paths):
            raise TypeError('order_by takes paths, such as "-metadata.creationTimestamp"')
        if len(paths) > MAX_ORDER:
            raise ValueError(f"order_by takes at most {MAX_ORDER} fields")
        self.kind = kind
        ordered = [(parse_path(path.removeprefix("-")), path[0] == "-") for path in paths]
        self.paths = [steps for steps, _ in ordered] + (where._paths() if where is not None else [])
        labels, fields = options.label_selector, options.field_selector
        if len(labels.requirements) + len(fields.requirements) > MAX_COMPARISONS:
            raise ValueError(f"a query takes selectors of at most {MAX_COMPARISONS} terms")
        self._options = options
        self._values: dict[str, Any] = {"kind": kind}
        self._conditions = ["o.kind = :kind"]
        self._indexed_queries: list[str] = []  # Each finds a superset of the result.
        if options.namespace is not None:
            self._values["namespace"] = options.namespace
            self._conditions.append("o.namespace = :namespace")
        self._add_labels()
        self._add_fields()
        if where is not None:
            self._conditions.append(self._predicate(where))
        # A missing field counts as minus infinity, since NULL would compare with nothing.
        self._order = [
            (f"coalesce({self._field(steps)[1]}, -9e999)", down) for steps, down in ordered
        ] + [("o.namespace", False), ("o.name", False)]
        identity = repr((self._conditions, self._order, self._values))
        self._identity = hashlib.sha256(identity.encode()).hexdigest()[:16]

    async def count(self, db: Connection) -> int:
        count: int = await db.value(f"SELECT count(*) {await self._source(db)}", self._values)
        return count

    async def page(self, db: Connection) -> tuple[list[int], str | None]:
        """The ids of one page in order, and the token for the next if there is more."""
        limit, token = self._options.limit, self._options.continue_token
        after = self._after(token) if token else "1"
        order = ", ".join(f"{term} DESC" if down else term for term, down in self._order)
        self._values["limit"] = min(limit, 2**62) + 1 if limit else -1
        ids: list[int] = json.loads(
            await db.value(
                f"SELECT json_group_array(id) FROM (SELECT o.id {await self._source(db)}"
                f" AND {after} ORDER BY {order} LIMIT :limit)",
                self._values,
            )
        )
        if not limit or len(ids) <= limit:
            return ids, None
        terms = ", ".join(term for term, _ in self._order)
        [last] = await db.run(
            f"SELECT {terms} FROM objects AS o WHERE id = {self._bind(ids[limit - 1])}",
            self._values,
        )
        position = json.dumps([self._identity, *last], separators=(",", ":"))
        return ids[:limit], base64.urlsafe_b64encode(position.encode()).decode().rstrip("=")

    async def _source(self, db: Connection) -> str:
        """Start from the label with the fewest objects, unless the namespace has fewer still.

        SQLite has no statistics for single values, so count, but only as far as is needed to
        tell. If every label is common, walking the kind in key order fills a page sooner.
        """
        tables = "objects AS o"
        queries = list(self._indexed_queries)
        if queries and self._options.namespace is not None:
            queries.append("SELECT 1 FROM objects WHERE kind = :kind AND namespace = :namespace")
        for most in (256, 2048, 16384) if queries else ():
            counts = [
                await db.value(f"SELECT count(*) FROM ({query} LIMIT {most})", self._values)
                for query in queries
            ]
            if min(counts) < most:
                if (best := counts.index(min(counts))) < len(self._indexed_queries):
                    tables = f"({queries[best]}) AS l CROSS JOIN objects AS o ON o.id = l.object"
                break
        return f"FROM {tables} WHERE {' AND '.join(self._conditions)}"

    def _bind(self, value: object) -> str:
        name = f"v{len(self._values)}"
        self._values[name] = value
        return f":{name}"

    def _among(self, values: Sequence[object]) -> str:
        return f"IN (SELECT value FROM json_each({self._bind(as_json(values))}))"

    def _add_labels(self) -> None:
        for key, op, values in self._options.label_selector.requirements:
            test = f"key = {self._bind(key)}"
            if op in ("in", "notin"):
                test += f" AND value {self._among(sorted(values))}"
            elif op in ("<", ">"):
                [bound] = values
                test += (
                    " AND value GLOB '*[0-9]' AND ltrim(value, '+-') NOT GLOB '*[^0-9]*'"
                    " AND typeof(value + 0) = 'integer'"
                    f" AND value + 0 {'<' if op == '<' else '>'} {self._bind(int(bound))}"
                )
            found = f"EXISTS (SELECT 1 FROM json_each(o.labels) WHERE {test})"
            if op in ("notin", "!"):
                self._conditions.append(f"NOT {found}")
            else:
                self._conditions.append(found)
                self._indexed_queries.append(
                    f"SELECT object FROM labels WHERE kind = :kind AND {test}"
                )

    def _add_fields(self) -> None:
        """A field selector compares text, and a missing field is empty."""
        for path, equal, value in self._options.field_selector.requirements:
            if path in ("metadata.name", "metadata.namespace"):
                text = "o.name" if path == "metadata.name" else "o.namespace"
                wanted: Scalar = value
            else:
                wanted = _without_nul(value)
                owner, paths, zero = SELECTABLE.get(path, ("", (), ""))
                if self.kind.split("/")[-1] != owner or "." in self.kind:
                    paths, zero = (path,), ""
                text = f"coalesce({', '.join(map(self._text, paths))}, {self._bind(zero)})"
            self._conditions.append(f"{text} {'=' if equal else '!='} {self._bind(wanted)}")

    def _text(self, path: str) -> str:
        type_, value = self._field(tuple(path.split(".")))
        return (
            f"CASE {type_} WHEN 'true' THEN 'true' WHEN 'false' THEN 'false'"
            f" ELSE nullif({value} || '', '') END"
        )

    def _field(self, steps: Steps, document: str | None = None) -> tuple[str, str]:
        """The SQL for a field's JSON type, and for its value with NULs escaped.

        The path starts at `document`, which is escaped already, or else at the body.
        """
        at = ", ".join(self._at(steps, document or _BODY))
        return f"json_type({at})", f"json_extract({at})"

    def _at(self, steps: Steps, document: str) -> tuple[str, str]:
        """The two arguments that lead a JSON function to a field."""
        route, odd = "$", 0
        for step in steps:
            if step is None:
                raise ValueError("order_by needs one value for each object, so it takes no [*]")
            if isinstance(step, int):
                route += f"[{step}]"
            elif _PLAIN_KEY.fullmatch(step):
                route += f'."{step}"'
            else:
                # Older SQLite cannot spell, or cannot find, a key that JSON stores with escapes.
                if (odd := odd + 1) > _MAX_ODD_KEYS:
                    raise ValueError(f"a path takes at most {_MAX_ODD_KEYS} keys that need escapes")
                document = (
                    "(SELECT CASE WHEN type IN ('true', 'false') THEN type"
                    f" ELSE json_quote(value) END FROM json_each({document}, {self._bind(route)})"
                    f" WHERE key = {self._bind(_without_nul(step))})"
                )
                route = "$"
        return document, self._bind(route)

    def _predicate(self, predicate: Predicate) -> str:
        op = predicate._op
        if op in ("and", "or"):
            glue = " AND " if op == "and" else " OR "
            return f"({glue.join(self._predicate(part) for part in predicate._parts)})"
        # Each [*] joins the elements of a list or a map, and the path goes on from each of them.
        steps, document, guards = predicate._path, None, []
        joins: list[str] = []
        while None in steps:
            split, name = steps.index(None), f"each{len(joins)}"
            at = ", ".join(self._at(steps[:split], document or _BODY))
            joins.append(f"json_each({at}) AS {name}")
            guards.append(f"{name}.key IS NOT NULL")  # Of a scalar, json_each gives the scalar.
            steps = steps[split + 1 :]
            document = f"CASE WHEN {name}.atom IS NULL THEN {name}.value END"
        type_, value = self._field(steps, document) if steps else (f"{name}.type", f"{name}.value")
        test = self._comparison(predicate, f"coalesce({type_}, 'null')", value)
        if joins:
            test = (
                f"EXISTS (SELECT 1 FROM {', '.join(joins)} WHERE {' AND '.join([*guards, test])})"
            )
        return f"NOT {test}" if op == "!=" else test

    def _comparison(self, predicate: Predicate, type_: str, value: str) -> str:
        """`type_` and `value` are the SQL for the field's JSON type and its value."""
        op, values = predicate._op, [_without_nul(each) for each in predicate._values]
        if op in ("<", "<=", ">", ">="):
            types = "('text')" if isinstance(values[0], str) else _NUMBER
            return f"({type_} IN {types} AND {value} {op} {self._bind(values[0])})"
        constants = [as_json(each) for each in values if isinstance(each, bool | None)]
        plain = [each for each in values if not isinstance(each, bool | None)]
        return (
            f"CASE WHEN {type_} IN ('text', 'integer', 'real') THEN {value} {self._among(plain)}"
            f" ELSE {type_} {self._among(constants)} END"
        )

    def _after(self, token: str) -> str:
        """A token is a place in the order, not an offset, so other objects cannot shift a page."""
        try:
            identity, *last = json.loads(base64.urlsafe_b64decode(token + "=="))
        except (ValueError, TypeError, RecursionError):
            identity, last = None, []
        if identity != self._identity or len(last) != len(self._order) or not all(map(_fits, last)):
            raise ValueError("the continue token is not from this query")
        *fields, namespace, name = (self._bind(value) for value in last)
        tie = f"(o.namespace, o.name) > ({namespace}, {name})"
        if self._options.namespace is not None:
            tie = f"o.name > {name}"
        decided = "".join(
            f" WHEN {term} != {value} THEN {term} {'<' if down else '>'} {value}"
            for (term, down), value in zip(self._order, fields, strict=False)
        )
        return f"CASE{decided} ELSE {tie} END" if decided else tie


def _without_nul(value: Scalar) -> Scalar:
    """Escape NULs in text. Distinct texts stay distinct, and keep their order."""
    if isinstance(value, str):
        return value.replace("\x01", "\x01\x02").replace("\0", "\x01\x01")
    return value


def _fits(value: object) -> bool:
    return isinstance(value, str | float) or (isinstance(value, int) and -(2**63) <= value < 2**63)
