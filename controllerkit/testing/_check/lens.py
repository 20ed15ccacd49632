"""Shows a state of the cluster without what differs between any two runs.

UIDs, times and generated names are known by their form. What else is random is learnt from runs
that nothing disturbed.
"""

import base64
import re
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from controllerkit._json import Json
from controllerkit.testing._check.fields import (
    COUNT,
    ORDER,
    Fields,
    Path,
    flatten,
    path_text,
    value_text,
)
from controllerkit.testing._check.workloads import STANDS_IN_FOR
from controllerkit.testing._check.world import OUTSIDE, Ref, Snapshot, uid_of

TIME = "<time>"

_UID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_TIMES = re.compile(
    rf"\d{{4}}-\d\d-\d\d[T ](?:{_CLOCK}|\d\d:\d\d)|{_CLOCK}"
    r"|(?<!\d)20\d\d-?[01]\d-?[0-3]\d[-Tt_]?[0-2]\d[-.]?[0-5]\d(?:[-.]?[0-5]\d)?(?!\d)"
)
_NUMBER = re.compile(r"(?<![0-9a-zA-Z])\d{8,19}(?:\.\d+)?(?![0-9a-zA-Z])")
# Random text of this length is not equal by chance.
_TELLING = 8
_WORD = re.compile(rf"[a-zA-Z0-9]{{{_TELLING},}}")
_DAY = 86_400
_COMPARED_METADATA = ("labels", "annotations", "ownerReferences", "deletionTimestamp")
# These repeat other fields, or tell who wrote them.
_DERIVED = ("controllerkit.dev/digests", "kubectl.kubernetes.io/last-applied-configuration")


class Seen(NamedTuple):
    fields: Fields
    obj: Json


# Objects whose names differ only in a random part are under one `Ref`.
View = dict[Ref, list[Seen]]


def is_bookkeeping(path: Path) -> bool:
    """Whether operators keep notes there, which make nothing else happen."""
    return path[:1] == ("status",) or path[:2] == ("metadata", "annotations")


def paired(ones: list[Seen], others: list[Seen]) -> Iterator[tuple[Seen, Seen]]:
    """Pair off the objects that are most alike."""
    left = list(others)
    for one in ones[: len(others)]:
        shared = [len(one.fields.items() & each.fields.items()) for each in left]
        yield one, left.pop(shared.index(max(shared)))


class Lens:
    def __init__(self, by_uid: Mapping[str, Ref]) -> None:
        # Fields that each run fills with another value.
        self.random: set[tuple[Ref, Path]] = set()
        # Fields, or whole objects, that only some runs have.
        self._unsteady: set[tuple[Ref, Path]] = set()
        # Maps with random keys, and those of their keys that are not.
        self._random_keys: dict[tuple[Ref, Path], set[str]] = {}
        # Bookkeeping that every reconcile changes, by kind.
        self._restless: set[tuple[str, Path]] = set()
        self._patterns: dict[str, dict[re.Pattern[str], str]] = {}
        self._steady_names: set[tuple[str, str]] = set()
        self._steady_words: set[str] = set()
        self._by_uid = by_uid

    def view(self, state: Snapshot, *, exact: bool = False) -> View:
        """With `exact`, the order of lists and the times in a `spec` count, as they roll Pods."""
        name, rewrite = self._rewriters(state)
        view: View = {}
        for ref, obj in sorted(state.items()):
            if ref == OUTSIDE:
                fields = dict(flatten(obj["value"], rewrite, ("value",), counts=True))
                fields = {path[1:] or path: v for path, v in fields.items() if path[-1] != ORDER}
            else:
                content = _content(ref, obj)
                fields = {p: v for p, v in flatten(content, rewrite) if p[-1] != ORDER}
                if exact:
                    whole = flatten(content, lambda value: value)
                    fields = {p: v for p, v in fields.items() if p[0] != "spec"}
                    fields |= {p: v for p, v in whole if p[0] == "spec"}
            fields = {p: v for p, v in fields.items() if (ref.kind, p) not in self._restless}
            view.setdefault(name(ref), []).append(Seen(fields, obj))
        return view

    def alias_of(self, ref: Ref) -> Ref:
        """The name under which views have an object that was not given a `generateName`."""
        return ref._replace(name=self._alias(ref, {"metadata": {}}))

    def is_unsteady(self, ref: Ref, path: Path) -> bool:
        for length in range(len(path) + 1):
            if (ref, path[:length]) in self._unsteady:
                return True
            steady = self._random_keys.get((ref, path[:length]))
            if steady is not None and length < len(path) and path[length] not in steady:
                return True
        return False

    def have_in_common(self, one: Any, other: Any) -> bool:
        """Whether two random values share a part, as a password and a URL with it do."""
        short, long = sorted(map(value_text, (one, other)), key=len)
        is_within = len(short) >= _TELLING and short in long
        return is_within or bool((_words(one) & _words(other)) - self._steady_words)

    def is_alike(self, one: Snapshot, other: Snapshot) -> bool:
        """Whether nothing of note has happened between two moments of one run."""
        if one == other:
            return True
        views = [{r: [s.fields for s in g] for r, g in self.view(x).items()} for x in (one, other)]
        return views[0] == views[1]

    def learn(self, one: Snapshot, other: Snapshot) -> None:
        """Mask whatever differs between two undisturbed runs."""
        self.learn_names(one, other)
        ones, others = self.view(one), self.view(other)
        for ref in ones | others:
            if len(ones.get(ref, ())) != len(others.get(ref, ())):
                self._unsteady.add((ref, ()))
            for first, second in paired(ones.get(ref, []), others.get(ref, [])):
                self._learn_fields(ref, first.fields, second.fields)

    def learn_names(self, one: Snapshot, other: Snapshot) -> None:
        """Pair off the objects of two undisturbed runs whose names differ in some words."""
        for namespaces_only in (True, False):
            self._learn_names(self.view(one), self.view(other), namespaces_only)

    def learn_restless(self, *states: Snapshot) -> None:
        """Mask the bookkeeping that changed from each of these states to the next."""
        changes = [
            {
                (ref.kind, path)
                for ref in old.keys() & new.keys()
                for one, other in paired(old[ref], new[ref])
                for path, _ in one.fields.items() ^ other.fields.items()
                if is_bookkeeping(path)
            }
            for old, new in pairwise(map(self.view, states))
        ]
        self._restless |= set.intersection(*changes)

    def not_compared(self) -> list[str]:
        masked = {*self.random, *self._unsteady, *((r, (*p, "*")) for r, p in self._random_keys)}
        lines = {f"{ref}: {path_text(path) or 'all of it'}" for ref, path in masked}
        return sorted(lines | {f"{kind}: {path_text(path)}" for kind, path in self._restless})

    def _learn_names(self, ones: View, others: View, namespaces_only: bool) -> None:
        self._steady_names |= {(ref.kind, ref.name) for ref in ones.keys() & others.keys()}
        for ref in sorted(ones.keys() - others.keys()):
            if namespaces_only and ref.kind != "Namespace":
                continue
            words = re.split(r"([-.:_])", ref.name)
            candidates = [
                theirs
                for each in sorted(others.keys() - ones.keys())
                if each[:3] == ref[:3]
                and len(theirs := re.split(r"([-.:_])", each.name)) == len(words)
            ]
            if candidates:
                nearest = max(candidates, key=lambda each: sum(map(str.__eq__, words, each)))
                pairs = list(zip(words, nearest, strict=True))
                pattern = re.compile("".join(_pattern_of(*pair) for pair in pairs))
                alias = "".join(ours if ours == theirs else "*" for ours, theirs in pairs)
                self._patterns.setdefault(ref.kind, {})[pattern] = alias

    def _learn_fields(self, ref: Ref, one: Fields, other: Fields) -> None:
        shared = one.keys() & other.keys()
        for path in shared:
            if one[path] != other[path]:
                self.random.add((ref, path))
                self._steady_words |= _words(one[path]) & _words(other[path])
        trees = [{p[:n] for p in fields for n in range(len(p) + 1)} for fields in (one, other)]
        common = trees[0] & trees[1]
        ours, theirs = ({p for p in tree - common if p[:-1] in common} for tree in trees)
        for parent in {p[:-1] for p in ours} & {p[:-1] for p in theirs}:
            steady = {path[-1] for path in common if path and path[:-1] == parent} | {COUNT}
            self._random_keys[ref, parent] = self._random_keys.get((ref, parent), steady) & steady
        self._unsteady |= {(ref, p) for p in ours | theirs if not self.is_unsteady(ref, p)}

    def _alias(self, ref: Ref, obj: Json) -> str:
        if prefix := obj["metadata"].get("generateName"):
            return f"{self.alias_of(ref._replace(name=prefix)).name}*"
        name = _without_times(_UID.sub("<uid>", ref.name))
        if (ref.kind, name) not in self._steady_names:
            for pattern, alias in self._patterns.get(ref.kind, {}).items():
                if pattern.fullmatch(name):
                    return alias
        return name

    def _rewriters(self, state: Snapshot) -> tuple[Callable[[Ref], Ref], Callable[[Any], Any]]:
        """For the name of an object, and for a value that may mention objects or times."""
        aliases = {r.name: a for r, obj in state.items() if (a := self._alias(r, obj)) != r.name}
        random_names = re.compile("|".join(map(re.escape, sorted(aliases, key=len, reverse=True))))
        living = {uid_of(obj) for obj in state.values()}

        def name(ref: Ref) -> Ref:
            namespace, name = (aliases.get(each, each) for each in ref[2:])
            return ref._replace(namespace=namespace, name=name)

        def whose(found: re.Match[str]) -> str:
            if (ref := self._by_uid.get(found[0])) is None:
                return found[0]
            return f"<UID of {name(ref)}>" if found[0] in living else f"<UID of a {ref.kind}>"

        def rewrite(value: Any) -> Any:
            if not isinstance(value, str):
                return TIME if isinstance(value, int | float) and _is_a_time(value) else value
            if aliases:
                value = random_names.sub(lambda found: aliases[found[0]], value)
            return _without_times(_UID.sub(whose, value)) if len(value) >= 8 else value

        return name, rewrite


def _words(value: Any) -> set[str]:
    return set(_WORD.findall(value_text(value)))


def _pattern_of(one: str, other: str) -> str:
    if one == other:
        return re.escape(one)
    has_a_length = len(one) == len(other) and not (one + other).isdecimal()
    return f"[a-zA-Z0-9]{{{len(one)}}}" if has_a_length else "[a-zA-Z0-9]+"


def _is_a_time(number: float) -> bool:
    """Whether it is about now, in minutes, seconds or their parts since 1970."""
    if number < 10**7:
        return False
    ago = (time.time() - number * unit for unit in (60, 1, 1e-3, 1e-6, 1e-9))
    return any(-400 * _DAY < each < _DAY for each in ago)


def _without_times(text: str) -> str:
    text = _TIMES.sub(TIME, text)
    return _NUMBER.sub(lambda found: TIME if _is_a_time(float(found[0])) else found[0], text)


def _content(ref: Ref, obj: Json) -> Json:
    given = obj["metadata"]
    metadata = {name: given[name] for name in _COMPARED_METADATA if name in given}
    annotations = given.get("annotations", {})
    metadata["annotations"] = {k: v for k, v in annotations.items() if k not in _DERIVED}
    metadata["finalizers"] = sorted(given.get("finalizers", ()))
    content = obj | {"metadata": metadata}
    del content["apiVersion"], content["kind"]
    if ref[:2] in STANDS_IN_FOR:
        content.pop("status", None)
    elif "status" in content and "generation" in given:
        content["status"] = _with_relative_generations(content["status"], given["generation"])
    if ref[:2] == ("", "Secret"):
        values = content.get("data", {}).items()
        content["data"] = {name: base64.b64decode(v).decode("latin-1") for name, v in values}
    return content


def _with_relative_generations(value: Any, generation: int, name: str = "") -> Any:
    if isinstance(value, dict):
        return {k: _with_relative_generations(v, generation, k) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_relative_generations(each, generation) for each in value]
    if type(value) is int and name.lower().endswith("generation"):
        return "current" if value == generation else "behind"
    return value
