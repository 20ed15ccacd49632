"""The paths of `initial=`: set when an object is created, and afterwards left to others.

An apply removes what we own and no longer send. So while such a field is still ours, we send its
live value back, and once another writer has taken it we leave it out. That needs no extra request,
but the apply must be guarded by the version from which the value was read.
"""

import functools
import re
from typing import Any, NamedTuple

from controllerkit._json import Json
from controllerkit._text import suggestion
from controllerkit.apply.field_sets import ABSENT, FieldSet, copied, identity, is_item, step_of
from controllerkit.objects import NAMING_KEYS, Shape, layout_of, shape_of

_shape = functools.lru_cache(maxsize=256)(shape_of)
_STEP = re.compile(
    r"""\.(?P<name>[^.\[\]\s]+) | \["(?P<quoted>[^"]+)"\] | \['(?P<single>[^']+)'\]
    | \[(?P<key>\w+)=(?P<value>[^\]]+)\] | \[(?P<index>\*|\d+)\]""",
    re.VERBOSE,
)
_FIXED = {"apiVersion", "kind", "metadata.name", "metadata.namespace", "metadata.ownerReferences"}


class Items(NamedTuple):
    """Chooses items of a list: those whose field `key` reads `value`, one by `position`, or all."""

    key: str | None = None
    value: str = ""
    position: int | None = None

    def of(self, items: list[Any]) -> list[tuple[int, Any]]:
        return [
            (at, item)
            for at, item in enumerate(items)
            if self.position in (None, at)
            and (not self.key or (isinstance(item, dict) and str(item.get(self.key)) == self.value))
        ]


Path = tuple[str | Items, ...]


@functools.lru_cache(maxsize=1024)
def parse_path(text: str) -> Path:
    """Read `spec.replicas`, `metadata.annotations["a.b/c"]` or `webhooks[*].clientConfig`."""
    steps: list[str | Items] = []
    dotted, at = "." + text.removeprefix("."), 0
    while at < len(dotted):
        if (found := _STEP.match(dotted, at)) is None:
            raise ValueError(
                'write it like spec.replicas, metadata.annotations["example.com/a"] or '
                "spec.containers[name=web].resources"
            )
        if found["key"]:
            steps.append(Items(found["key"], found["value"].strip("\"'")))
        elif index := found["index"]:
            steps.append(Items(position=None if index == "*" else int(index)))
        else:
            steps.append(found["name"] or found["quoted"] or found["single"])
        at = found.end()
    if isinstance(steps[-1], Items):
        raise ValueError("it must end with a field, not with items of a list")
    if steps == ["metadata"] or ".".join(map(str, steps[:2])) in _FIXED:
        raise ValueError("it says which object this is, or whose")
    return tuple(steps)


def check_path(path: Path, body: Any, cls: Any) -> None:
    """Raise `ValueError` unless the body has the path, or the kind's class declares it."""
    values, shape = [body], None if cls is None else _shape(cls)
    for step in path:
        declared = _declared(shape, step)
        if isinstance(step, Items):
            found = [item for each in values if type(each) is list for _, item in step.of(each)]
            if not found and (step != Items() or declared is None):
                raise ValueError("the object has no such item")
        else:
            maps = [each for each in values if isinstance(each, dict)]
            found = [each[step] for each in maps if step in each]
            if not found and declared is None:
                known = {*_field_types(shape), *(name for each in maps for name in each)}
                raise ValueError(f'the object has no field "{step}"{suggestion(step, known)}')
        values, shape = found, declared


def _choices(shape: Shape | None) -> tuple[Shape, ...]:
    return () if shape is None else shape.parts if shape.form == "union" else (shape,)


def _field_types(shape: Shape | None) -> dict[str, Shape]:
    layouts = [layout_of(each.type) for each in _choices(shape) if each.form == "object"]
    return {wire: member.shape for each in layouts for wire, member in each.members.items()}


def _declared(shape: Shape | None, step: str | Items) -> Shape | None:
    for each in _choices(shape):
        if each.form == "any":
            return each
        if each.form == ("list" if isinstance(step, Items) else "map"):
            return each.parts[-1]
    return _field_types(shape).get(step) if isinstance(step, str) else None


def with_live_values(body: Json, paths: list[Path], live: Json, owned: FieldSet | None) -> Json:
    """A copy of `body` in which each path holds as much of its live value as is in `owned`.

    `owned` is a set of fields, where an empty one means all and `None` nothing.
    """
    result: Json = copied(body)
    for path in paths:
        _copy_live(result, path, live, owned)
    return result


def _copy_live(wanted: Any, path: Path, live: Any, owned: FieldSet | None) -> None:
    step, rest = path[0], path[1:]
    if isinstance(step, Items):
        if isinstance(wanted, list) and isinstance(live, list):
            for at, item in step.of(wanted):
                # An item that does not exist yet is being created, so it gets our values.
                if (found := _counterpart(item, at, step, live, owned)) is not None:
                    inner = owned and owned.get(step_of(found, owned) or "")
                    _copy_live(item, rest, found, _below(inner))
        return
    if not isinstance(wanted, dict):
        return
    value = live.get(step, ABSENT) if isinstance(live, dict) else ABSENT
    inner = _below(owned and owned.get(f"f:{step}"))
    if not rest:
        if value is ABSENT or inner is None:
            wanted.pop(step, None)
        else:
            wanted[step] = _owned_part(value, inner)
        return
    was_empty = wanted.get(step) == {}
    if isinstance(rest[0], str):
        wanted.setdefault(step, {})
    if inner is None and _has_more(wanted.get(step), rest):
        inner = {}  # It may be atomic, and what we send would then replace the live value.
    _copy_live(wanted.get(step), rest, value, inner)
    if wanted.get(step) == {} and not was_empty:
        del wanted[step]


def _has_more(wanted: Any, path: Path) -> bool:
    """Whether anything of `wanted` is sent, apart from `path`."""
    if not path or not isinstance(wanted, dict):
        return bool(path and wanted)
    return any(name != path[0] or _has_more(each, path[1:]) for name, each in wanted.items())


def _below(owned: FieldSet | None) -> FieldSet | None:
    """A set that holds only the step `.` owns the map or item itself, and none of its fields."""
    return None if owned is not None and owned.keys() == {"."} else owned


def _counterpart(item: Any, at: int, chosen: Items, live: list[Any], owned: FieldSet | None) -> Any:
    """The live item that a wanted one stands for."""
    if owned and (step := step_of(item, owned)):
        return next((each for each in live if is_item(step, each)), None)
    if not isinstance(item, dict):
        return None
    keyed = [step for step in owned or () if step[0] == "k"]
    names = list(identity(keyed[0])) if keyed else [chosen.key, *NAMING_KEYS]
    if (name := next((name for name in names if name in item), None)) is None:
        return live[at] if at < len(live) else None
    return next(
        (each for each in live if type(each) is dict and each.get(name) == item[name]), None
    )


def _owned_part(value: Any, owned: FieldSet) -> Any:
    if owned and isinstance(value, dict):
        return {
            name: _owned_part(each, owned[f"f:{name}"])
            for name, each in value.items()
            if f"f:{name}" in owned
        }
    if owned and isinstance(value, list):
        ours = [(step, item) for item in value if (step := step_of(item, owned))]
        return [
            identity(step) | _owned_part(item, owned[step]) if step[0] == "k" else item
            for step, item in ours
        ]
    return value


def covers(path: Path, steps: tuple[str, ...]) -> bool:
    """Whether a path of a field set lies on the way to `path`, or inside it."""
    for ours, step in zip(path, steps, strict=False):
        if (step[0] == "f") if isinstance(ours, Items) else (step != f"f:{ours}"):
            return False
    return True
