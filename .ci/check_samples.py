"""Type-checks the examples, and each Python block of the README and the docs as a module."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        modules = []
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
            text = page.read_text(encoding="utf-8")
            for block in BLOCK.finditer(text):
                # Blank lines in front make mypy's line numbers those of the page.
                line = text.count("\n", 0, block.start(1))
                # A block that opens with a file's name can be imported by later ones.
                named = re.match(r"# (\w+\.py)\n", block[1])
                name = named[1] if named else f"{page.stem.replace('-', '_')}_{line}.py"
                module = Path(folder, name)
                module.write_text("\n" * line + block[1], encoding="utf-8")
                modules.append(module)
        for example in sorted(ROOT.glob("examples/*/main.py")):
            module = Path(folder, f"example_{example.parent.name}.py")
            module.write_bytes(example.read_bytes())
            modules.append(module)
        return subprocess.call([sys.executable, "-m", "mypy", *map(str, modules)], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
