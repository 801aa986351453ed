import os
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedstride.report.attendance import Mark
from fedstride.report.charts import cost_axis, quality, thinned, value_axis
from fedstride.report.comparison import cost_to_reach, metrics_of, settings
from fedstride.report.fairness import fairness, ranking
from fedstride.report.page import render
from fedstride.report.reading import Score, read_runs
from tests.support.records import line, record


def read(folder, rounds, **job):
    return read_runs([record(folder, rounds, **job).path])[0]


def accuracies(*values, **figures):
    return [{"test": {"accuracy": value}} | figures for value in values]


def test_curves_are_placed_by_round_by_time_and_by_bytes(tmp_path):
    rounds = accuracies(0.5, None, 1.0)
    rounds[2] |= {"seconds": 6, "bytes_up": 9000}
    runs = [read(tmp_path, rounds)]
    drawn = quality(metrics_of(runs, None)[0], runs)
    # Round 1 is a third of the rounds, 2 of 10 s and 4 of 20 kB. Round 2 has no score, but costs.
    assert [chart.lines for chart in drawn.charts] == [
        [[(x, 100), (100, 0)]] for x in (33.3, 20, 20)
    ]
    assert drawn.readouts == [["50.0% at round 1, 2 s, 4 kB", "100.0% at round 3, 10 s, 20 kB"]]


def test_runs_race_to_the_best_that_all_reached(tmp_path):
    runs = [
        read(tmp_path / "a", accuracies(0.5, 0.8, 0.9), local={"lr": 0.1, "steps": 3}),
        read(tmp_path / "b", accuracies(0.2, 0.4, 0.7, 0.6), local={"lr": 0.2, "epochs": None}),
    ]
    assert cost_to_reach(metrics_of(runs, None)[0], runs) == (0.7, [(2, 4, 8000), (3, 6, 12_000)])
    differing, shared = settings(runs)
    assert differing == {
        "rounds": ["3", "4"],
        "local.lr": ["0.1", "0.2"],
        "local.steps": ["3", "\N{EN DASH}"],
    }
    assert shared == {"task": "task.py:Task", "workers.count": "1"}


def test_an_unknown_metric_improves_when_the_loss_does(tmp_path):
    first = {"regret": 5, "joy": 1, "loss": 2, "val_MAE": 1, "macro f1": 0.9}
    second = {"regret": 4, "joy": 2, "loss": 1, "val_MAE": 2, "macro f1": 0.1}
    runs = [read(tmp_path, [{"test": first}, {"test": second}])]
    signs = [(metric.key[1], metric.sign) for metric in metrics_of(runs, "joy")]
    assert signs == [("joy", 1), ("loss", -1), ("regret", -1), ("val_MAE", -1), ("macro f1", 1)]
    told = read(tmp_path, [{"test": first}], stop={"metric": "Regret", "better": "lower"})
    assert metrics_of([told], "test regret")[0].sign == -1


@pytest.mark.parametrize(
    ("values", "sign", "behind"),
    [
        ([0.80, 0.50, 0.82, 0.78, 0.84], 1, "b"),  # 0.3 from the median; the usual is 0.02
        ([0.80, 0.50, 0.82, 0.78, 0.84], -1, ""),  # as a loss, 0.5 is the best
        ([1.0, 1.0, 1.0, 0.95], 1, ""),  # unusual, but within a tenth
        ([0.2, 0.4, 0.6, 0.8, 1.0], 1, ""),  # 0.4 from the median; the usual is 0.2
        ([1.0, 9.0, None, 1.1, 0.9], -1, "cb"),
        ([None], 1, "a"),
    ],
)
def test_who_is_far_behind(values, sign, behind):
    table = ranking(dict(zip("abcde", (Score(v, 1, 1) for v in values), strict=False)), sign)
    assert "".join(name for name, _ in table.ranked[: table.behind]) == behind


def test_a_score_of_an_early_global_is_not_held_against_a_site():
    scores = {"new": Score(0.9, 100, 1), "fair": Score(0.8, 90, 1), "old": Score(0.1, 89, 1)}
    table = ranking(scores, 1)
    assert [name for name, _ in table.ranked] == ["fair", "new"]
    assert (table.behind, table.outdated) == (0, [("old", scores["old"])])


def test_a_diverged_run_does_not_flatten_the_bars_of_the_others(tmp_path):
    runs = [
        read(tmp_path / str(loss), [{"sites": {"a": {"test": {"loss": loss}}}}])
        for loss in (2, 4, 1e9)
    ]
    assert [axis.high for axis in fairness(metrics_of(runs, None)[0], runs).axes] == [4, 4, 1e9]


def test_attendance_keeps_the_worst_of_each_column(tmp_path):
    rounds = [{"workers": ["a", "b"]} for _ in range(160)]  # two rounds to a column
    rounds[2] = {"workers": ["a"], "rejected": {"b": "NaN"}}
    rounds[3] = {"workers": ["a"], "missing": ["b"]}
    rounds[4]["sites"] = {"a": {"seconds": 1}, "b": {"seconds": 2.1}}
    rounds[6]["sites"] = {"a": {"seconds": 0.01}, "b": {"seconds": 0.1}}  # mere jitter
    attendance = read(tmp_path, rounds).attendance
    (first, b), (second, _) = attendance.notable()
    assert (first, second) == ("b", "a")
    assert list(b.stretches()) == [("counted", 1), ("refused", 1), ("slow", 1), ("counted", 77)]
    assert attendance.totals()[Mark.COUNTED :] == [318, 1, 1, 1]
    assert b.seconds / b.answers == 1.1


def test_thinning_keeps_spikes_and_both_ends():
    curve = dict.fromkeys(range(1, 5001), 1.0) | {1234: 9.0, 1235: -9.0}
    kept = dict(thinned(curve))
    assert len(kept) <= 202 and {1, 1234, 1235, 5000} <= kept.keys()


def test_axes_are_marked_at_round_numbers():
    assert [*value_axis([0.31, 0.88], is_percent=True).marks.values()] == [
        f"{percent}%" for percent in (20, 40, 60, 80, 100)
    ]
    assert cost_axis(2, least_step=1).marks == {0: "0", 1: "1", 2: "2"}
    diverged = value_axis([0.1, 1e7], is_percent=False)
    assert diverged.place(1000) == 50 and [*diverged.marks] == [1, 100, 1e4, 1e6]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=3))
def test_any_finite_values_get_an_axis_with_distinct_marks(values):
    axis = value_axis(values, is_percent=False)
    assert 1 <= len(set(axis.marks.values())) == len(axis.marks) <= 7
    assert 0 <= axis.place(min(values)) <= axis.place(max(values)) <= 100


def test_unfinished_and_abandoned_lines_are_left_out(tmp_path):
    state = record(tmp_path, accuracies(0.5, 0.6))
    with state.metrics.open("a") as file:
        file.write(line(3, test={"accuracy": 0.7}) + line(4)[:20])
    assert read_runs([tmp_path])[0].curves == {("test", "accuracy"): {1: 0.5, 2: 0.6}}


def test_runs_are_named_by_what_tells_them_apart(tmp_path):
    folders = [record(tmp_path / name / "state", []).path for name in "ab"]
    assert [run.name for run in read_runs([*folders, folders[0]])] == ["a/state", "b/state"]


def test_the_page_stays_small_with_many_rounds_and_sites(tmp_path):
    sites = {f"site-{i}": {"seconds": i % 7, "test": {"accuracy": i / 1e4}} for i in range(10_000)}
    rounds = accuracies(*(i % 97 / 97 for i in range(3000)))
    rounds[-1] |= {"sites": sites, "rejected": {name: f"{name} failed" for name in sites}}
    page = render([read(tmp_path, rounds)], None)
    assert len(page.encode()) < 60_000
    assert "All 10,000 sites" in page and "9,990 other reasons" in page


def test_the_command_needs_no_torch(tmp_path):
    record(tmp_path / "run", accuracies(0.5))
    result = subprocess.run(
        [sys.executable, "-m", "fedstride", "report", "run", "--out", "new/page.html"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = set(re.findall(r"\| +(\S+)$", result.stderr, re.MULTILINE))
    assert "jinja2" in imported and not imported & {"torch", "numpy", "grpc"}
    assert "50.0%" in (tmp_path / "new" / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["good", "nowhere"], "nowhere is not a coordinator's state folder"),
        (["good", "torn"], "Line 2 of torn/metrics.jsonl is damaged"),
        (["good", "--metric", "f1"], "No run has a metric named f1. They have: test accuracy."),
        (["good", "--out", "good/run.json"], "good/run.json exists, and is not an .html file"),
    ],
)
def test_a_mistake_is_named_and_overwrites_nothing(fed, arguments, message):
    progress = record(fed.folder / "good", accuracies(0.5)).progress
    record(fed.folder / "torn", [{}, {}]).metrics.write_text(line(1) + "\0\0\n")
    (fed.folder / "page.html").write_text("earlier")
    before = progress.read_text()
    fed.command("report", "--out", "page.html", *arguments).fails(message)
    assert ((fed.folder / "page.html").read_text(), progress.read_text()) == ("earlier", before)
