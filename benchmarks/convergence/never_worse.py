"""Untuned `stride-plus` against FedAvg at the same learning rate, wherever FedAvg trains."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from benchmarks.convergence.settings import UNTUNED
from benchmarks.convergence.tables import score
from benchmarks.convergence.trials import SEEDS, Setting, on_every_core, trial
from benchmarks.convergence.tuning import METHODS, OURS, YARDSTICK, on_grid, tuned
from benchmarks.report import table

ENDS = 10, 30
FACTORS = 1 / 16, 1 / 4, 1 / 2, 1, 2, 4, 8, 16, 32, 64
"""Times FedAvg's tuned rate. Above 1, the grid ends at the first at which FedAvg does not train."""
LEVEL_ACCURACY, LEVEL_LOSS = 0.005, 0.01
LEGEND = (
    f"Each cell is FedAvg's score after that round, and then that of {OURS}. They are level (=) "
    f"within {100 * LEVEL_ACCURACY:g} points of accuracy or {LEVEL_LOSS:.0%} of FedAvg's loss. "
    "Brackets mean that FedAvg does not train: it is not clearly above a constant guess."
)
MARKS = {"better": "+", "level": "=", "worse": "**worse**"}
Scores = dict[int, float]
"""After each round of ENDS."""


def scores(task: str, method: str, factor: float) -> Scores:
    setting, _ = UNTUNED[task]
    keys = METHODS[method].keys | {"local.lr": on_grid(factor * _tuned_rate(setting))}
    job = replace(setting, rounds=ENDS[-1]).job(keys, SEEDS[0], "test")
    known = trial(job, setting.metric).scores
    found = {end: known[end - 1] if end <= len(known) else math.nan for end in ENDS}
    return {end: -math.inf if math.isnan(each) else each for end, each in found.items()}


def fedavg_grid(task: str) -> dict[float, Scores]:
    grid, (_, floor) = {}, UNTUNED[task]
    for factor in FACTORS:
        grid[factor] = scores(task, YARDSTICK, factor)
        if factor > 1 and max(grid[factor].values()) < floor:
            break
    return grid


def study(tasks: Sequence[str], *, with_ours: bool) -> str:
    grids = {task: grid for (task,), grid in on_every_core(fedavg_grid, product(tasks)).items()}
    cases = [(task, OURS, factor) for task in tasks for factor in grids[task] if with_ours]
    ours, counts = on_every_core(scores, cases), {end: Counter() for end in ENDS}

    def cell(task: str, end: int, factor: float) -> str:
        if factor not in grids[task]:
            return ""
        (setting, floor), theirs = UNTUNED[task], grids[task][factor][end]
        text = score(theirs, setting)
        if with_ours:
            own = ours[task, OURS, factor][end]
            text += f" / {score(own, setting)}"
            if theirs >= floor:
                counts[end][verdict := _verdict(own, theirs, setting)] += 1
                text += f" {MARKS[verdict]}"
        return text if theirs >= floor else f"({text})"

    factors = FACTORS[: max(map(len, grids.values()))]
    rows = [
        [UNTUNED[task][0].title, f"{_tuned_rate(UNTUNED[task][0]):g}", end]
        + [cell(task, end, factor) for factor in factors]
        for task, end in product(tasks, ENDS)
    ]
    grid = table(["Task", "Tuned rate", "Round", *(f"{each:g}x" for each in factors)], rows)
    totals = [[f"Round {end}", *(counts[end][each] for each in MARKS)] for end in ENDS]
    summary = table(["Cells where FedAvg trains", *map(str.title, MARKS)], totals)
    return "\n\n".join([grid, LEGEND, summary] if with_ours else [grid])


def _tuned_rate(setting: Setting) -> float:
    return tuned(setting, YARDSTICK)["local.lr"]


def _verdict(ours: float, theirs: float, setting: Setting) -> str:
    margin = LEVEL_LOSS * abs(theirs) if setting.metric == "loss" else LEVEL_ACCURACY
    return "level" if abs(ours - theirs) <= margin else "better" if ours > theirs else "worse"
