"""Seconds to the target in a simulation, for FedAvg and `stride-plus`. Run nothing beside it."""

import time
from collections.abc import Sequence
from itertools import product
from statistics import geometric_mean

from benchmarks.convergence.results import Outcome
from benchmarks.convergence.settings import SETTINGS
from benchmarks.convergence.tables import Outcomes, ratios
from benchmarks.convergence.trials import SEEDS, run
from benchmarks.convergence.tuning import OURS, YARDSTICK
from benchmarks.report import table

TIMED = YARDSTICK, OURS
WARM_ROUNDS = 2


def study(found: Outcomes, tasks: Sequence[str]) -> str:
    """Cells are the geometric mean of the seeds. Each † is a seed that missed the target."""
    times: dict[tuple[str, str], list[float]] = {}
    for task, (index, seed), name in product(tasks, enumerate(SEEDS), TIMED):
        outcome = found[name, task]
        _seconds(outcome, seed, WARM_ROUNDS)
        times.setdefault((name, task), []).append(_seconds(outcome, seed, outcome.spent[index]))
    means = {case: geometric_mean(each) for case, each in times.items()}
    rows = [
        [name, *(f"{means[name, t]:.2f}" + "†" * found[name, t].misses for t in tasks), ""]
        for name in TIMED
    ]
    shares = [means[OURS, task] / means[YARDSTICK, task] for task in tasks]
    rows.append([f"{OURS} over FedAvg", *ratios(shares)])
    titles = [SETTINGS[task].title for task in tasks]
    return table(["Seconds to the target", *titles, "Geometric mean"], rows)


def _seconds(outcome: Outcome, seed: int, rounds: int) -> float:
    """Of a new run, with its start and each round's holdout score."""
    job, began = outcome.setting.job(outcome.keys, seed, "test"), time.perf_counter()
    run(job, outcome.setting.metric, lambda curve: len(curve.scores) >= rounds)
    return time.perf_counter() - began
