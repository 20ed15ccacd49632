"""Targets, the results file, the page and the templates: all that needs no process."""

import xml.etree.ElementTree as ElementTree

import pytest

from benchmarks import page, released, results, tables
from benchmarks.model import CPU, MEMORY, WALL, Target
from benchmarks.results import Invocation, Outcome, Results, Series
from benchmarks.suites import BENCHMARKS
from benchmarks.template import Template, varint
from controllerkit.errors import ConfigError


def cache_results(invocation, pods=20_000, **cpu_seconds):
    contenders = {
        name: Series(invocation, [{CPU: cpu, MEMORY: 100, WALL: 1} for cpu in runs])
        for name, runs in cpu_seconds.items()
    }
    made = Invocation("python -m benchmarks", "2026-01-01", "2 cores", {"kopf": "1"})
    return Results({invocation: made}, {"cache": Outcome({"pods": pods}, contenders)})


def verdict(found, label):
    return next(each for each in tables.verdicts(found) if each.target.label == label)


def test_a_ratio_is_judged_against_its_target():
    found = cache_results("a", controllerkit=[1, 2, 90], go=[4, 4, 4], kopf=[20, 20, 20])
    against_go = verdict(found, "CPU / Go's")
    assert (against_go.value, against_go.result) == (0.5, "met")
    assert verdict(found, "CPU / kopf's").result == "missed"
    assert verdict(found, "CPU / cloudcoil's").result == "not measured"


def test_a_ratio_is_the_median_of_the_ratios_of_neighbouring_runs():
    # The machine halves its speed between the two runs of the second round.
    found = cache_results("a", controllerkit=[1, 1, 2], go=[2, 4, 4])
    assert verdict(found, "CPU / Go's").value == 0.5


def test_only_our_chosen_contenders_get_a_twin_on_the_release_and_it_runs_next_to_them():
    cache = released.beside_release(BENCHMARKS["cache"], {"controllerkit", "go", "kopf"})
    added = cache.contenders.keys() - BENCHMARKS["cache"].contenders.keys()
    assert added <= {"controllerkit-released"}
    assert list(cache.contenders)[:2] == ["controllerkit", "controllerkit-released"]
    assert cache.contenders["controllerkit-released"].released
    assert ("controllerkit-released", CPU) in {target.base for target in cache.targets}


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
    assert verdict(found, "CPU / Go's").measured == "0.500 †"


def test_versions_that_differ_only_in_their_commit_are_given_once():
    versions = ["0.1.0 (aa) with x 1", "0.1.0 (bb-dirty) with x 1", "0.1.0 (cc) with x 2"]
    made = {each: Invocation("run", "2026-01-01", "2 cores", {"ours": each}) for each in versions}
    table = tables.conditions(Results(made, {}))
    assert "| 0.1.0 (aa, bb-dirty) with x 1; 0.1.0 (cc) with x 2 |" in table
    assert table.count("2 cores") == 1


def test_figures_of_different_sizes_are_never_compared():
    found = cache_results("a", controllerkit=[8], go=[4])
    found.merge(cache_results("b", pods=200, controllerkit=[2]))
    assert verdict(found, "CPU / Go's").result == "not measured"
    assert list(found.invocations) == ["b"]


def test_a_failure_replaces_earlier_figures():
    found, failed = cache_results("a", controllerkit=[2], go=[4]), cache_results("b")
    failed.benchmarks["cache"].contenders["controllerkit"] = Series("b", problem="it crashed")
    found.merge(failed)
    assert verdict(found, "CPU / Go's").result == "failed"


def test_results_survive_their_file_and_another_file_is_refused(tmp_path):
    path, found = tmp_path / "results.json", cache_results("a", go=[1, 2])
    results.save(path, found)
    assert results.load(path) == found
    path.write_text('{"name": "something else"}')
    with pytest.raises(ConfigError, match="cannot read results"):
        results.load(path)


def test_the_page_keeps_its_text_and_holds_only_the_latest_figures(tmp_path):
    path = tmp_path / "performance.md"
    path.write_text(f"Above\n{page.BEGIN}\n{page.END}\nBelow\n")
    page.rewrite(path, cache_results("a", controllerkit=[7.77], go=[4]))
    page.rewrite(path, cache_results("b", controllerkit=[1, 2, 3.25], go=[4, 4, 4]))
    text = path.read_text()
    assert text.startswith("Above\n") and text.endswith("\nBelow\n")
    assert "2 (1 to 3.25)" in text and "2 cores" in text and "7.77" not in text
    labels = list(ElementTree.parse(tmp_path / "performance.svg").getroot().itertext())
    assert "0.500 (at most 0.8): met" in labels


def test_a_page_without_the_marks_is_left_alone(tmp_path):
    path = tmp_path / "notes.md"
    path.write_text("Mine")
    with pytest.raises(ConfigError, match="needs the line"):
        page.rewrite(path, cache_results("a", go=[4]))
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
