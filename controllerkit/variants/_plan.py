"""What applying would do to one target, for people to read."""

import difflib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

from controllerkit.objects import Key
from controllerkit.variants._variant_marks import LAST_APPLIED

Action = Literal["create", "update", "unchanged"]

_SHOWN = ("name", "namespace", "labels", "annotations", "ownerReferences", "finalizers")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The plan for one target, which the server has accepted in a dry run.

    `diff` is a unified diff from the source to the variant. `services` names the Services that
    will send the variant traffic.
    """

    source: Key
    variant: Key
    action: Action
    traffic: Literal["isolated", "shared"]
    services: tuple[str, ...]
    warnings: tuple[str, ...]
    diff: str = field(repr=False)


def diff(source: Mapping[str, Any], variant: Mapping[str, Any]) -> str:
    """Compare two Deployments as YAML, without what the server keeps for itself."""
    names = str(Key.of(source)), str(Key.of(variant))
    return "\n".join(difflib.unified_diff(_lines(source), _lines(variant), *names, lineterm=""))


def _lines(deployment: Mapping[str, Any]) -> list[str]:
    metadata = {key: value for key, value in deployment["metadata"].items() if key in _SHOWN}
    if LAST_APPLIED in metadata.get("annotations", {}):
        metadata["annotations"] = metadata["annotations"] | {LAST_APPLIED: "..."}
    shown = {"metadata": metadata, "spec": deployment["spec"]}
    return yaml.safe_dump(shown, allow_unicode=True, width=sys.maxsize).rstrip("\n").split("\n")
