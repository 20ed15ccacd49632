import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def start(tmp_path):
    """Starts the demo beside an unusable kubeconfig, and checks that it leaves nothing."""
    kubeconfig, scratch = tmp_path / "kubeconfig", tmp_path / "scratch"
    kubeconfig.write_text("not: [a kubeconfig")
    scratch.mkdir()
    environment = os.environ | {"KUBECONFIG": str(kubeconfig), "TMPDIR": str(scratch)}
    started = []

    def popen(prelude=""):
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        script += f"{prelude}\nfrom controllerkit.cli import main; main(['demo'])"
        started.append(
            subprocess.Popen(
                [sys.executable, "-c", script],
                env=environment,
                cwd=scratch,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                start_new_session=True,
            )
        )
        return started[-1]

    yield popen
    for process in started:
        with process:
            process.kill()
    assert kubeconfig.read_text() == "not: [a kubeconfig"
    assert list(scratch.iterdir()) == []


def read_until(demo, text):
    assert any(text in line for line in demo.stdout), demo.stderr.read()


def test_the_demo_tells_its_story_in_plain_text_when_piped(start):
    demo = start()
    output, errors = demo.communicate()
    assert (demo.returncode, errors) == (0, ""), output
    assert "\x1b" not in output
    assert output.count("cannot apply deployments.apps") == 2
    for text in ("add of Secret", "no write", "attempt 3", "apply Deployment", "write file"):
        assert text in output
    assert "All 17 checks passed." in output


def test_a_wrong_outcome_fails_the_demo(start):
    demo = start(
        "from controllerkit.cli.story import narrator, webapp\n"
        "async def idle(key, ctx): pass\n"
        "webapp.reconcile, narrator.PATIENCE_SECONDS = idle, 0"
    )
    output, errors = demo.communicate()
    assert demo.returncode == 1
    assert errors == "Error: the demo went wrong; this is not so: its status says SecretMissing\n"
    assert "passed" not in output


def test_ctrl_c_ends_the_demo_quietly_and_leaves_no_process(start):
    demo = start()
    read_until(demo, "2. ")
    programs = psutil.Process(demo.pid).children(recursive=True)
    assert programs
    os.killpg(demo.pid, signal.SIGINT)  # As a terminal does.
    _, errors = demo.communicate()
    assert (demo.returncode, errors) == (130, "")
    assert psutil.wait_procs(programs, timeout=10)[1] == []


@pytest.mark.parametrize(
    ("name", "module"), [("webapp", "webapp"), ("sync", "mirroring"), ("gitops", "gitops")]
)
def test_the_demo_runs_the_examples_themselves(name, module):
    inside = ROOT / "controllerkit" / "cli" / "story" / f"{module}.py"
    assert inside.read_text() == (ROOT / "examples" / name / "main.py").read_text()
