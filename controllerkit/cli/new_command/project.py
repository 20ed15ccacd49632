"""Fills in the template, and writes all of its files or none."""

import json
import os
import shlex
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from string import Template
from urllib.parse import urlsplit

from controllerkit.cli.new_command.existing import ExistingKind
from controllerkit.cli.new_command.names import package_of
from controllerkit.errors import Error
from controllerkit.objects import guess_plural

_TEMPLATE = Path(__file__).with_name("template")
_FROM_CRD = Path(__file__).with_name("from_crd")  # Its files take the place of the template's.
_OPEN_STATUS = """\
    # `Ready` is true unless this block raises, and then it says why not.
    async with ctx.status(obj, condition="Ready"):
    """
_NOT_TEXT_IN_YAML = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


def requirement() -> str:
    """Where this controllerkit came from, since its name is not on a public index."""
    installed = metadata.distribution("controllerkit")
    if (recorded := installed.read_text("direct_url.json")) is None:
        return f"controllerkit=={installed.version}"
    origin = json.loads(recorded)
    parts = urlsplit(origin["url"])
    # The project will be committed, so it gets no password or token. ssh needs its user.
    if parts.scheme != "ssh":
        parts = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="")
    url = parts.geturl()
    if vcs := origin.get("vcs_info"):
        # The pip of Python 3.11 refuses such a URL without a host.
        url = f"{vcs['vcs']}+{url.replace('file:///', 'file://localhost/')}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"controllerkit @ {url}"


def render(
    name: str, group: str, kind: str, needed: str, existing: ExistingKind | None = None
) -> dict[Path, str]:
    package = package_of(name)
    values = {
        "name": name,
        "package": package,
        "group": group,
        "kind": kind,
        "plural": guess_plural(kind),
        "kind_in_yaml": f'"{kind}"' if kind.lower() in _NOT_TEXT_IN_YAML else kind,
        "kind_in_import": kind if len(package + kind) <= 83 else f"(\n    {kind},\n)",
        "requirement_in_toml": json.dumps(needed, ensure_ascii=False),
        "requirement_in_shell": shlex.quote(needed),
    }
    if existing is None:
        return _filled(_TEMPLATE, values)
    values["open_status"] = _OPEN_STATUS if existing.reports_ready else ""
    values["child_namespace"] = "key.namespace" if existing.namespaced else "ctx.client.namespace"
    made = {
        Path(package, "api.py"): existing.classes,
        Path("sample.yaml"): existing.sample,
        Path("crd.yaml"): existing.definition,
    }
    return _filled(_TEMPLATE, values) | _filled(_FROM_CRD, values) | made


def _filled(folder: Path, values: dict[str, str]) -> dict[Path, str]:
    files = {}
    for source in sorted(folder.rglob("*.in")):
        path = source.relative_to(folder).with_suffix("").as_posix()
        path = path.replace("dot-", ".").replace("package/", f"{values['package']}/")
        files[Path(path)] = Template(source.read_text("utf-8")).substitute(values)
    return files


def write(folder: Path, files: dict[Path, str]) -> None:
    if taken := [str(folder / path) for path in files if os.path.lexists(folder / path)]:
        more = f", and so do {len(taken) - 1} more of its files" if taken[1:] else ""
        raise Error(f"{taken[0]} exists{more}; nothing was written")
    try:
        with ExitStack() as undo:
            for path, text in files.items():
                target = folder / path
                for parent in reversed(target.parents):
                    if not parent.is_dir():
                        parent.mkdir()
                        undo.callback(parent.rmdir)
                with target.open("x", encoding="utf-8") as file:
                    undo.callback(target.unlink)
                    file.write(text)
            undo.pop_all()
    except OSError as error:
        where = error.filename or folder
        raise Error(f"cannot create {where}: {error.strerror}; nothing was written") from None
