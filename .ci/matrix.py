"""Runs the suite on the oldest and newest Python and Kubernetes, and the oldest dependencies.

Usage: matrix.py [ROW...]. Each row gets a Python from conda-forge, in a temporary folder.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Python, Kubernetes, and whether dependencies are at their declared lower bounds.
ROWS = {"oldest": ("3.11", "1.30", True), "newest": ("3.14", "1.34", False)}


def install_python(version: str, folder: str) -> Path:
    download = [sys.executable, "-P", ROOT / "controllerkit/testing/_download.py", folder]
    subprocess.run([*download, f"python {version}.*", "python-gil", "pip"], check=True)
    return Path(folder, "prefix/bin/python")


def lower_bounds() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"].values()
    declared = [*project["dependencies"], *(each for extra in extras for each in extra)]
    return [each.replace(">=", "==") for each in declared if ">=" in each]


def passes(python_version: str, kubernetes: str, oldest: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        python = install_python(python_version, folder)
        pins = lower_bounds() if oldest else ["--constraint", "constraints.txt"]
        install = [python, "-m", "pip", "install", "--quiet", *pins, "-e", ".[testing,dev]"]
        subprocess.run(install, cwd=ROOT, check=True)
        test = [python, "-m", "pytest", "--quiet", "-n", "2", "--dist", "loadfile"]
        environment = {**os.environ, "CONTROLLERKIT_KUBERNETES_VERSION": kubernetes}
        return subprocess.call(test, cwd=ROOT, env=environment) == 0


def main(names: list[str]) -> int:
    if unknown := set(names) - ROWS.keys():
        sys.exit(f"there is no row {unknown.pop()}; choose from {', '.join(ROWS)}")
    results = {name: passes(*ROWS[name]) for name in names or ROWS}
    for name, passed in results.items():
        python, kubernetes, _ = ROWS[name]
        print(
            f"{name}: Python {python}, Kubernetes {kubernetes}: {'passed' if passed else 'FAILED'}"
        )
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
