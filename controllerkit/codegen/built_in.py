"""Lays the stable built-in groups out as the package `controllerkit.kinds`."""

from collections import defaultdict

from controllerkit.codegen.class_source import ModuleWriter
from controllerkit.codegen.kind_source import KindSource, Source
from controllerkit.codegen.spelling import HEADER, MARK, literal


def _module(definition: str) -> str:
    """`io.k8s.api.rbac.v1.Role` lives in `rbac.v1`."""
    return ".".join(definition.split(".")[-3:-1])


def _index(kinds: list[KindSource]) -> str:
    """The table behind `lookup`, in order of preference: the core group, then newer versions."""
    lines = []
    for kind in sorted(kinds, key=lambda k: (k.gvk.group, -int(k.gvk.version[1:]), k.gvk.kind)):
        if kind.plural is not None:
            row = ", ".join(map(literal, (*kind.gvk, kind.plural, kind.namespaced)))
            lines.append(f"    ({row}, {literal(kind.short_names)}),\n")
    return (
        f"{HEADER}\n# Group, version, kind, plural, namespaced, short names.\n"
        f"KINDS: list[tuple[str, str, str, str, bool, list[str]]] = [\n{''.join(lines)}]\n"
    )


def built_in_package(source: Source) -> dict[str, str]:
    """The text of each generated file, by its path inside `controllerkit/kinds/`."""
    by_module = defaultdict(list)
    for kind in sorted(source.kinds, key=lambda kind: kind.definition):
        by_module[_module(kind.definition)].append(kind)

    def write(module: str, wanted: set[str]) -> tuple[str, set[str]]:
        def home(definition: str) -> str | None:
            other = _module(definition)
            elsewhere = other != module and other in by_module
            return f"controllerkit.kinds.{other}" if elsewhere else None

        writer = ModuleWriter(source, by_module[module], home=home)
        return writer.source(sorted(d for d in wanted if _module(d) == module)), writer.imported

    # A group also holds those of its types that only other groups use.
    shared: set[str] = set()
    while True:
        modules = {module: write(module, shared) for module in by_module}
        imported = {definition for _, used in modules.values() for definition in used}
        if imported <= shared:
            break
        shared |= imported
    files = {"_index.py": _index(source.kinds)}
    for module, (text, _) in modules.items():
        group, version = module.split(".")
        files[f"{group}/__init__.py"] = f"{MARK}\n"
        files[f"{group}/{version}.py"] = text
    return files
