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
from typing import Any, TypeVar

from fedstride.common.errors import Halted
from fedstride.common.job.schema import Job
from fedstride.common.logs import log
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.launch import Launch
from fedstride.monitor.watching import Monitors
from fedstride.simulator.simulation import open_simulation

KEPT = Path("build/convergence")
SEEDS, TUNING_SEED = (0, 1, 2), 100
REACH = 2  # a smoothed score is the mean of its round and of this many on either side
Result = TypeVar("Result")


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

    def job(self, keys: Mapping[str, Any], seed: int, split: str) -> Job:
        """`keys` are as for --set."""
        options = {**self.options, "split": split} | (
            {"seed": seed} if "skew" in self.options else {}
        )
        table: dict[str, Any] = {"options": options, "local": {**self.local}, "algorithm": {}}
        for key, value in keys.items():
            section, _, name = key.partition(".")
            table.setdefault(section, {})[name] = value
        task = f"benchmarks.convergence.tasks:{self.task}"
        task += "WithMomentum" * ("local_momentum" in options)
        return Job(task=task, rounds=self.rounds, seed=seed, workers={**self.workers}, **table)


@dataclass
class Curve:
    scores: list[float] = field(default_factory=list)
    """By round. Higher is better, so a loss is negated."""
    bytes_a_round: int = 0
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

    name = job.model_dump_json(exclude_defaults=True)
    kept = KEPT / f"{hashlib.sha256(name.encode()).hexdigest()[:20]}.json"
    if kept.exists() and suffices(curve := Curve(**json.loads(kept.read_text())["curve"])):
        return curve
    curve = _run(job, metric, suffices)
    KEPT.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=KEPT, delete=False) as draft:
        json.dump({"job": json.loads(name), "curve": vars(curve)}, draft)
    Path(draft.name).replace(kept)
    return curve


def on_every_core(function: Callable[..., Result], cases: Iterable[tuple]) -> dict[tuple, Result]:
    cases = list(cases)
    with multiprocessing.get_context("fork").Pool() as pool:
        return dict(zip(cases, pool.starmap(function, cases, chunksize=1), strict=True))


def _on_one_core(job: Job, state: str) -> Launch:
    return Launch(job, Path(), CoordinatorFolder(Path(state)), "cpu", 1, Monitors())


def _run(job: Job, metric: str, suffices: Callable[[Curve], bool]) -> Curve:
    log.setLevel(logging.ERROR)
    curve = Curve()
    with (
        tempfile.TemporaryDirectory() as state,
        open_simulation(_on_one_core(job, state), runners=1, ray=None) as simulation,
        suppress(Halted),
    ):
        for _ in simulation.rounds():
            line = simulation.run.selection.latest
            score = line.holdout[metric]
            curve.scores.append(-score if metric == "loss" else score)
            curve.bytes_a_round = line.bytes_up + line.bytes_down
            if suffices(curve):
                return curve
    curve.diverged = True
    return curve
