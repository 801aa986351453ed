"""TensorBoard events and the Prometheus endpoint, read back by those projects' own readers."""

import json
import socket
import sys
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedstride.common.transport.address import Address
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import HistoryReader, Line
from fedstride.coordinator.standing.queue import Queue
from fedstride.coordinator.status import Status, WorkerStatus
from fedstride.monitor.prometheus import QueueFigures
from fedstride.monitor.watching import Monitors, watching
from fedstride.report.page import render
from fedstride.report.reading import read_runs
from tests.support.federation import free_port
from tests.support.records import line, record

AWKWARD = 'a"} 1\nfedstride_round 9 \\ é'
AS_SHOWN = 'a"} 1\\nfedstride_round 9 \\ é'


def scalars(events, tag):
    return [(each.step, each.value) for each in events.Reload().Scalars(tag)]


def events_of(folder):
    return EventAccumulator(str(folder / "tensorboard"))


def get(port, path="/metrics", host="127.0.0.1"):
    connection = HTTPConnection(host, port, timeout=30)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def scrape(port):
    return {
        (sample.name.removeprefix("fedstride_"), *reversed(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(get(port)[1])
        for sample in family.samples
    }


def test_each_round_is_read_once_however_the_file_grows(tmp_path):
    path = tmp_path / "metrics.jsonl"
    tail = HistoryReader(path, Line)
    assert not [*tail]
    for text, new in [
        (line(1) + line(2)[:9], [1]),
        (line(1) + line(2) + line(3), [2, 3]),
        (line(1) + line(2) + line(3), []),
        (line(4, workers=["long" * 200]) + line(5), [4, 5]),  # emptied by its owner, and regrown
    ]:
        path.write_text(text)
        assert [each.round for each in tail] == new


def test_events_hold_every_figure(tmp_path):
    scored = {"test": {AWKWARD: 0.25, "nan": None}, "holdout": {"loss": 1e300}, "epsilon": 1.5}
    state = record(tmp_path, [{"train_loss": 0.5}, scored | {"missing": ["b", "c"], "seconds": 7}])
    with watching(state, Monitors(tensorboard=True)) as watch:
        watch(Status(state="running"))
        watch(Status(state="done"))
    events = events_of(tmp_path)
    assert scalars(events, "train/loss") == [(1, 0.5)]
    assert scalars(events, f"test/{AS_SHOWN}") == [(2, 0.25)]
    assert scalars(events, "privacy/epsilon") == [(2, 1.5)]
    assert scalars(events, "updates/missing") == [(1, 0), (2, 2)]
    first, second = events.Scalars("round/seconds")
    assert second.wall_time - first.wall_time == pytest.approx(7)
    assert "test/nan" not in events.Tags()["scalars"]


def test_events_follow_a_restart_and_a_rollback(fed):
    def losses():
        return [(each["round"], pytest.approx(each["train_loss"])) for each in fed.lines()]

    fed.job("TestedBowl", 2, 1).run().succeeds()
    assert not (fed.state / "tensorboard").exists()
    fed.run("--tensorboard", "--set", "rounds=5").succeeds()
    left_open = events_of(fed.state)
    assert scalars(left_open, "train/loss") == losses() and len(losses()) == 5
    fed.admin("rollback", "2").succeeds()
    fed.run("--tensorboard", "--set", "rounds=4", "--set", "local.lr=0.5").succeeds()
    assert len(losses()) == 4
    assert (
        scalars(left_open, "train/loss") == scalars(events_of(fed.state), "train/loss") == losses()
    )


def test_a_quick_simulation_loses_no_round_and_is_reported(fed):
    fed.job("TestedBowl", 100, 2, local={"lr": 0.01}, stop={"patience": 1, "min_change": 0.01})
    options = "--tensorboard", "--processes", "1", "--state", fed.state
    fed.command("simulate", "job.toml", *options).succeeds()
    steps = [step for step, _ in scalars(events_of(fed.state), "test/loss")]
    assert steps == [each["round"] for each in fed.lines()] and 5 < len(steps) < 100
    fed.command("report", fed.state, "--out", "page.html").succeeds()
    page = (fed.folder / "page.html").read_text()
    assert "loss has not improved since round" in page and "Worst site:" in page


def _without_tensorboard():
    sys.modules["tensorboard"] = None


def test_a_missing_extra_is_named_before_anything_starts(fed):
    run = fed.job("Bowl", 1, 1).run("--tensorboard", setup=_without_tensorboard)
    run.fails('pip install ".[tensorboard]"')
    assert not fed.state.exists()


def test_the_endpoint_sums_the_rounds_and_keeps_names_as_text(tmp_path):
    last = {"rejected": {AWKWARD: "NaN"}, "test": {AWKWARD: 0.25, "nan": None}, "seconds": 3}
    state, port = record(tmp_path, [{"train_loss": 1}, last]), free_port()
    workers = [WorkerStatus(name="a", state=each) for each in ("left: x", "left: y", "idle")]
    with watching(state, Monitors(prometheus=Address("127.0.0.1", port))) as watch:
        early = scrape(port)
        assert early["state", "starting"] == 1 and ("seconds_total",) not in early
        watch(Status(state="running", round=2, rounds=5, workers=workers))
        assert {key: value for key, value in scrape(port).items() if value} == {
            ("state", "running"): 1,
            ("round",): 2,
            ("rounds_planned",): 5,
            ("round_seconds",): 3,
            ("score", "test", AS_SHOWN): 0.25,
            ("workers", "left"): 2,
            ("workers", "idle"): 1,
            ("seconds_total",): 5,
            ("bytes_total", "up"): 2000,
            ("bytes_total", "down"): 6000,
            ("updates_total", "counted"): 2,
            ("updates_total", "rejected"): 1,
            ("site_updates_total", "a", "counted"): 2,
            ("site_updates_total", AS_SHOWN, "rejected"): 1,
        }
        assert get(port, "/run.json")[0] == 404
    with pytest.raises(ConnectionRefusedError):
        get(port)


def test_running_jobs_share_each_metric_and_an_ended_one_leaves_no_series(tmp_path):
    figures = QueueFigures(Queue.create(CoordinatorFolder(tmp_path)))
    with figures.of_job("a") as a, figures.of_job("b") as b:
        a.show(Status(state="running", round=3))
        b.show(Status(state="running", round=7))
        (rounds,) = (each for each in figures.collect() if each.name == "fedstride_round")
    assert {each.labels["job"]: each.value for each in rounds.samples} == {"a": 3, "b": 7}
    assert [each.name for each in figures.collect()] == ["fedstride_jobs"]


def test_a_live_run_is_scraped_and_logs_its_figures(fed):
    port, hold = free_port(), fed.hold("site-0", 3)
    run = fed.job("Held", 3, 1).run("--prometheus", f"127.0.0.1:{port}", "--json-logs")
    fed.until_held(hold)
    # Round 2's line waits for the test scores that come with round 3's update.
    fed.until(lambda: scrape(port)["round",] == 2 and ("workers", "training") in scrape(port))
    assert scrape(port)["score", "holdout", "loss"] == fed.lines()[0]["holdout"]["loss"]
    assert "rounds 1 to 1<" in render(read_runs([fed.state]), None)
    hold.unlink()
    logged = [json.loads(text) for text in run.succeeds().stderr.splitlines()]
    rounds = [entry for entry in logged if "round" in entry]
    assert [(each["round"], each["test"], each["counted"]) for each in rounds] == [
        (each["round"], each["test"], 1) for each in fed.lines()
    ]


def test_a_taken_port_is_one_error(fed):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        coordinator = fed.job("Bowl", 1, 1).coordinator("--prometheus", address)
        coordinator.fails(f"Cannot listen on {address}", "--prometheus")
