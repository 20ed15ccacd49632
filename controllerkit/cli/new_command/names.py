"""The rules for a project's name, group and kind. Each refusal comes with a value that passes."""

import importlib.util
import keyword
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from functools import partial

import click

from controllerkit._names import DNS_LABEL, INSTALLATION_NAME
from controllerkit._text import printable
from controllerkit.objects import guess_plural

_GROUP = re.compile(rf"{DNS_LABEL.pattern}(\.{DNS_LABEL.pattern})+")
# Kubernetes allows 63 characters, also for the kind of the list, which ends in "List".
_KIND = re.compile(r"[A-Z][A-Za-z0-9]{0,58}")
_LONGEST_CRD_NAME = 253
_IMPORTED = ("Annotated", "Any")  # By the template's modules.


def package_of(name: str) -> str:
    return name.replace("-", "_")


def check_name(name: str) -> None:
    plain = "-".join(_words(re.sub("(?<=[a-z])(?=[A-Z])", "-", name))).lower()[:41].strip("-")
    _check("NAME", name, _name_rule, [plain, f"{plain}-operator", f"my-{plain}", "my-operator"])


def check_kind(group: str, kind: str) -> None:
    camel = "".join(word[0].upper() + word[1:] for word in _words(kind))[:57]
    _check("--kind", kind, _kind_rule, [camel, f"My{camel}" if camel else "", "Widget"])

    labels = ["-".join(_words(part)).lower() for part in group.partition("/")[0].split(".")]
    dotted = ".".join(filter(None, labels))
    guesses = [dotted, f"{dotted.partition('.')[0]}.example.com", "example.com"]
    _check("--group", group, partial(_group_rule, kind), guesses)


def _check(
    option: str, value: str, broken_rule: Callable[[str], str | None], guesses: Iterable[str]
) -> None:
    if (rule := broken_rule(value)) is not None:
        valid = next(guess for guess in guesses if broken_rule(guess) is None)
        shown = printable(value if len(value) <= 80 else f"{value[:80]}...")
        raise click.BadParameter(f'"{shown}": {rule}; try "{valid}"', param_hint=option)


def _name_rule(name: str) -> str | None:
    if not INSTALLATION_NAME.fullmatch(name):
        return (
            "a name has up to 50 lower-case letters, digits and hyphens, starts with a letter, "
            "and does not end in a hyphen"
        )
    package = package_of(name)
    if keyword.iskeyword(package):
        return "it names the Python package, so it cannot be a keyword"
    if package in ("test", "tests", "conftest", "wheels") or _is_module(package):
        return f'it names the Python package, and "{package}" is taken by another module or folder'
    return None


def _is_module(package: str) -> bool:
    """A plain folder also has a spec, without an origin."""
    if package in sys.stdlib_module_names or package in sys.modules:
        return True
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def _kind_rule(kind: str) -> str | None:
    if not _KIND.fullmatch(kind):
        return "a kind has up to 59 letters and digits, and starts with a capital letter"
    if keyword.iskeyword(kind) or kind in _IMPORTED:
        return "it names a Python class, and Python uses this name itself"
    return None


def _group_rule(kind: str, group: str) -> str | None:
    longest = _LONGEST_CRD_NAME - len(guess_plural(kind)) - 1
    if len(group) > longest or not _GROUP.fullmatch(group):
        return (
            f"a group is a domain name in lower case, with a dot, of up to {longest} characters, "
            "and without a version"
        )
    if f".{group}".endswith((".k8s.io", ".kubernetes.io")):
        return "k8s.io and kubernetes.io are reserved for APIs that Kubernetes has approved"
    return None


def _words(text: str) -> list[str]:
    unaccented = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.findall("[A-Za-z0-9]+", unaccented)
