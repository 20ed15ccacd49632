"""What a check has found, as data and as text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from controllerkit._text import abridged, printable

_MOST_DIFFERENCES, _MOST_TRIALS, _MOST_MASKED = 6, 8, 12


@dataclass
class Detail:
    """One difference. `text` says it all, and the other fields are for programs."""

    text: str
    object: str | None = None
    field: str | None = None
    expected: Any = None
    actual: Any = None
    place: str = ""


@dataclass
class Finding:
    """One symptom. `trial` names the first trial that showed it, and `also` the later ones."""

    trial: str
    disturbance: str
    place: str
    differences: list[Detail]
    repeat: str
    also: list[str] = field(default_factory=list)


@dataclass
class CheckReport:
    """What `check` has found. `str` gives the text that the command prints.

    Each of the `findings` has the name of its `trial`, its `disturbance`, the user's line as
    `place`, and its `differences`. `trials` names those that ran, and `skipped` those for which
    there was no time. `not_compared` has the fields that differ between undisturbed runs, `stopped`
    the calls beyond loopback, and `notes` what is no fault but limits the check.
    """

    findings: list[Finding] = field(default_factory=list)
    trials: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(text for text, _ in lines_of(self))


class CheckFailed(AssertionError):
    """`check` has findings, or had no time for some trials. Both are in `report`."""

    def __init__(self, report: CheckReport) -> None:
        super().__init__(f"\n{report}")
        self.report = report


def lines_of(report: CheckReport) -> Iterator[tuple[str, str]]:
    """Each line that a person reads, and its style."""
    return ((printable(text), style) for text, style in _lines(report))


def _lines(report: CheckReport) -> Iterator[tuple[str, str]]:
    for finding in report.findings:
        yield f"✗ {finding.disturbance}:", "bold red"
        for text in abridged([each.text for each in finding.differences], _MOST_DIFFERENCES):
            yield f"      {text}", ""
        yield f"  repeat it with {finding.repeat}", "dim"
        if finding.also:
            yield f"  the same in {', '.join(abridged(finding.also, _MOST_TRIALS))}", "dim"
        yield "", ""
    for call in report.stopped:
        yield f"Stopped a call that {call}.", "yellow"
    for note in report.notes:
        yield f"Note: {note}", "dim"
    if report.not_compared:
        yield (
            "Not compared, since they differ between undisturbed runs, as UIDs and times do:",
            "dim",
        )
        for text in abridged(report.not_compared, _MOST_MASKED):
            yield f"      {text}", "dim"
    if report.skipped:
        kinds = Counter(name.partition(":")[0] for name in report.skipped)
        names = ", ".join(f"{count} of {kind}" for kind, count in kinds.items())
        yield f"The time ran out, so these trials were skipped: {names}.", "yellow"
        yield "Give it a longer timeout, or skip some trials.", "yellow"
    count, trials = len(report.findings), len(report.trials)
    found = f"{count} finding{'s' * (count > 1)}" if count else "Nothing found"
    if report.skipped:
        yield f"{found} in {trials} of {trials + len(report.skipped)} trials.", "bold yellow"
    elif count:
        yield f"{found} in {trials} trial{'s' * (trials != 1)}.", "bold red"
    else:
        yield f"✓ {found} in {trials} trial{'s' * (trials != 1)}.", "bold green"
