"""Reads manifests as `kubectl apply -f` does, and remembers the file and line of each."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from controllerkit._json import Json
from controllerkit._text import printable
from controllerkit.errors import ConfigError, DecodeError
from controllerkit.objects.yaml.files import read_at_most
from controllerkit.objects.yaml.scalars import json_documents, value_of
from controllerkit.objects.yaml.yaml_nodes import YamlError, YamlNode, as_text, yaml_nodes

_SUFFIXES = (".yaml", ".yml", ".json")
_MAX_FILE_BYTES = 256 * 2**20


class _Loaded(list[Json]):
    """Plain dicts in a list that also knows where each came from."""

    origins: list[tuple[Json, str]]

    def __add__(self, other: list[Any]) -> list[Any]:
        joined = _Loaded(super().__add__(other))
        joined.origins = [*self.origins, *getattr(other, "origins", ())]
        return joined


def origins_of(objects: Iterable[Any]) -> dict[int, str]:
    """The file and line of each object, by its `id`, if `load_yaml` made this list."""
    return {id(obj): at for obj, at in objects.origins} if isinstance(objects, _Loaded) else {}


def load_yaml(
    source: os.PathLike[str] | str | bytes, *, recursive: bool | None = None
) -> list[dict[str, Any]]:
    """Read manifests to the values that `kubectl apply -f` reads. Lists are flattened.

    A `Path` is a file, or a folder whose `.yaml`, `.yml` and `.json` files are read in the order
    of their names. `str` and `bytes` are content. Raises `DecodeError` with the file and line, or
    `ConfigError` for a path that cannot be read or holds no manifest.

    If subfolders hold manifests, `recursive` must say whether to read them, or this raises
    `ConfigError`. Links are followed. `.git` and a mounted volume's `..data` are left out.

    Unlike in PyYAML, `y` is true, dates are text, and the key `on` is `"true"`. Of a repeated key
    the last counts, and a merge (`<<`) replaces the keys above it. Two things that kubectl reads
    with a loss are refused: bytes that are not UTF-8 or UTF-16, and two objects with no `---`
    between them.

    A file may be 256 MiB and 200 levels deep. Its aliases may add 1,000,000 values, where each 64
    characters of text count as one more.
    """
    if not isinstance(recursive, bool | None):
        raise TypeError(f"recursive must be True or False, not {recursive!r}")
    if isinstance(source, str | bytes):
        found = list(read_objects(source, "<text>"))
    elif isinstance(source, os.PathLike):
        files = _files(Path(source), recursive)
        found = [each for file in files for each in read_objects(*file)]
        if not found:
            raise ConfigError(printable(f"{os.fspath(source)} holds no manifest"))
    else:
        raise TypeError(f"expected a Path, or content as str or bytes, not {type(source).__name__}")
    for obj, origin in found:
        _check_identity(obj, origin)
    loaded = _Loaded(obj for obj, _ in found)
    loaded.origins = found
    return loaded


def read_objects(source: str | bytes, name: str) -> Iterator[tuple[Json, str]]:
    """Yield each object of a file with its `name:line`. Raises `DecodeError`."""
    name = printable(name)
    try:
        documents = _documents(as_text(source))
    except YamlError as error:
        failure = f"{name}:{error.line}: {error}"
    else:
        for line, document in documents:
            if document is not None:
                yield from _flatten(document, f"{name}:{line}")
        return
    del source  # Some log formatters print the locals of a traceback.
    raise DecodeError(failure)


def _files(path: Path, recursive: bool | None) -> Iterator[tuple[bytes, str]]:
    try:
        for file in _walk(path, recursive is not False, set()) if path.is_dir() else [path]:
            with file.open("rb") as stream:
                data = read_at_most(stream, _MAX_FILE_BYTES + 1)
            if not (recursive or path in (file, file.parent)):
                # A set would prune what is left out here. The zero bytes are those of UTF-16.
                text = data.replace(b"\0", b"")
                if b"apiVersion" in text and b"kind" in text:
                    cause = f"{path} has manifests in subfolders, such as {file.relative_to(path)}"
                    advice = "pass recursive=True to read them, or recursive=False to skip them"
                    raise ConfigError(printable(f"{cause}; {advice}"))
                continue
            if len(data) > _MAX_FILE_BYTES:
                raise ConfigError(printable(f"cannot read {file}: it is larger than 256 MiB"))
            yield data, str(file)
    except OSError as error:
        cause = f"cannot read {error.filename or path}: {error.strerror}"
        raise ConfigError(printable(cause)) from None


def _walk(folder: Path, descend: bool, seen: set[Path]) -> Iterator[Path]:
    """`seen` keeps a link from leading into a folder for a second time."""
    seen.add(folder.resolve())
    for each in sorted(folder.iterdir()):
        if not each.is_dir():
            if each.name.endswith(_SUFFIXES):
                yield each
        # A mounted ConfigMap keeps its files in folders that start with "..", and links to them.
        elif descend and not re.match(r"\.\.|\.git$", each.name) and each.resolve() not in seen:
            yield from _walk(each, descend, seen)


def _documents(text: str) -> list[tuple[int, Any]]:
    """Parse as JSON first: YAML refuses concatenated JSON objects and escaped surrogate pairs."""
    as_json = None
    if re.match(r"\s*[{[]", text):
        try:
            return list(json_documents(text))
        except YamlError as error:
            as_json = error
        except RecursionError:
            pass  # The YAML reader names the line that is nested too deeply.
    try:
        return list(_yaml_documents(text))
    except YamlError as error:
        # Report the error of the parser that got further, which is the likelier format.
        raise as_json if as_json and as_json.line > error.line else error from None


def _yaml_documents(text: str) -> Iterator[tuple[int, Any]]:
    # kubectl adds a missing final newline, which changes a block scalar at the end of a file.
    for node in yaml_nodes(text if text.endswith("\n") else text + "\n"):
        _check_separated(node)
        yield node.line, value_of(node)


def _check_separated(document: YamlNode) -> None:
    """kubectl would drop the first of two objects that have no `---` between them."""
    if isinstance(document.value, tuple):
        kinds, metadata = (
            [key.line for key, _ in document.value if key.value == name]
            for name in ("kind", "metadata")
        )
        if len(kinds) > 1 and len(metadata) > 1:
            raise YamlError('a second "kind" in one document; put "---" between objects', kinds[1])


def _flatten(document: Any, origin: str) -> Iterator[tuple[Json, str]]:
    implied = {}
    if isinstance(document, list):
        items = document
    elif not isinstance(document, dict):
        cause = "this is no Kubernetes object"
        if isinstance(document, str) and ":\xa0" in document:
            cause += ": a colon is followed by a no-break space (U+00A0)"
        elif origin == "<text>:1":
            cause += "; to read a file or a folder, pass a Path"
        raise DecodeError(f"{origin}: {cause}")
    elif not (isinstance(kind := document.get("kind"), str) and kind):
        raise DecodeError(f'{origin}: this is no Kubernetes object: it has no "kind"')
    elif kind.endswith("List") and isinstance(items := document.get("items", 0), list | None):
        # The server leaves these two out of the items of a built-in kind's list.
        implied = {"apiVersion": document.get("apiVersion"), "kind": kind.removesuffix("List")}
    else:
        yield document, origin
        return
    for number, item in enumerate(items or (), 1):
        if isinstance(item, dict) and not (item.get("kind") or item.get("apiVersion")):
            item.update(implied)
        yield from _flatten(item, f"{origin}, item {number}")


def _check_identity(obj: Json, origin: str) -> None:
    metadata = obj.get("metadata")
    name = isinstance(metadata, dict) and metadata.get("name", metadata.get("generateName"))
    for field, value in (("apiVersion", obj.get("apiVersion")), ("metadata.name", name)):
        if not (isinstance(value, str) and value):
            missing = value in (None, "") or not isinstance(metadata, dict)
            cause = f'has no "{field}"' if missing else f'needs text as "{field}"; put it in quotes'
            raise DecodeError(printable(f"{origin}: this {obj['kind'][:80]} {cause}"))
