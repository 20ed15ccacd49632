"""Notices when the operator's Python files or templates are saved.

It looks only into the folders from which the operator imports, and into a `templates` folder in one
of those. That is few enough to poll, which works on every file system, and costs nothing in a large
repository.
"""

import asyncio
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.04

# The time of the last change, the size and the inode, since many editors save by renaming.
Stamp = tuple[int, int, int]


def import_folders() -> list[str]:
    """The folders in which this process has looked for modules, bar those of installed code."""
    installed = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    installed += [*site.getsitepackages(), site.getusersitepackages()]
    roots = [Path(each).resolve() for each in installed] + [Path(__file__).resolve().parents[2]]
    folders = (Path(each).resolve() for each in list(sys.path_importer_cache))
    return [str(f) for f in folders if not any(map(f.is_relative_to, roots)) and f.is_dir()]


class Sources:
    def __init__(self) -> None:
        self._folders: set[str] = set()
        self._stamps: dict[str, Stamp] = {}

    def add(self, folders: Iterable[str], read_after_ns: int) -> None:
        """Watch these too. A file that was saved after the given time counts as changed."""
        new = set(folders) - self._folders
        self._folders |= new
        self._stamps |= {path: s for path, s in _scan(new).items() if s[0] < read_after_ns}

    async def changed(self) -> list[str]:
        """Wait for a save, and for the writes that belong to it, and return the files."""
        before = self._stamps
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = _scan(self._folders)
            if now != self._stamps and now == before:
                old, self._stamps = self._stamps, now
                return sorted(path for path in old | now if old.get(path) != now.get(path))
            before = now


def _scan(folders: Iterable[str]) -> dict[str, Stamp]:
    stamps = {}
    for folder in folders:
        for path in _files(folder):
            with suppress(OSError):
                found = os.stat(path)
                stamps[path] = (found.st_mtime_ns, found.st_size, found.st_ino)
    return stamps


def _files(folder: str) -> Iterator[str]:
    with suppress(OSError):
        names = (name for name in os.listdir(folder) if name.endswith(".py"))
        yield from (os.path.join(folder, name) for name in filter(_is_source, names))
    for parent, children, files in os.walk(os.path.join(folder, "templates")):
        children[:] = filter(_is_source, children)
        yield from (os.path.join(parent, name) for name in filter(_is_source, files))


def _is_source(name: str) -> bool:
    """An editor's lock files and backups, such as `.#main.py` and `web.yaml~`, are not."""
    return not name.startswith((".", "#", "__pycache__")) and not name.endswith("~")
