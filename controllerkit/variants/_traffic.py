"""Which labels a variant's Pods carry, and what selects them as a result. Nothing here does I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from controllerkit.objects import Selector
from controllerkit.variants._variant_errors import VariantError
from controllerkit.variants._variant_marks import ID_LABEL, PREFIX, is_ownership_mark, labels_of

SERVICE = "Service"
AUTOSCALER = "HorizontalPodAutoscaler"
BUDGET = "PodDisruptionBudget"
POLICY = "NetworkPolicy"

_EFFECTS = {
    AUTOSCALER: "its scaling will follow their load too",
    BUDGET: "it will count them, and may let more of the source's Pods be evicted",
}
_OVERLAP = "they stay the variant's, but kubectl logs and the like may pick them"


@dataclass(frozen=True)
class PodSelector:
    """An object that picks Pods by their labels."""

    kind: str
    name: str
    selector: Selector

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def keys(self) -> set[str]:
        """The labels that it looks at."""
        return {requirement.key for requirement in self.selector.requirements}

    @property
    def needs(self) -> set[str]:
        """The labels that a Pod must have to be picked."""
        return {r.key for r in self.selector.requirements if r.op not in ("notin", "!")}


@dataclass
class Survey:
    """What picks Pods in one namespace, and what could not be looked at."""

    selectors: list[PodSelector] = field(default_factory=list)
    policies: list[PodSelector] = field(default_factory=list)
    peers: list[PodSelector] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    @property
    def everything(self) -> list[PodSelector]:
        """Every selector that was found."""
        return [*self.selectors, *self.policies, *self.peers]


@dataclass(frozen=True)
class Routing:
    """The labels for a variant's Pods, those withheld to isolate them, and the consequences."""

    labels: dict[str, str]
    withheld: set[str]
    services: list[str]
    warnings: list[str]


def route(
    source: Mapping[str, Any],
    marks: Mapping[str, str],
    changes: Mapping[str, str | None],
    survey: Survey,
    *,
    shared: bool,
) -> Routing:
    """Choose the labels of the variant's Pods, or raise `VariantError` if none can isolate them.

    `changes` are the file's. A label that it sets is never withheld.
    """
    original = labels_of(source["spec"]["template"])
    used = {key for each in survey.everything for key in each.keys}
    copied = {k: v for k, v in original.items() if k in used or not is_ownership_mark(k)}
    labels = relabelled(copied, changes) | dict(marks)
    # A selector on the variant's own labels is meant to match it, so it is not isolated from those.
    others = [c for c in survey.selectors if not any(key in marks for key in c.needs)]
    withheld: set[str] = set()
    if not shared:
        own = PodSelector("Deployment", "", Selector.parse(source["spec"]["selector"]))
        withheld = _isolate(labels, own.needs, others, kept=set(changes))
        labels = {key: value for key, value in labels.items() if key not in withheld}
    selecting = _selecting(survey.selectors, labels)
    services = sorted(c.name for c in selecting if c.kind == SERVICE)
    warnings = [
        f"{c} also selects the variant's Pods: {_EFFECTS.get(c.kind, _OVERLAP)}"
        for c in selecting
        if c.kind != SERVICE and ID_LABEL not in c.needs
    ]
    if shared and not services:
        warnings.append("no Service selects the variant's Pods, so none sends them traffic")
    warnings += _policy_warnings(survey, original, labels)
    return Routing(labels, withheld, services, warnings + survey.gaps)


def relabelled(labels: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    """`labels` with a file's changes, in which `None` removes one."""
    return {key: value for key, value in {**labels, **changes}.items() if value is not None}


def _isolate(
    labels: Mapping[str, str], start: set[str], others: list[PodSelector], kept: set[str]
) -> set[str]:
    withheld = {key for key in start - kept if not key.startswith(PREFIX)}
    # Losing a label can satisfy a "notin" or "!" selector, so look again after each loss.
    while True:
        left = {key: value for key, value in labels.items() if key not in withheld}
        selecting = _selecting(others, left)
        if not (more := {key for each in selecting for key in each.needs} - kept):
            break
        withheld |= more
    for each in selecting:
        # A budget for a whole namespace is common, and sends no traffic: it earns a warning.
        if each.kind == BUDGET:
            continue
        how, fix = "Pods by the labels that they lack", "narrow its selector"
        if each.needs:
            how, fix = "the labels that the file sets", "set other labels"
        raise VariantError(
            f'cannot isolate the variant: {each} selects {how} ("{each.selector}"); '
            f'{fix}, or accept it with "traffic: shared"'
        )
    return withheld


def _policy_warnings(
    survey: Survey, original: Mapping[str, str], labels: Mapping[str, str]
) -> list[str]:
    texts = (
        (survey.policies, original, labels, "applies to the source's Pods but not the variant's"),
        (survey.policies, labels, original, "applies to the variant's Pods but not the source's"),
        (survey.peers, original, labels, "lets the source's Pods through but not the variant's"),
    )
    return [
        f"{POLICY} {name} {text}"
        for selectors, one, other, text in texts
        for name in sorted(
            {c.name for c in _selecting(selectors, one) if not c.selector.matches(other)}
        )
    ]


def relabelling_changes(
    survey: Survey, labels: Mapping[str, str], added: Mapping[str, str]
) -> list[PodSelector]:
    """What would start or stop selecting a holder of `labels` once it has `added` too."""
    after = {**labels, **added}
    return [c for c in survey.everything if c.selector.matches(labels) != c.selector.matches(after)]


def _selecting(selectors: Iterable[PodSelector], labels: Mapping[str, str]) -> list[PodSelector]:
    return [each for each in selectors if each.selector.matches(labels)]
