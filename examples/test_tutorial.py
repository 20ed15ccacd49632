import re
import subprocess
import sys
from pathlib import Path

TUTORIAL = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")


def passes(folder, *arguments, code=0):
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout


def side(hunk, marks):
    return "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] in marks)


def edit(file, diff):
    text = file.read_text()
    for hunk in diff.split("@@\n"):
        assert text.count(side(hunk, " -")) == 1
        text = text.replace(side(hunk, " -"), side(hunk, " +"))
    file.write_text(text)


def test_the_tutorials_project_passes_its_tests_after_the_tutorials_edits(tmp_path):
    command = re.search(r"(?m)^controllerkit new .*", TUTORIAL)[0].split()
    passes(tmp_path, *command)
    project = tmp_path / command[2]
    [quoted] = re.findall(r"```py\n(.*?)```", TUTORIAL, re.DOTALL)
    assert quoted in (project / "shop_operator" / "main.py").read_text()
    *edits, bug = re.findall(r"```diff\n--- (\S+)\n(.*?)```", TUTORIAL, re.DOTALL)
    for name, diff in edits:
        edit(project / name, diff)
    assert "4 passed" in passes(project, "pytest", "-q")

    edit(project / bug[0], bug[1])
    typed, printed = re.search(r"\$ (controllerkit check .*?)\n(.*?)```", TUTORIAL, re.S).groups()
    assert printed in passes(project, *typed.split(), "--only", "remove", code=1)
