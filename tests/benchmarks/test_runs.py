"""A contender that does not do its work gives no figures."""

import contextlib
import dataclasses
import shutil
import subprocess
import sys

import pytest

from benchmarks import against, cluster, machine, peers, pods
from benchmarks.model import CPU, MEMORY, Benchmark, Contender, Failed
from benchmarks.rig import ROOT, Options, Rig
from benchmarks.runner import Runner
from benchmarks.suites.caching import read_every_pod
from controllerkit.errors import ConfigError

COUNT = 3
RIGHT = [(pods.name(number), pods.ip(number)) for number in range(COUNT)]


def reader(rig, seen, then=""):
    """Start a contender that claims to have read these names and addresses."""
    code = (
        f"from benchmarks.contenders import probe\ntally = probe.Tally({COUNT})\n"
        f"for pair in {seen!r}: tally.add(*pair)\n{then}"
    )
    return rig.spawn([sys.executable, "-S", "-c", code], {"PYTHONPATH": str(ROOT)})


async def test_peak_memory_is_the_contenders_own(tmp_path):
    ballast = b"x" * 100 * 2**20
    with Rig("test", {}, tmp_path) as rig:
        process = reader(rig, RIGHT)
        figures = process.figures(await read_every_pod(process, COUNT))
    assert 1 < figures[MEMORY] < len(ballast) / 2**20


@pytest.mark.parametrize(
    ("seen", "then", "problem"),
    [
        (RIGHT[:-1], "", "exited with code 0 before"),
        ([*RIGHT[:-1], RIGHT[0]], "", "exited with code 0 before"),
        ([(name, None) for name, _ in RIGHT], "", "did not read every Pod"),
        ([], "raise OSError('no route')", r"(?s)exited with code 1.*no route"),
    ],
)
async def test_a_contender_that_skips_work_fails_its_run(tmp_path, seen, then, problem):
    with Rig("test", {}, tmp_path) as rig, pytest.raises(Failed, match=problem):
        await read_every_pod(reader(rig, seen, then), COUNT)


async def test_a_contender_that_hangs_fails_and_is_ended(tmp_path):
    with Rig("test", {}, tmp_path, Options(timeout=0.2)) as rig:
        process = reader(rig, [], "import signal; signal.pause()")
        with pytest.raises(Failed, match="s passed before"):
            await read_every_pod(process, COUNT)
    assert process.popen.returncode is not None


async def test_contenders_take_turns_and_one_failure_voids_only_its_own_runs():
    order, emitted = [], []

    async def run(rig):
        order.append(rig.name)
        if order.count("pair-flaky") == 2 and rig.name == "pair-flaky":
            raise Failed("it skipped a Pod")
        return {CPU: 1}

    contenders = dict.fromkeys(("steady", "flaky"), Contender(run))
    benchmark = Benchmark("pair", "", contenders, (), needs_cluster=False)
    await Runner(Options(), contenders, cluster.started, "").run([benchmark], emitted.append)
    series = emitted[0].benchmarks["pair"].contenders
    assert order == ["pair-steady", "pair-flaky", "pair-flaky", "pair-steady", "pair-steady"]
    assert len(series["steady"].runs) == 3
    assert (series["flaky"].runs, series["flaky"].problem) == ([], "it skipped a Pod")


async def test_a_benchmark_has_its_own_number_of_runs_and_a_slow_contender_runs_once():
    async def run(rig):
        return {CPU: 1}

    contenders, emitted = dict.fromkeys(("quick", "slow"), Contender(run)), []
    benchmark = Benchmark("pair", "", contenders, (), needs_cluster=False)
    options = Options(runs=9, runs_of={"pair": 2}, once={"slow"})
    await Runner(options, contenders, cluster.started, "").run([benchmark], emitted.append)
    series = emitted[0].benchmarks["pair"].contenders
    assert (len(series["quick"].runs), len(series["slow"].runs)) == (2, 1)


async def test_a_peer_without_its_toolchain_is_left_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(peers, "cache_folder", lambda: tmp_path)
    contenders = {p.name: Contender(None, p) for p in (peers.CONTROLLER_RUNTIME, peers.KUBE_RS)}
    benchmark = Benchmark("pair", "", contenders, ())
    await Runner(Options(), contenders, None, "").run([benchmark], pytest.fail)
    messages = capsys.readouterr().err
    assert "Leaving controller-runtime out of pair: building it needs `go`" in messages
    assert "Leaving kube-rs out of pair: building it needs `cargo`" in messages


def test_a_peer_is_built_outside_the_tree_and_again_when_its_sources_change(tmp_path, monkeypatch):
    (source := tmp_path / "tree/go/main").parent.mkdir(parents=True)
    monkeypatch.setattr(peers, "_CONTENDERS", tmp_path / "tree")
    monkeypatch.setattr(peers, "cache_folder", lambda: tmp_path)
    build = (sys.executable, "-c", "open('contender', 'a').write(open('main').read())")
    peer = dataclasses.replace(
        peers.CONTROLLER_RUNTIME, build=build, toolchain=(sys.executable, "-V")
    )
    source.write_text("a")
    assert [peer.program().read_text() for _ in range(2)] == ["a", "a"]
    source.write_text("b")
    assert peer.program().read_text() == "ab"
    assert list(source.parent.iterdir()) == [source]


async def test_a_contender_that_reports_only_its_work_is_measured_from_outside(tmp_path):
    code = (
        "import signal, time\nwhile time.process_time() < 0.05: pass\n"
        """print('@benchmark {"event": "done"}', flush=True); signal.pause()"""
    )
    with Rig("test", {}, tmp_path) as rig:
        process = rig.spawn([sys.executable, "-S", "-c", code])
        figures = process.figures(await process.report("done"))
    assert 0.05 <= figures[CPU] < 1 and figures[MEMORY] > 1


async def test_each_run_gets_a_control_plane_of_its_own(monkeypatch):
    events, numbers = [], iter(range(4))

    @contextlib.asynccontextmanager
    async def connect():
        yield (number := next(numbers))
        events.append(f"stopped {number}")

    async def run(rig):
        events.append(f"ran on {rig.cluster}")
        return {CPU: 1}

    async def versions(cluster):
        return {}

    monkeypatch.setattr(machine, "cluster_versions", versions)
    benchmark = Benchmark("pair", "", dict.fromkeys("ab", Contender(run)), ())
    await Runner(Options(runs=2), "ab", connect, "").run([benchmark], lambda _: None)
    assert events == [f"{what} {number}" for number in range(4) for what in ("ran on", "stopped")]


async def test_a_twin_runs_the_contender_and_the_package_of_the_other_checkout(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "controllerkit").mkdir()
    (tmp_path / "controllerkit/__init__.py").write_text("MARK = 7")
    (tmp_path / "benchmarks/contenders/queues.py").write_text(
        "import controllerkit; from benchmarks.contenders import probe\n"
        "probe.report('done', mark=controllerkit.MARK)"
    )

    async def run(rig):
        return {CPU: (await rig.start("queues").report("done"))["mark"]}

    contenders = {"ours": Contender(run), "peer": Contender(run, peers.KOPF)}
    alone, emitted = Benchmark("pair", "", contenders, (), needs_cluster=False), []
    pair = against.with_twins(alone, contenders, tmp_path)
    assert list(pair.contenders) == ["ours", "ours-other", "peer"]
    assert ("ours-other", CPU) in {target.base for target in pair.targets}
    await Runner(Options(runs=1), {"ours-other"}, None, "").run([pair], emitted.append)
    assert emitted[0].benchmarks["pair"].medians() == {"ours-other": {CPU: 7}}


def test_our_environment_has_the_checkouts_dependencies_at_their_pinned_versions(tmp_path):
    (tmp_path / "pyproject.toml").write_text('project.dependencies = ["PyYAML>=6", "h2>=4"]')
    (tmp_path / "constraints.txt").write_text("# Pins.\npyyaml==6.0.5\nuvloop==0.24.0\n")
    assert peers.environment_of(tmp_path).requirements == ("pyyaml==6.0.5", "h2>=4")


def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    argv = [sys.executable, "-m", "benchmarks", "queue", "--against", tmp_path]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "has no controllerkit" in done.stderr


def test_the_address_of_a_control_plane_that_is_gone_is_not_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "cache_folder", lambda: tmp_path)
    (tmp_path / "held.json").write_text('{"kubeconfig": "", "etcd": "", "assets": ""}')
    with pytest.raises(ConfigError, match="no control plane is held"):
        cluster.reused()


def test_a_file_that_holds_no_results_is_refused_and_kept(tmp_path):
    path = tmp_path / "other.json"
    path.write_text("[1]")
    argv = [sys.executable, "-m", "benchmarks", "queue", "--json", path]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: cannot read results")
    assert path.read_text() == "[1]"
