"""Notices when the operator's Python files are saved.

It looks only into the folders from which the operator imports, and not below them. That is few
enough to poll, which works on every file system, and costs nothing in a large repository.
"""

import asyncio
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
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
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if _is_source(entry.name):
                    with suppress(OSError):
                        found = entry.stat()
                        stamps[entry.path] = (found.st_mtime_ns, found.st_size, found.st_ino)
    return stamps


def _is_source(name: str) -> bool:
    """An editor's lock files, such as `.#main.py`, are not."""
    return name.endswith(".py") and not name.startswith(".")
