"""A script that installs conda-forge packages: `FOLDER SPEC...` fills `FOLDER/prefix`.

It is a separate process, since py-rattler cannot be interrupted and never frees its threads.
"""

import asyncio
import os
import sys
from pathlib import Path


async def download(folder: Path, specs: list[str]) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=folder / "index", show_progress=True),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, folder / "prefix", cache_dir=folder / "packages", execute_link_scripts=False
    )


if __name__ == "__main__":
    code = 0
    try:
        asyncio.run(download(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:
        print(error, flush=True)
        code = 1
    # py-rattler's threads can crash an interpreter that is shutting down.
    os._exit(code)
