"""One simulated run, kept on disk so that it is never run twice."""

import hashlib
import json
import logging
import math
import multiprocessing
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from fedstride.common.errors import Halted
from fedstride.common.job.schema import Job
from fedstride.common.logs import log
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.launch import Launch
from fedstride.monitor.watching import Monitors
from fedstride.simulator.simulation import open_simulation

KEPT = Path("build/convergence")
"""Holds a folder for each algorithm, so that one's runs can be dropped when its code changes."""
_IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None
SEEDS, TUNING_SEED = (0, 1, 2), 100
REACH = 2  # a smoothed score is the mean of its round and of this many on either side


@dataclass(frozen=True)
class Setting:
    """A task, and all of its job that no method may tune."""

    title: str
    task: str
    options: Mapping[str, Any]
    workers: Mapping[str, int]
    local: Mapping[str, int]
    rounds: int
    rate: float
    """Where the search for each method's learning rate starts."""
    metric: str = "accuracy"
    module: str = "tasks"
    has_optimizer_state: bool = False

    def job(self, keys: Mapping[str, Any], seed: int, split: str) -> Job:
        """`keys` are as for --set."""
        options = {**self.options, "split": split} | (
            {"seed": seed} if "skew" in self.options else {}
        )
        table: dict[str, Any] = {"options": options, "local": {**self.local}, "algorithm": {}}
        for key, value in keys.items():
            section, _, name = key.partition(".")
            table.setdefault(section, {})[name] = value
        task = f"benchmarks.convergence.{self.module}:{self.task}"
        task += "WithMomentum" * ("local_momentum" in options)
        return Job(task=task, rounds=self.rounds, seed=seed, workers={**self.workers}, **table)


@dataclass
class Curve:
    scores: list[float] = field(default_factory=list)
    """By round. Higher is better, so a loss is negated."""
    traffic: list[int] = field(default_factory=list)
    """By round, the bytes up and down."""
    diverged: bool = False

    def smoothed(self, rounds: int) -> list[float]:
        """Of a run of so many `rounds`, as far as it is known."""
        known = rounds if len(self.scores) >= rounds else len(self.scores) - REACH
        return [fmean(self.scores[max(0, at - REACH) : at + REACH + 1]) for at in range(known)]

    def rounds_to(self, target: float, rounds: int) -> float:
        reached = (at + 1 for at, score in enumerate(self.smoothed(rounds)) if score >= target)
        return next(reached, math.inf)

    def final(self) -> float:
        return -math.inf if self.diverged else fmean(self.scores[-2 * REACH - 1 :])


def trial(job: Job, metric: str, target: float = math.inf, give_up: float = math.inf) -> Curve:
    """Runs until the `target` is reached, or is known not to be by the round `give_up`."""

    def suffices(curve: Curve) -> bool:
        is_long_enough = len(curve.scores) >= min(job.rounds, give_up + REACH)
        return curve.diverged or is_long_enough or curve.rounds_to(target, job.rounds) < math.inf

    # Only the keys that were set name a run, so neither a new key nor a new default renames it.
    keys = job.model_dump(mode="json", exclude_unset=True)
    keys["algorithm"]["name"] = job.algorithm.name
    digest = hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:20]
    kept = KEPT / job.algorithm.name.rpartition(".")[2].replace(":", "-") / f"{digest}.json"
    if kept.exists() and suffices(curve := Curve(**json.loads(kept.read_text())["curve"])):
        return curve
    curve = run(job, metric, suffices)
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=kept.parent, delete=False) as draft:
        json.dump({"job": keys, "curve": vars(curve)}, draft)
    Path(draft.name).replace(kept)
    return curve


def on_every_core[Result](
    function: Callable[..., Result], cases: Iterable[tuple]
) -> dict[tuple, Result]:
    cases = list(cases)
    with multiprocessing.get_context("fork").Pool() as pool:
        return dict(zip(cases, pool.starmap(function, cases, chunksize=1), strict=True))


def _on_one_core(job: Job, state: str) -> Launch:
    return Launch(job, Path(), CoordinatorFolder(Path(state)), "cpu", 1, Monitors())


def run(job: Job, metric: str, suffices: Callable[[Curve], bool]) -> Curve:
    """Simulates the job in this process, whatever is kept, until its curve `suffices`."""
    log.setLevel(logging.ERROR)
    curve = Curve()
    with (
        tempfile.TemporaryDirectory(dir=_IN_MEMORY) as state,
        open_simulation(_on_one_core(job, state), runners=1, ray=None) as simulation,
        suppress(Halted),
    ):
        for _ in simulation.rounds():
            line = simulation.run.selection.latest
            score = line.holdout[metric]
            curve.scores.append(-score if metric == "loss" else score)
            curve.traffic.append(line.bytes_up + line.bytes_down)
            if suffices(curve):
                return curve
    curve.diverged = True
    return curve
