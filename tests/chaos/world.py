"""The kinds and names that one run plays with, and the report that it keeps."""

import json
import random
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import controllerkit as ck

T = TypeVar("T")

CONFIG_MAP = ck.GVK("", "v1", "ConfigMap")
SECRET = ck.GVK("", "v1", "Secret")
SERVICE_ACCOUNT = ck.GVK("", "v1", "ServiceAccount")
NAMESPACE = ck.GVK("", "v1", "Namespace")
CRD = ck.GVK("apiextensions.k8s.io", "v1", "CustomResourceDefinition")

SELECTED = {"chaos": "on"}
OUR_FINALIZER = "chaos.example.com/cleanup"
FOREIGN_FINALIZER = "chaos.example.com/foreign"

Objects = dict[ck.Key, dict[str, Any]]


class WidgetSpec(ck.Struct):
    value: str
    children: int
    secret: str


class WidgetStatus(ck.Struct):
    observed_generation: int = 0
    secret_value: str = ""


class GadgetSpec(ck.Struct):
    value: str


class World:
    """Two namespaces and an API group of its own, so that a run can share a control plane."""

    def __init__(self) -> None:
        name = f"chaos-{secrets.token_hex(4)}"
        self.namespaces = (f"{name}-a", f"{name}-b")
        self.home = self.namespaces[0]
        group = f"{name}.example.com"

        class Widget(ck.Resource, api_version=f"{group}/v1"):
            spec: WidgetSpec
            status: WidgetStatus | None = None

        class Gadget(ck.Resource, api_version=f"{group}/v1", scope="Cluster"):
            spec: GadgetSpec

        self.widget, self.gadget = ck.GVK(group, "v1", "Widget"), ck.GVK(group, "v1", "Gadget")
        self.classes = {self.widget: Widget, self.gadget: Gadget}
        self.kinds = (CONFIG_MAP, SECRET, SERVICE_ACCOUNT, self.widget, self.gadget)
        self.changing_kinds = (SECRET, SERVICE_ACCOUNT, self.gadget)

    async def read(self, client: ck.Client, kind: ck.GVK) -> Objects:
        """What the server holds of `kind`."""
        namespaces = [None] if kind == self.gadget else self.namespaces
        return {
            ck.Key.of(obj): comparable(obj)
            for namespace in namespaces
            for obj in await client.list(kind, ck.ListOptions(namespace=namespace))
        }


def comparable(obj: dict[str, Any]) -> dict[str, Any]:
    """The object without the parts that a copy may leave out, or the mark of a partial copy."""
    metadata = {k: v for k, v in obj["metadata"].items() if k not in ("managedFields", "selfLink")}
    return {k: v for k, v in obj.items() if k not in ("apiVersion", "kind")} | {
        "metadata": metadata
    }


def state_of(obj: dict[str, Any] | None) -> str:
    if obj is None:
        return "nothing"
    return f"version {obj['metadata']['resourceVersion']} of UID {obj['metadata']['uid']}"


def brief(obj: object) -> str:
    return json.dumps(obj, sort_keys=True)[:700]


def deck(rng: random.Random, cards: Sequence[T]) -> Iterator[T]:
    """Every card once in a random order, again and again, so that short runs see them all."""
    while True:
        yield from rng.sample(cards, len(cards))


class Finding(NamedTuple):
    check: str
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.check}: {self.subject}: {self.detail}"


class Levels(NamedTuple):
    """`blocks` are the interpreter's live allocations, which show a leak long before `rss` does."""

    tasks: int
    sockets: int
    blocks: int
    rss: int

    def __str__(self) -> str:
        memory = f"{self.blocks} blocks, {self.rss / 1e6:.0f} MB"
        return f"{self.tasks} tasks, {self.sockets} sockets, {memory}"


@dataclass
class Report:
    """What a run did and found. `say` is told as it goes."""

    seed: int
    say: Callable[[str], None]
    rounds: int = 0
    seconds: float = 0
    writes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    upheavals: Counter[str] = field(default_factory=Counter)
    reconciles: Counter[str] = field(default_factory=Counter)
    levels: list[Levels] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def found(self, check: str, subject: object, detail: str) -> None:
        self.findings.append(finding := Finding(check, str(subject), detail))
        self.say(f"FAILED in round {self.rounds} with seed {self.seed}: {finding}")

    def __str__(self) -> str:
        lines = [f"{self.rounds} rounds in {self.seconds:.0f} s"]
        for name in ("writes", "faults", "upheavals", "reconciles"):
            counts = getattr(self, name)
            parts = ", ".join(f"{what} {count}" for what, count in sorted(counts.items()))
            lines.append(f"{counts.total()} {name}: {parts}")
        if self.levels:
            highest = Levels(*map(max, zip(*self.levels, strict=True)))
            for name, levels in (("first", self.levels[0]), ("last", self.levels[-1])):
                lines.append(f"{name} levels: {levels}")
            lines.append(f"highest levels: {highest}")
        lines += map(str, self.findings)
        verdict = f"FAILED {len(self.findings)} checks" if self.findings else "passed"
        return "\n".join([*lines, f"{verdict} with seed {self.seed}"])
