"""Keeps one MLflow run equal to a state folder. Every call here may wait for the store."""

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fedstride.common.errors import requiring_extra
from fedstride.common.storage import files
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import HistoryReader, Line
from fedstride.coordinator.run.migration import read_state
from fedstride.monitor.figures import SECONDS, round_figures, start_time

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read as MLflow is imported
# Our caller tries again. MLflow's own retries would hide a dead server for four minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

with requiring_extra("mlflow"):
    from mlflow import MlflowClient, MlflowException
    from mlflow.entities import Metric, Param, RunTag
    from mlflow.utils.validation import (
        MAX_ENTITY_KEY_LENGTH,
        MAX_METRICS_PER_BATCH,
        MAX_PARAM_VAL_LENGTH,
    )
    from sqlalchemy import make_url

_RUN_TAG, _CHANGED, _FINAL = "fedstride.run", "job.", "final/"
_DIGITS = 16  # of the digest in a mapped name


class MlflowRun:
    """Finds or creates the run. What it has already is read from the store, never remembered."""

    def __init__(self, state: CoordinatorFolder, uri: str) -> None:
        self._state, self._clock = state, start_time(state)
        self._client, experiment = _connect(uri)
        self._new_lines = HistoryReader(state.metrics, Line, skips_damage=True)
        lines = list(self._new_lines)
        self._id, self._logged = self._open(experiment, lines)
        self._client.update_run(self._id, "RUNNING")
        self._job: dict[str, Any] = {}
        self._log_job()
        self._log_rounds(lines)

    def update(self) -> None:
        """Logs the rounds that are new."""
        if lines := list(self._new_lines):
            self._log_job()
            self._log_rounds(lines)

    def end(self, status: str) -> None:
        self._log_job()
        self._log_rounds(list(self._new_lines))
        if status == "FINISHED":
            self._log_final_scores()
        self._client.set_terminated(self._id, status)

    def _open(self, experiment: str, lines: list[Line]) -> tuple[str, set[int]]:
        """Returns the MLflow run's ID and the rounds that it has.

        A run that has an abandoned round is replaced, since MLflow cannot remove a step. A round's
        time tells it from another round of the same number.
        """
        identity = read_state(self._state).run
        present = {(line.round, line.seconds) for line in lines}
        for run in self._client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{identity}'"):
            history = self._client.get_metric_history(run.info.run_id, SECONDS)
            if {(each.step, each.value) for each in history} <= present:
                return run.info.run_id, {each.step for each in history}
            self._client.delete_run(run.info.run_id)
        name, began = self._state.path.resolve().name, int(self._clock * 1000)
        run = self._client.create_run(experiment, began, {_RUN_TAG: identity}, name)
        return run.info.run_id, set()

    def _log_job(self) -> None:
        """Logs the job's keys as params. A change goes in a tag, since params cannot change."""
        if (job := read_state(self._state).job) == self._job:
            return
        values = {safe_name(key): text[:MAX_PARAM_VAL_LENGTH] for key, text in _dotted(job)}
        logged = self._client.get_run(self._id).data
        params = [Param(key, text) for key, text in values.items() if key not in logged.params]
        tags = []
        for key, first in logged.params.items():
            tag, text = safe_name(_CHANGED + key), values.get(key, "default")
            if text != logged.tags.get(tag, first):
                tags.append(RunTag(tag, text))
        self._client.log_batch(self._id, params=params, tags=tags)
        self._job = job

    def _log_rounds(self, lines: list[Line]) -> None:
        rounds = []
        for line in lines:
            self._clock += line.seconds
            if line.round not in self._logged:
                figures = {safe_name(name): value for name, value in round_figures(line).items()}
                rounds.append(_metrics(figures, self._clock, line.round))
        # A request holds whole rounds, so that a crash leaves no part of one.
        size = max(1, MAX_METRICS_PER_BATCH // max(map(len, rounds), default=1))
        for batch in batched(rounds, size, strict=False):
            self._client.log_batch(self._id, [metric for each in batch for metric in each])

    def _log_final_scores(self) -> None:
        """Logs scores.json and its tables' numbers, where they differ from an earlier end's."""
        scores = {
            safe_name(f"{_FINAL}{table}/{name}"): value
            for table, values in json.loads(self._state.scores.read_bytes()).items()
            if isinstance(values, dict)
            for name, value in values.items()
            if type(value) in (int, float)
        }
        earlier = self._client.get_run(self._id).data.metrics
        for name, value in earlier.items():
            if name.startswith(_FINAL) and not math.isnan(value):
                scores.setdefault(name, math.nan)  # or the earlier end's score would look current
        changed = {name: value for name, value in scores.items() if value != earlier.get(name)}
        # MLflow shows the highest step as current, and the published model's round may go down.
        step = read_state(self._state).round
        self._client.log_batch(self._id, _metrics(changed, time.time(), step))
        self._client.log_artifact(self._id, str(self._state.scores))


def safe_name(name: str) -> str:
    """The name if MLflow takes it, or else a likeness that ends in a digest of the name."""
    parts = (re.sub(r"[^\w. -]|^\.*$", "_", part) for part in name.split("/"))
    likeness = "/".join(parts)
    looks_mapped = re.search(rf"-[0-9a-f]{{{_DIGITS}}}$", name)
    if likeness == name and len(name) <= MAX_ENTITY_KEY_LENGTH and not looks_mapped:
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:_DIGITS]
    return f"{likeness[: MAX_ENTITY_KEY_LENGTH - _DIGITS - 1]}-{digest}"


def _metrics(values: dict[str, float], seconds: float, step: int) -> list[Metric]:
    return [Metric(name, value, int(seconds * 1000), step) for name, value in values.items()]


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each key that is set, with its value as text."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)


def _connect(uri: str) -> tuple[MlflowClient, str]:
    """Returns a client and the experiment's ID. A missing database or experiment is created."""
    artifacts = None
    if database := local_database(uri):
        _create_database(database)
        artifacts = (database.parent / "mlartifacts").as_uri()  # not in the working directory
        uri = uri if uri.startswith("sqlite:") else _sqlite_uri(database)
    client = MlflowClient(uri)
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "fedstride"
    if not client.get_experiment_by_name(name):
        try:
            client.create_experiment(name, artifacts)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was quicker
                raise
    return client, client.get_experiment_by_name(name).experiment_id


def local_database(uri: str) -> Path | None:
    """The SQLite file that is meant, if any. MLflow itself refuses a plain folder as a store."""
    if uri.startswith("sqlite:"):
        return Path(name).absolute() if (name := make_url(uri).database) else None
    if re.match(r"[\w+-]+://|file:|databricks$", uri):
        return None
    path = Path(uri).expanduser().absolute()
    return path if path.suffix in (".db", ".sqlite") else path / "mlflow.db"


def _create_database(path: Path) -> None:
    """Creates it whole, since MLflow's own creation survives neither a kill nor a second run."""
    if path.exists():
        return
    with files.exclusively(files.make_folder(path.parent) / f".{path.name}.lock"):
        if not path.exists():
            with files.replacing(path) as draft:
                draft.unlink(missing_ok=True)
                MlflowClient(_sqlite_uri(draft))


def _sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"
