"""Targets, the results file, the page and the templates: all that needs no process."""

import xml.etree.ElementTree as ElementTree

import pytest

from benchmarks import page, pods, results, summary, tables
from benchmarks.model import CPU, MEMORY, WALL, Target
from benchmarks.results import Invocation, Outcome, Results, Series
from benchmarks.suites import BENCHMARKS
from benchmarks.suites.caching import GO
from benchmarks.template import Template, field, varint, with_fields
from controllerkit.errors import ConfigError

AGAINST_GO = f"CPU / {GO}'s"


def cache_results(invocation, pods=20_000, **cpu_seconds):
    contenders = {
        GO if name == "go" else name: Series(
            invocation, [{CPU: cpu, MEMORY: 100, WALL: 1} for cpu in runs]
        )
        for name, runs in cpu_seconds.items()
    }
    made = Invocation("python -m benchmarks", "2026-01-01", "2 cores", {"kopf": "1"})
    return Results({invocation: made}, {"cache": Outcome({"pods": pods}, contenders)})


def verdict(found, label):
    return next(each for each in tables.verdicts(found, ["cache"]) if each.target.label == label)


def test_a_ratio_is_judged_against_its_target():
    found = cache_results("a", controllerkit=[1, 2, 90], go=[4, 4, 4], kopf=[20, 20, 20])
    against_go = verdict(found, AGAINST_GO)
    assert (against_go.value, against_go.result) == (0.5, "met")
    assert verdict(found, "CPU / kopf's").result == "missed"
    assert verdict(found, "CPU / cloudcoil's").result == "not measured"


def test_a_ratio_is_the_median_of_the_ratios_of_neighbouring_runs():
    # The machine halves its speed between the two runs of the second round.
    found = cache_results("a", controllerkit=[1, 1, 2], go=[2, 4, 4])
    assert verdict(found, AGAINST_GO).value == 0.5


def test_bounds_hold_in_their_own_direction():
    def met(bound):
        return [Target("", ("a", "x"), None, 2, bound).is_met(value) for value in (1, 2, 3)]

    assert met("at most") == [True, True, False]
    assert met("under") == [True, False, False]
    assert met("at least") == [False, True, True]


def test_a_target_with_a_unit_is_a_difference():
    target = Target("", ("a", "x"), ("b", "x"), 2, unit="ms")
    assert target.value({"a": {"x": 1}, "b": {"x": -0.5}}) == 1.5


def test_each_target_names_contenders_of_its_benchmark():
    for benchmark in BENCHMARKS.values():
        assert all(t.contenders <= benchmark.contenders.keys() for t in benchmark.targets)


def test_a_rerun_keeps_the_other_contenders_and_marks_the_ratio():
    found = cache_results("a", controllerkit=[8], go=[4])
    found.merge(cache_results("b", controllerkit=[2]))
    assert verdict(found, AGAINST_GO).measured == "0.500 †"


def test_figures_of_different_sizes_are_never_compared():
    found = cache_results("a", controllerkit=[8], go=[4])
    found.merge(cache_results("b", pods=200, controllerkit=[2]))
    assert verdict(found, AGAINST_GO).result == "not measured"
    assert list(found.invocations) == ["b"]


def test_a_failure_replaces_earlier_figures():
    found, failed = cache_results("a", controllerkit=[2], go=[4]), cache_results("b")
    failed.benchmarks["cache"].contenders["controllerkit"] = Series("b", problem="it crashed")
    found.merge(failed)
    assert verdict(found, AGAINST_GO).result == "failed"


def test_results_survive_their_file_and_another_file_is_refused(tmp_path):
    path, found = tmp_path / "results.json", cache_results("a", go=[1, 2])
    results.save(path, found)
    assert results.load(path) == found
    path.write_text('{"name": "something else"}')
    with pytest.raises(ConfigError, match="cannot read results"):
        results.load(path)


def test_the_readmes_keep_their_text_and_hold_only_the_latest_figures(tmp_path):
    path, readme = tmp_path / "benchmarks/README.md", tmp_path / "README.md"
    path.parent.mkdir()
    (tmp_path / "docs").mkdir()
    path.write_text("\n".join(["Above", *page.marks("figures"), "Below"]))
    readme.write_text("\n".join(["Above", *page.marks("summary"), "Below"]))
    page.write_all(tmp_path, cache_results("a", controllerkit=[7.77], go=[4]))
    page.write_all(tmp_path, cache_results("b", controllerkit=[1, 2, 3.25], go=[4, 4, 4]))
    for text in (path.read_text(), readme.read_text()):
        assert text.startswith("Above\n") and text.endswith("\nBelow")
        assert "7.8" not in text and "7.77" not in text and "loses" not in text
    assert "**2.0 s**" in readme.read_text()
    assert "2 (1 to 3.25)" in path.read_text() and "2 cores" in path.read_text()
    labels = list(ElementTree.parse(tmp_path / "docs/performance.svg").getroot().itertext())
    assert {"Caching 20,000 Pods", GO, "4.0 s"} <= set(labels)


def test_the_summary_names_each_figure_in_which_a_peer_is_ahead():
    found = cache_results("a", controllerkit=[6], go=[4], kopf=[20])
    assert summary.losses(found).endswith(f"\n- Caching 20,000 Pods: CPU is 1.50 times {GO}'s.")


def test_phases_get_a_table_of_their_own():
    runs = [{CPU: 3, f"create: {CPU}": 2, f"resync: {CPU}": 1}]
    outcome = Outcome({"apps": 5}, {"controllerkit": Series("a", runs), GO: Series("a", [], "no")})
    whole, phases = tables.figures_table(BENCHMARKS["operator"], outcome).split("\n\n")[2:]
    assert "create" not in whole and "failed" in whole
    assert phases.splitlines()[-1].replace(" ", "") == "|resync|controllerkit|1|"


def test_requests_get_a_table_in_which_a_run_that_sent_none_counts_too():
    runs = [{CPU: 1}, {CPU: 1, "sent GET secrets": 4}, {CPU: 1}]
    outcome = Outcome({"apps": 5}, {"controllerkit": Series("a", runs)})
    whole, requests = tables.figures_table(BENCHMARKS["operator"], outcome).split("\n\n")[2:]
    assert "secrets" not in whole
    assert requests.splitlines()[-1] == "| GET secrets | 0 (0 to 4)    |"


def test_a_page_without_the_marks_is_left_alone(tmp_path):
    path = tmp_path / "notes.md"
    path.write_text("Mine")
    with pytest.raises(ConfigError, match="needs the line"):
        page.write_tables(path, cache_results("a", go=[4]))
    assert path.read_text() == "Mine"


def test_a_copy_replaces_each_value_once_even_where_marks_overlap():
    marks = {"app": "web-9", "name": "web-99", "time": varint(300)}
    template = Template(b"web-99 web-9 \xac\x02", marks)
    copy = template.copy({"app": "app-1", "name": "web-91", "time": varint(301)})
    assert copy == b"web-91 app-1 \xad\x02"


def test_a_copy_that_would_break_the_encoding_is_refused():
    with pytest.raises(ValueError, match="name must be 3 bytes long"):
        Template(b"abc", {"name": "abc"}).copy({"name": "ab"})
    with pytest.raises(ValueError, match="has no uid"):
        Template(b"abc", {"name": "abc", "uid": "xyz"})


def test_fields_are_added_inside_the_servers_envelope():
    def stored(body):
        return b"k8s\0" + field(1, "kind") + field(2, body) + field(3, "")

    assert with_fields(stored(b"x" * 127), field(3, 300)) == stored(b"x" * 127 + b"\x18\xac\x02")


def test_each_of_the_most_pods_has_a_name_of_its_own_and_a_tenth_has_every_workload():
    numbers = range(BENCHMARKS["cache-large"].sizes["pods"] // pods.WORKLOADS * pods.WORKLOADS)
    assert len({pods.name(number) for number in numbers[:: pods.WORKLOADS]}) == 750
    tenth = [number for number in numbers if not pods.tenth(number)]
    assert len(tenth) == 15_000
    assert len({pods.name(number)[:-5] for number in tenth}) == 200
