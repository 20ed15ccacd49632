"""Random annotations, each with JSON values that it must take and others that lie near them."""

import base64
import enum
import itertools
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NewType

import msgspec
import pydantic
from msgspec import Meta
from pydantic import Field

import controllerkit as ck


class Case(NamedTuple):
    annotation: Any
    good: Callable[[], Any]
    # Values at the edge, of which the server may take any.
    near: Callable[[], Any]


class Tier(enum.Enum):
    GOLD = "gold"
    IRON = "iron"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


def encoded(size):
    return base64.b64encode(b"\xff" * size).decode()


TIME, ID = "2031-03-04T05:06:07Z", str(uuid.UUID(int=10))
POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"a": 1}}
JUNK = [None, True, 0, -1, 3, 2.0, 1.5, 1.0000000001, 2**63, 1e30, "", "a", "0", [], [None], {}]
JUNK += [{"a": None}, {"type": "a"}, ["a", "a"], "a\xa0b", "x\n", TIME]
# An annotation, what it must take, and what else to try.
ANYWHERE = [
    (str, ["", "ü"], []),
    (int, [0, -5, 2**63 - 1], []),
    (float, [0.5, 3, 1e300], []),
    (bool, [True, False], []),
    (datetime, [TIME], ["2031-03-04t05:06:07,5z", "0000-01-01T00:00:00Z", "2031-03-04T05:06:07"]),
    (date, ["2031-03-04"], ["0000-03-04", "2031-02-30"]),
    (uuid.UUID, [ID], [ID.replace("-", "", 2), ID[1:]]),
    (ck.Quantity, ["1.5Gi", "500m", "2e3"], ["1e", "1e1.5", "Gi"]),
    (Annotated[ck.Quantity, ck.Schema(pattern="(Gi|[0-9])$")], ["1Gi"], ["xGi", "1Mi"]),
    (int | str, [1, "a"], []),
    (int | float, [1, 1.5], []),
    (int | datetime, [1, TIME], []),
    (Literal["a", "b"], ["a", "b"], ["A"]),
    (Literal[1, 2], [1, 2], []),
    (Literal[1, 2] | str, [1, "x"], []),
    (Literal["auto", "1.5 x"] | int, [7, "1.5 x"], ["125 x"]),
    (Tier, ["gold"], ["GOLD"]),
    (Level, [1, 2], []),
    (NewType("Name", str), ["a"], []),
    (Annotated[int, ck.Schema(minimum=0, maximum=9)], [0, 9], [10]),
    (Annotated[int, ck.Schema(minimum=0.5, maximum=2**64)], [1], []),
    (Annotated[datetime, ck.Schema(format="password")], [TIME], []),
    (Annotated[Tier, ck.Schema(enum=["gold", "tin"])], ["gold"], ["tin", "iron"]),
    (Any, [1, "a", {"a": [None]}], []),
    (dict[str, Any], [{"a": {"b": 1}}], []),
    (Annotated[Any, ck.Schema(embedded_resource=True)], [POD], [{"kind": "Pod"}]),
    (set[str], [["a", "b"], []], []),
    (frozenset[Tier], [["gold"]], [["tin"]]),
    (ck.LabelSelector, [{"matchLabels": {"a": "b"}}], [{"matchExpressions": [{"key": "a"}]}]),
    (list[ck.Condition], [[{"type": "A", "status": "True"}]], [[{"type": "A"}]]),
]


def limited(limit):
    return [
        (Annotated[int, limit(gt=1, lt=5)], [2, 4], [1, 5, 1.0000000001, 4.9999999999]),
        (Annotated[int, limit(gt=0, le=2**63 - 1)], [1, 2**62], []),
        (Annotated[int, limit(le=2**53 + 3)], [2**53], [2**53 + 4]),
        (Annotated[int, limit(multiple_of=3)], [-3, 0, 6], [4]),
        (Annotated[int, limit(ge=3), ck.Schema(minimum=0)], [3], [2]),
        (Annotated[float, limit(gt=0, le=1.5)], [1e-9, 1.5], [1.6]),
        (Annotated[str, limit(min_length=1, max_length=2)], ["a", "üü"], ["abc"]),
        (Annotated[str, limit(pattern=r"^\S+$")], ["a", "ü"], ["a b", "a\u2003", "a\x0b"]),
        (Annotated[str, limit(pattern=r"^[^\d]\W$")], ["a-"], ["\u0663-", "aü"]),
        (Annotated[int, limit(ge=1)] | Annotated[str, limit(pattern="%$")], [1, "5%"], []),
        (Annotated[list[int], limit(min_length=1, max_length=2)], [[1]], [[1, 2, 3]]),
        (Annotated[dict[str, int], limit(min_length=1)], [{"a": 1}], []),
    ]


SIZED = Annotated[bytes, Meta(min_length=2, max_length=4)]
IN_STRUCTS = [
    *ANYWHERE,
    *limited(Meta),
    (bytes, ["", encoded(1), encoded(3)], ["aGl=", "a==="]),
    (SIZED, list(map(encoded, (2, 3, 4))), list(map(encoded, (1, 5, 6)))),
]
IN_PYDANTIC = [
    *ANYWHERE,
    *limited(Field),
    (bytes, ["", "ü"], []),
    (pydantic.Base64Bytes, ["", encoded(2)], []),
    (pydantic.SecretStr, ["hunter2"], []),
    (pydantic.PositiveInt, [1], []),
    (pydantic.StrictInt, [1], []),
    (pydantic.RootModel[list[int]], [[1]], []),
    (Decimal, ["1.50"], ["1e3", "NaN"]),
]


class Annotations:
    def __init__(self, random):
        self.random = random
        self._names = (f"C{number}" for number in itertools.count())

    def leaf(self, annotation, good, near):
        choice = self.random.choice
        return Case(annotation, lambda: choice(good), lambda: choice(choice([near or JUNK, JUNK])))

    def any(self, depth, in_pydantic=False):
        if not depth:
            return self.leaf(*self.random.choice(IN_PYDANTIC if in_pydantic else IN_STRUCTS))
        make = self.random.choice([self._list, self._map, self._class, self._class, self._union])
        case = make(depth - 1, in_pydantic)
        return case._replace(near=lambda: self._either(case.near, lambda: self.random.choice(JUNK)))

    def _either(self, usual, rare):
        return rare() if self.random.random() < 0.2 else usual()

    def _element(self, depth, in_pydantic):
        item = self.any(depth, in_pydantic)
        if self.random.random() < 0.7:
            return item
        return Case(
            item.annotation | None, lambda: self._either(item.good, lambda: None), item.near
        )

    def _list(self, depth, in_pydantic):
        item = self._element(depth, in_pydantic)
        each = item.annotation
        annotation = self.random.choice([list[each], tuple[each, ...], Sequence[each]])
        return Case(annotation, lambda: [item.good()], lambda: [item.good(), item.near()])

    def _map(self, depth, in_pydantic):
        item = self._element(depth, in_pydantic)
        annotation = self.random.choice([dict, Mapping])[
            self.random.choice([str, Tier, Literal["gold"]]), item.annotation
        ]
        return Case(
            annotation,
            lambda: {"gold": item.good()},
            lambda: self._either(lambda: {"gold": item.near()}, lambda: {"tin": item.good()}),
        )

    def _class(self, depth, in_pydantic, *, tag=None, as_pydantic=None, more=None):
        if as_pydantic is None:
            as_pydantic = self.random.random() < 0.4
        cases = {f"f{tag or ''}{n}": self.any(depth, as_pydantic) for n in range(2)} | (more or {})
        fields, required = {}, set()
        for name, case in cases.items():
            match self.random.randrange(3):
                case 0:
                    fields[name] = (case.annotation, ...)
                    required.add(name)
                case 1:
                    fields[name] = (case.annotation | None, None)
                case 2:
                    default = read(case.annotation, case.good(), as_pydantic)
                    fields[name] = (case.annotation, default)
        if not as_pydantic:
            cls = struct(next(self._names), fields, **({"tag": tag} if tag else {}))
        else:
            fields |= {"type": (Literal[tag], tag)} if tag else {}
            cls = pydantic.create_model(next(self._names), **fields)

        def good():
            given = (name for name in cases if name in required or self.random.random() < 0.6)
            return {name: cases[name].good() for name in given} | ({"type": tag} if tag else {})

        def near():
            value, name = good(), self.random.choice(list(cases))
            without = {key: each for key, each in value.items() if key != name}
            return self._either(lambda: value | {name: cases[name].near()}, lambda: without)

        return Case(cls, good, near)

    def _union(self, depth, in_pydantic):
        """Two variants, which have a field of one name and different limits."""
        as_pydantic = in_pydantic and self.random.random() < 0.7
        a, b = (
            self._class(
                depth,
                in_pydantic,
                tag=tag,
                as_pydantic=as_pydantic,
                more={"size": self.leaf(Annotated[int, limit], [size], [0, 3])},
            )
            for tag, size, limit in [
                ("a", 0, Field(le=1) if as_pydantic else Meta(le=1)),
                ("b", 3, Field(gt=1) if as_pydantic else Meta(gt=1)),
            ]
        )
        choice = self.random.choice
        return Case(
            a.annotation | b.annotation,
            lambda: choice([a, b]).good(),
            lambda: choice([a.near, b.near, lambda: a.good() | b.good()])(),
        )


def struct(name, fields, base=ck.Struct, **keywords):
    """A class from `{name: (annotation, default or ...)}`."""
    namespace = {name: default for name, (_, default) in fields.items() if default is not ...}
    namespace["__annotations__"] = {name: each for name, (each, _) in fields.items()}
    return type(base)(name, (base,), namespace | {"__module__": __name__}, **keywords)


def read(annotation, value, by_pydantic):
    if by_pydantic:
        return pydantic.TypeAdapter(annotation).validate_json(msgspec.json.encode(value))
    return ck.from_dict(struct("Holder", {"value": (annotation, ...)}), {"value": value}).value
