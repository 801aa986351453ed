"""Each way to simulate many sites, as one command on this machine's cores."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks import environments
from benchmarks.contenders.fedstride import FEDSTRIDE, lines, round_ends
from benchmarks.processes import Run
from benchmarks.programs.sites.learning import accuracy
from benchmarks.programs.sites.plan import BATCH, LR, Plan
from benchmarks.ray_guard import confined_run

WARM_UP = 5  # rounds, by when every process has imported torch and read the data
LEAST_ACCURACY = 0.6  # chance is 0.1


@dataclass(frozen=True)
class Outcome:
    round_seconds: float  # the mean after the warm-up, so that work done only at times counts too
    command_seconds: float
    accuracy: float  # of the final model, on the test set
    peak_mb: float  # of all its processes together
    state_mb: float


def fedstride(plan: Plan, folder: Path, *, algorithm: str) -> Outcome:
    with Run(folder) as run:
        (run.folder / "job.toml").write_text(
            f'task = "benchmarks.programs.sites.task:Sites"\nrounds = {plan.rounds}\n'
            f'algorithm.name = "{algorithm}"\n'
            f"workers = {{ count = {plan.sites}, per_round = {plan.per_round} }}\n"
            f"local = {{ epochs = 1, batch_size = {BATCH}, lr = {LR} }}\n"
        )
        cost = _finish(run, FEDSTRIDE, "simulate", "job.toml", "--state", "state", "--threads", 1)
        if any(len(line["workers"]) != plan.per_round for line in lines(run)):
            raise ValueError("a round went on without one of the sites")
        weights = load_file(run.folder / "state/model.safetensors")
        return _outcome(run, plan, round_ends(run), weights, *cost)


def flower(plan: Plan, folder: Path, *, engine: str) -> Outcome:
    python = environments.python("flower", folder)
    with confined_run(folder) as run:
        return _measure(run, plan, python, "-m", "benchmarks.programs.sites.flower", engine)


def loop(plan: Plan, folder: Path) -> Outcome:
    with Run(folder) as run:
        return _measure(run, plan, sys.executable, "-m", "benchmarks.programs.sites.loop")


def _measure(run: Run, plan: Plan, *program: object) -> Outcome:
    cost = _finish(run, *program, *plan)
    ends = json.loads((run.folder / "round_ends.json").read_text())
    return _outcome(run, plan, ends, torch.load(run.folder / "model.pt"), *cost)


def _finish(run: Run, *command: object) -> tuple[float, float]:
    """The command's seconds and peak MB."""
    process = run.start("simulation", *command)
    run.wait_until(process.has_finished)
    return time.time() - run.started, process.peak_mb


def _outcome(
    run: Run,
    plan: Plan,
    ends: Sequence[float],
    weights: Mapping[str, torch.Tensor],
    seconds: float,
    peak_mb: float,
) -> Outcome:
    if len(ends) != plan.rounds:
        raise ValueError(f"{len(ends)} rounds ended, not {plan.rounds}")
    if (reached := accuracy(weights)) < LEAST_ACCURACY:
        raise ValueError(f"the final model is right on only {reached:.1%} of the test set")
    steady = (ends[-1] - ends[WARM_UP - 1]) / (plan.rounds - WARM_UP)
    return Outcome(steady, seconds, reached, peak_mb, _megabytes(run.folder / "state"))


def _megabytes(folder: Path) -> float:
    """On disk, where a file with several names is there once."""
    blocks = {stat.st_ino: stat.st_blocks for stat in map(Path.lstat, folder.rglob("*"))}
    return sum(blocks.values()) * 512 / 1e6
