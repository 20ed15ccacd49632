"""The variant file, checked whole: what gets past here is well formed and allowed."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from controllerkit._text import suggestion
from controllerkit.objects import (
    CONTAINER_RESOURCES,
    ListOptions,
    Quantity,
    Selector,
    as_key,
    is_container_resource,
)
from controllerkit.variants._tree import Node, from_values, load, quoted
from controllerkit.variants._variant_marks import PREFIX, is_ownership_mark

_OF_CONTAINERS = ("image", "env", "resources", "command", "args")
_OF_PODS = ("labels", "annotations", "nodeSelector", "tolerations")
CHANGES = ("replicas", *_OF_CONTAINERS, *_OF_PODS)
_TOP_LEVEL = ("experiment", "variant", "target", "allow", "traffic", "volumes", "changes")
_TRAFFIC = ("isolated", "shared")
_VOLUMES = ("shared", "empty")
_TOLERATION = ("key", "operator", "value", "effect", "tolerationSeconds")
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_ENV_NAME = re.compile(r"[ -<>-~]+")


@dataclass(frozen=True)
class ContainerChanges:
    """What to change in one container. In `env` and `resources`, `None` removes the entry."""

    where: Node = field(compare=False, repr=False)
    image: str | None = None
    env: dict[str, str | None] = field(default_factory=dict, repr=False)
    resources: dict[str, dict[str, str | None]] = field(default_factory=dict)
    command: list[str] | None = None
    args: list[str] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class VariantFile:
    """One variant of one experiment. Its target is a `name` or, failing that, `labels`.

    In `label_changes`, `annotations` and `node_selector`, `None` removes the entry. `volumes` and
    `tolerations` are `None` if the file does not give them.
    """

    experiment: str
    variant: str
    namespace: str | None
    name: str | None
    labels: Selector
    shared: bool
    replicas: int
    containers: dict[str, ContainerChanges]
    label_changes: dict[str, str | None]
    volumes: str | None
    annotations: dict[str, str | None] = field(repr=False)
    node_selector: dict[str, str | None]
    tolerations: list[dict[str, str | int]] | None

    @property
    def target(self) -> str:
        """The target within its namespace: a name, or a selector in brackets."""
        return self.name or f"[{self.labels}]"


def parse(source: str | bytes, file: str, allow: Iterable[str] | None = None) -> VariantFile:
    """Read a variant file, or raise `VariantError` with the file, the line and the cause."""
    callers = _callers_allowlist(allow)
    return _variant(load(source, file), callers)


def parse_values(data: Mapping[str, object], allow: Iterable[str] | None = None) -> VariantFile:
    """As `parse`, for the keys and values of a file."""
    callers = _callers_allowlist(allow)
    return _variant(from_values(data, "<variant>"), callers)


def _variant(document: Node, callers: set[str]) -> VariantFile:
    top = document.fields(_TOP_LEVEL, required=("experiment", "variant", "target"))
    listed = set(CHANGES)
    if "allow" in top:
        listed = {_one_of(item, CHANGES) for item in top["allow"].items()}

    def permit(change: str, node: Node) -> None:
        for allowed, whose in ((callers, "the caller allows"), (listed, 'the file\'s "allow" has')):
            if change not in allowed:
                rest = ", ".join(name for name in CHANGES if name in allowed)
                has = f"only {rest}" if rest else "nothing"
                raise node.error(f"changing {change} is not allowed; {whose} {has}")

    def entries(change: str, read: Callable[[str, Node], str | None]) -> dict[str, str | None]:
        given = changes[change].fields() if change in changes else {}
        return {key: read(key, node) for key, node in given.items()}

    changes = (
        top["changes"].fields(("replicas", *_OF_PODS, "containers")) if "changes" in top else {}
    )
    for change, node in changes.items():
        if change != "containers":
            permit(change, node)
    containers = {}
    for name, node in (changes["containers"].fields() if "containers" in changes else {}).items():
        fields = node.fields(_OF_CONTAINERS)
        for change, value in fields.items():
            permit(change, value)
        containers[name] = _container(node, fields)
    return VariantFile(
        _name(top["experiment"]),
        _name(top["variant"]),
        *_target(top["target"]),
        shared="traffic" in top and _one_of(top["traffic"], _TRAFFIC) == "shared",
        replicas=_count(changes["replicas"]) if "replicas" in changes else 1,
        containers=containers,
        label_changes=entries("labels", _label),
        volumes=_one_of(top["volumes"], _VOLUMES) if "volumes" in top else None,
        annotations=entries("annotations", _annotation),
        node_selector=entries("nodeSelector", _label_value),
        tolerations=_tolerations(changes["tolerations"]) if "tolerations" in changes else None,
    )


def _callers_allowlist(allow: Iterable[str] | None) -> set[str]:
    if allow is None:
        return set(CHANGES)
    allowed = {allow} if isinstance(allow, str) else set(allow)
    for change in sorted(allowed - set(CHANGES)):
        hint = suggestion(change, CHANGES) or f"; the changes are {', '.join(CHANGES)}"
        raise ValueError(f"cannot allow {change!r}{hint}")
    return allowed


def _name(node: Node) -> str:
    text = node.text().strip()
    if not text or not text.isprintable() or len(text) > 1000:
        raise node.error("expected a name of 1 to 1000 printable characters on one line")
    return text


def _one_of(node: Node, words: tuple[str, ...]) -> str:
    if (word := node.text()) not in words:
        hint = suggestion(word[:80], words)
        raise node.error(f"{quoted(word)} is not one of {', '.join(words)}{hint}")
    return word


def _count(node: Node) -> int:
    text = node.value if isinstance(node.value, str) else ""
    if not re.fullmatch(r"\+?[0-9]{1,9}", text):
        raise node.error("expected a whole number from 0 to 999999999")
    return int(text)


def _target(node: Node) -> tuple[str | None, str | None, Selector]:
    fields = node.fields(("namespace", "name", "labels"))
    if ("name" in fields) == ("labels" in fields):
        raise node.error('give either "name" or "labels"')
    namespace = name = None
    labels = Selector.parse(None)
    for key, value in fields.items():
        try:
            if key == "namespace":
                if not (namespace := ListOptions(namespace=value.text()).namespace):
                    raise value.error("is empty")
            elif key == "name":
                name = as_key(value.text(), "default").name
            elif isinstance(value.value, dict):
                labels = Selector.parse({k: v.text() for k, v in value.fields().items()})
            else:
                labels = Selector.parse(value.text())
        except ValueError as error:
            raise value.error(str(error)[:400]) from None
    if name is None and not labels:
        raise fields["labels"].error("is empty, and would select every Deployment")
    return namespace, name, labels


def _container(node: Node, fields: dict[str, Node]) -> ContainerChanges:
    def words(key: str) -> list[str] | None:
        if key not in fields:
            return None
        return [] if fields[key].is_null else [item.text() for item in fields[key].items()]

    image = fields["image"].text() if "image" in fields else None
    if image is not None and not re.fullmatch(r"[!-~]+", image):
        raise fields["image"].error(f"{quoted(image)} is not an image reference")
    env = fields["env"].fields() if "env" in fields else {}
    groups = fields["resources"].fields(("requests", "limits")) if "resources" in fields else {}
    return ContainerChanges(
        node,
        image,
        {name: _variable(name, value) for name, value in env.items()},
        {
            group: {name: _quantity(name, value) for name, value in amounts.fields().items()}
            for group, amounts in groups.items()
        },
        words("command"),
        words("args"),
    )


def _label(key: str, node: Node) -> str | None:
    return _unless_a_mark(key, _label_value(key, node), node)


def _label_value(key: str, node: Node) -> str | None:
    value = _text_or_null(node, "label")
    _check_label(key, value or "", node)
    return value


def _annotation(key: str, node: Node) -> str | None:
    _check_label(key.lower(), "", node)  # The server checks the keys of both by one rule.
    return _unless_a_mark(key, _text_or_null(node, "annotation"), node)


def _check_label(key: str, value: str, node: Node) -> None:
    try:
        Selector.parse({key: value})
    except ValueError as error:
        raise node.error(str(error)[:400]) from None


def _unless_a_mark(key: str, value: str | None, node: Node) -> str | None:
    if key.startswith(PREFIX) or (value is not None and is_ownership_mark(key)):
        raise node.error("cannot be changed: it says which tool owns the variant")
    return value


def _text_or_null(node: Node, what: str) -> str | None:
    if node.is_blank:
        raise node.error(f'has no value; write "" for an empty one, or null to remove the {what}')
    return None if node.is_null else node.text()


def _tolerations(node: Node) -> list[dict[str, str | int]]:
    return [] if node.is_null else [_toleration(item) for item in node.items()]


def _toleration(node: Node) -> dict[str, str | int]:
    fields = {name: each for name, each in node.fields(_TOLERATION).items() if not each.is_null}
    toleration: dict[str, str | int] = {}
    for name, each in fields.items():
        if name == "tolerationSeconds":
            toleration[name] = _count(each)
        elif name == "operator":
            toleration[name] = _one_of(each, ("Equal", "Exists"))
        elif text := each.text():
            toleration[name] = _one_of(each, _EFFECTS) if name == "effect" else text
    if "key" in toleration:
        _check_label(str(toleration["key"]), str(toleration.get("value", "")), node)
    if toleration.get("operator") == "Exists":
        if "value" in toleration:
            raise node.error('the operator Exists takes no "value"')
    elif "key" not in toleration:
        raise node.error('give a "key", or "operator: Exists" to tolerate every taint')
    return toleration


def _variable(name: str, node: Node) -> str | None:
    if not _ENV_NAME.fullmatch(name):
        raise node.error('a variable\'s name is printable ASCII without "="; write NAME: value')
    return _text_or_null(node, "variable")


def _quantity(resource: str, node: Node) -> str | None:
    if not is_container_resource(resource):
        hint = suggestion(resource[:80], CONTAINER_RESOURCES)
        hint = hint or "; others are named as in example.com/gpu"
        raise node.error(f"unknown resource {quoted(resource)}{hint}")
    if node.is_null:
        return None
    text = node.text().strip()
    try:
        Quantity(text)
    except ValueError:
        raise node.error(f"{quoted(text)} is not a quantity, such as 2, 500m or 1.5Gi") from None
    if text.startswith("-"):
        raise node.error(f"{quoted(text)} is negative")
    return text
