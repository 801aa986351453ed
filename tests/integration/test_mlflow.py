"""Runs logged to a real MLflow store, and read back by MLflow's own client."""

import json
import math
import os
import signal
import socket
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe, forkserver
from pathlib import Path

import pytest

from fedstride.coordinator.status import Status
from fedstride.monitor import mlflow_process
from tests.support.federation import free_port
from tests.support.processes import wait_for
from tests.support.records import record


@pytest.fixture(scope="module")
def monitor():
    """Imported late, so that collecting the tests does not import MLflow."""
    forkserver.ensure_running()  # so that it imports torch meanwhile
    from fedstride.monitor import mlflow

    return mlflow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow") / "my 100%25 store?"


@pytest.fixture
def store(monitor, folder, request, monkeypatch):
    """One database for all tests, with an experiment for each."""
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    return Store(*monitor._connect(str(folder)), str(folder), request.node.name)


class Store:
    def __init__(self, client, experiment, path, name):
        self.client, self.experiment, self.path = client, experiment, path
        self.environment = {"FEDSTRIDE_MLFLOW": path, "MLFLOW_EXPERIMENT_NAME": name}

    def runs(self):
        return self.client.search_runs([self.experiment])

    @property
    def run(self):
        (only,) = self.runs()
        return only

    def history(self, name):
        steps = self.client.get_metric_history(self.run.info.run_id, name)
        return sorted((each.step, each.value) for each in steps)


def losses(*values):
    return [{"train_loss": value, "seconds": value} for value in values]


def test_a_run_that_is_killed_resumes_as_the_same_run(fed, store, folder):
    hold = fed.job("Held", 3, 1, local={"lr": 0.25}).hold("site-0", 3)
    process = fed.simulate(environment=store.environment)
    fed.until(lambda: store.runs() and store.history("train/loss"))
    first = store.run.info
    assert first.status == "RUNNING"
    process.signal(signal.SIGKILL)
    fed.until(lambda: store.run.info.status == "KILLED" and not process.group())
    hold.unlink()
    assert "MLflow" not in fed.simulate(environment=store.environment).succeeds().stderr

    run, scores = store.run, json.loads((fed.state / "scores.json").read_text())
    assert (run.info.run_id, run.info.status) == (first.run_id, "FINISHED")
    assert store.history("train/loss") == [(n, fed.lines()[n - 1]["train_loss"]) for n in (1, 2, 3)]
    assert run.data.params["local.lr"] == "0.25"
    assert run.data.metrics["final/test/loss"] == scores["test"]["loss"]
    copy = store.client.download_artifacts(first.run_id, "scores.json", str(fed.folder))
    assert json.loads(Path(copy).read_text()) == scores
    assert list((folder / "mlartifacts").rglob("scores.json"))


def test_an_extension_adds_to_the_run_and_a_rollback_replaces_it(tmp_path, monitor, store):
    def export(rounds, **scores):
        state = record(tmp_path, rounds)
        state.scores.write_text(json.dumps(scores))
        monitor.MlflowRun(state, store.path).end("FINISHED")
        return store.run

    first = export(losses(9, 8), test={"loss": 8, "f1": 0.5})
    for _ in range(2):
        longer = export(losses(9, 8, 7), test={"loss": 7, "f1": None})
    assert longer.info.run_id == first.info.run_id
    assert store.history("train/loss") == [(1, 9), (2, 8), (3, 7)]
    assert store.history("final/test/loss") == [(2, 8), (3, 7)]
    assert math.isnan(longer.data.metrics["final/test/f1"])
    assert (longer.data.params["rounds"], longer.data.tags["job.rounds"]) == ("2", "3")

    export(losses(9, 5, 4))  # rolled back, and trained as far again with no monitor
    assert store.history("train/loss") == [(1, 9), (2, 5), (3, 4)]
    export(losses(9))
    assert store.history("train/loss") == [(1, 9)]


def test_every_name_and_table_arrives_apart(tmp_path, monitor, store):
    names = ["a@5", "a#5", "a_5", "a\n", "a\\n", "", "..", "a/", "a//b", "é", "x" * 300, "x" * 301]
    names.append(monitor.safe_name("test/a@5").removeprefix("test/"))
    values = {name: index for index, name in enumerate(names)}
    state = record(tmp_path, [{"test": values}] * 60, options=values | {"long": "y" * 7000})
    tables = {"alone": values, "finetuned": {"f1": 0.5}, "sites_by_score": {"f1": ["a"]}}
    state.scores.write_text(json.dumps({"round": 60, "sites": ["a"], **tables}))
    monitor.MlflowRun(state, store.path).end("FINISHED")
    data = store.run.data
    for prefix, logged in [
        ("test/", data.metrics),
        ("final/alone/", data.metrics),
        ("options.", {key: text for key, text in data.params.items() if key != "options.long"}),
    ]:
        found = [float(value) for key, value in logged.items() if key.startswith(prefix)]
        assert sorted(found) == list(range(len(names)))
    assert len(store.history("test/a_5")) == 60  # 1,140 metrics, which take two requests
    assert data.metrics["final/finetuned/f1"] == 0.5
    assert sum(key.startswith("final/") for key in data.metrics) == len(names) + 1


def test_a_dead_server_is_named_once_and_tried_again(tmp_path, store, monkeypatch):
    monkeypatch.setattr(mlflow_process, "_INTERVAL", 0.01)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    state, ending, (ours, theirs) = record(tmp_path, losses(9)), Future(), Pipe()
    with ours, theirs, ThreadPoolExecutor() as pool:
        is_whole = pool.submit(mlflow_process._export, state, ending, theirs)
        try:
            warning = ours.recv_bytes().decode()
            monkeypatch.setenv("MLFLOW_TRACKING_URI", store.path)  # the store is back
            wait_for(store.runs)
        finally:
            ending.set_result("KILLED")
        assert is_whole.result() and not ours.poll()
    assert "goes on without MLflow" in warning and "hunter2" not in warning
    assert store.history("train/loss") == [(1, 9)]


def test_a_failure_is_recorded_and_a_silent_server_holds_up_nothing(fed, store):
    """Both at once, since each waits for a process to import MLflow."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        hold = fed.job("Held", 3, 1).hold("site-0", 2)
        process = fed.run("--mlflow", uri, setup=_with_no_wait_at_the_end)

        state = record(fed.folder / "failing", losses(9))
        with pytest.raises(SystemExit), mlflow_process.exporting(state, store.path) as watch:
            watch(Status(state="running"))
            raise SystemExit(1)  # as `run` does when a worker has failed
        assert (store.run.info.status, store.history("train/loss")) == ("FAILED", [(1, 9)])

        with silent.accept()[0]:
            hold.unlink()
            process.succeeds()
    assert "MLflow lacks the end of this run" in process.stderr
    assert len(fed.lines()) == 3 and not process.group()


def _with_no_wait_at_the_end():
    mlflow_process.END_SECONDS = 0


def test_what_a_location_means(monitor):
    for uri in ("https://host/mlflow", "postgresql+psycopg://host/db", "databricks", "file:/old"):
        assert monitor.local_database(uri) is None
    for uri in ("a", "a/mlflow.db", "sqlite:///a/mlflow.db"):
        assert monitor.local_database(uri) == Path.cwd() / "a/mlflow.db"
    assert monitor.local_database("~/a") == Path.home() / "a/mlflow.db"


def test_telemetry_is_switched_off(monitor):
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def _without_mlflow():
    sys.modules["mlflow"] = None


def test_mistakes_are_named_before_anything_starts(fed):
    fed.job("Bowl", 1, 1).run("--mlflow", "a", setup=_without_mlflow).fails('".[mlflow]"')
    no_scheme = fed.run("--mlflow", "localhost:5000")
    assert no_scheme.wait() == 2 and "http://localhost:5000" in no_scheme.stderr
    assert not fed.state.exists()
