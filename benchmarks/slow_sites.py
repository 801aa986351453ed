"""Time to a target at ten skewed sites whose speeds span 10x: `python -m benchmarks.slow_sites`.

It runs on the simulator's virtual clock. Each contender is tuned on one seed, and measured on three
others. Each seed has its own split, so another site is the slowest.
"""

import itertools
import logging
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import fedstride
from examples.fashion.task import FOLDER, Fashion, dataset, read
from fedstride.common.job.reading import build_job, nested
from fedstride.common.logs import start_logging
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.asynchronous import AsynchronousRun
from fedstride.coordinator.run.metrics import HistoryReader, Line
from fedstride.launch import Launch
from fedstride.monitor.watching import Monitors
from fedstride.simulator.clock import Speeds
from fedstride.simulator.simulation import open_simulation

SITES, TARGET, TUNING_SEED, SEEDS = 10, 0.84, 9, (0, 1, 2)
SPEEDS = Speeds(np.geomspace(0.01, 0.1, SITES).tolist(), round_trip=0.1)
LIMIT = 120.0  # virtual seconds
CONTENDERS: dict[str, dict[str, list[Any]]] = {
    "synchronous": {"local.steps": [3, 2, 5, 10], "local.lr": [0.2, 0.4]},
    "local.seconds": {"local.seconds": [0.1, 0.05, 0.25, 0.5], "local.lr": [0.2, 0.4]},
    "workers.buffer": {"workers.buffer": [3, 10], "local.steps": [5, 10], "local.lr": [0.2, 0.1]},
    "FedBuff, plain SGD": {
        "algorithm.name": ["fedavg"],
        "workers.buffer": [3, 1],
        "local.steps": [10, 5],
        "local.lr": [0.1, 0.2],
    },
}


@cache
def images(part: str) -> tuple[torch.Tensor, ...]:
    return dataset(*read(FOLDER, part)).tensors


class Skewed(Fashion):
    """`slowest` is the accuracy on the slowest site's own mix of classes."""

    def __init__(self, split: int) -> None:
        labels = images("train")[1]
        self.rows = fedstride.partition.dirichlet(labels, SITES, alpha=0.1, seed=split)
        self.mix = labels[self.rows[-1]].bincount(minlength=10) * 10 / len(self.rows[-1])

    def train_data(self, site: fedstride.Site) -> Any:
        return torch.utils.data.Subset(TensorDataset(*images("train")), self.rows[site.index])

    def holdout_data(self) -> DataLoader:
        return DataLoader([images("t10k")], batch_size=None)

    def metrics(self, model: torch.nn.Module, batch: Any) -> dict[str, Any]:
        right = (model(batch[0]).argmax(1) == batch[1]).float()
        return {"accuracy": right.mean(), "slowest": (right * self.mix[batch[1]]).mean()}


class Sleeping(Skewed):
    """For real processes: each step takes its site's time."""

    def train_data(self, site: fedstride.Site) -> Any:
        self.step_seconds = SPEEDS.of(site.index)
        return super().train_data(site)

    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        if model.training:
            time.sleep(self.step_seconds)
        return super().loss(model, batch)


class Outcome(NamedTuple):
    seconds: float
    rounds: int
    slowest: float


def fedbuff_shares(run: AsynchronousRun, held: list[Any], *_: float) -> Iterator[float]:
    """The paper's: the buffer's mean, with each update times 1 / sqrt(1 + its age)."""
    return ((run.state.round + 2 - each.turn.round) ** -0.5 / len(held) for each in held)


def settings(seed: int) -> dict[str, Any]:
    task = "benchmarks.slow_sites:Skewed"
    return {"task": task, "seed": seed, "options.split": seed, "workers.count": SITES}


def trial(seed: int, keys: dict[str, Any], limit: float) -> Outcome:
    """Stops at the target, or after `limit` seconds on the virtual clock."""
    given = settings(seed) | {"rounds": 10**6}
    job = build_job(None, [nested(key, value) for key, value in (given | keys).items()])
    is_rival = job.workers.buffer and job.algorithm.name == "fedavg"
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(
            AsynchronousRun, "_shares", fedbuff_shares if is_rival else AsynchronousRun._shares
        ),
    ):
        state, seconds = CoordinatorFolder(Path(folder)), 0.0
        lines, launch = (
            HistoryReader(state.metrics, Line),
            Launch(job, Path(), state, "cpu", 1, Monitors()),
        )
        with open_simulation(launch, 1, None, SPEEDS) as simulation:
            try:
                for line in (line for _ in simulation.rounds() for line in lines):
                    seconds += line.seconds
                    if line.holdout["accuracy"] >= TARGET:
                        return Outcome(seconds, line.round, line.holdout["slowest"])
                    if seconds > limit:
                        break
            except fedstride.FedstrideError:  # it diverged
                pass
    return Outcome(math.inf, 0, math.nan)


def tune(grid: dict[str, list[Any]]) -> dict[str, Any]:
    """The fastest settings. A trial stops when it is slower than the best so far."""
    trials = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    best, limit = trials[0], LIMIT
    for keys in trials:
        if (seconds := trial(TUNING_SEED, keys, limit).seconds) < limit:
            best, limit = keys, seconds
        print(f"  {keys}:", f"{seconds:.1f} s" if seconds < math.inf else "slower", flush=True)
    return best


def confirm(keys: dict[str, Any]) -> None:
    """Once with real processes and gRPC. Round 1 is left out, since it waits for their start."""
    goal = {"stop.metric": "accuracy", "stop.target": TARGET, "rounds": 1000}
    given = settings(SEEDS[0]) | goal | keys | {"task": "benchmarks.slow_sites:Sleeping"}
    with tempfile.TemporaryDirectory() as folder:
        (job := Path(folder, "job.toml")).touch()
        command = [sys.executable, "-m", "fedstride", "run", job, "--state", f"{folder}/state"]
        command += [f"--set={key}={value}" for key, value in given.items()]
        subprocess.run(command, check=True, capture_output=True)
        lines = list(HistoryReader(CoordinatorFolder(Path(folder, "state")).metrics, Line))
    print(f"  real processes: {sum(x.seconds for x in lines[1:]):.1f} s, {len(lines)} rounds")


def main() -> None:
    start_logging(level=logging.ERROR)
    for name in sys.argv[1:] or CONTENDERS:
        keys = tune(CONTENDERS[name])
        outcomes = [trial(seed, keys, LIMIT) for seed in SEEDS]
        each = ", ".join(f"{x.seconds:.1f} s ({x.slowest:.1%} at the slowest)" for x in outcomes)
        median = statistics.median(x.seconds for x in outcomes)
        print(f"{name}, {keys}: median {median:.1f} s of {each}", flush=True)
        if "algorithm.name" not in keys:  # the rival's shares are patched into this process alone
            confirm(keys)


if __name__ == "__main__":
    main()
