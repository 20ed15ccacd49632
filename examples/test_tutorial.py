import re
import subprocess
import sys
from pathlib import Path

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


def test_the_tutorials_operator_passes_the_tutorials_test(tmp_path):
    blocks = re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    for name, source in blocks:
        (tmp_path / name).write_text(source)
    command = [sys.executable, "-m", "pytest", "-q"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 passed" in result.stdout
