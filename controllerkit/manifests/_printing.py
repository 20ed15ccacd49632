"""YAML that Go's parser reads as PyYAML does."""

import re
from typing import Any

import yaml

# PyYAML leaves these bare, and kubectl would take them for booleans and numbers.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+.]?[0-9][-+._0-9a-fA-FoOxX]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    style = '"' if _AMBIGUOUS.fullmatch(text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def to_yaml(objects: list[dict[str, Any]]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=100)
