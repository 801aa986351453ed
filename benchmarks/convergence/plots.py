"""The picture in docs/results/convergence.md."""

import math
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.convergence.results import Outcome
from benchmarks.convergence.tables import Comparison
from benchmarks.convergence.tuning import OURS, YARDSTICK

COLUMNS = 3
LABELS = {"loss": "Test loss", "accuracy": "Test accuracy, %", "dice": "Test Dice, %"}


def draw(found: Comparison, path: Path) -> None:
    rows = math.ceil(len(found.tasks) / COLUMNS)
    figure = Figure((4 * COLUMNS, 3.2 * rows), layout="constrained")
    for place, task in enumerate(found.tasks, 1):
        axes, fedavg = figure.add_subplot(rows, COLUMNS, place), found.outcomes[YARDSTICK, task]
        setting, best = fedavg.setting, found.best_rival(task)
        colours = {best: "#e69f00", YARDSTICK: "grey", "stride": "#56b4e9", OURS: "#004f80"}
        unit = -1 if setting.metric == "loss" else 100
        for name in filter(colours.__contains__, found.methods):
            _curve(axes, found.outcomes[name, task], unit, label=name, color=colours[name])
        target = unit * fmean(fedavg.targets)
        axes.axhline(target, color="black", linestyle=":", linewidth=1)
        bounds = (target - 0.3, target + 0.6) if unit < 0 else (target - 14, target + 10)
        label = LABELS[setting.metric]
        axes.set(title=setting.title, xlabel="Round", ylabel=label, ylim=bounds, xlim=0)
        axes.legend(frameon=False, loc="upper right" if unit < 0 else "lower right")
    figure.savefig(path, dpi=80)


def _curve(axes: Axes, outcome: Outcome, unit: int, label: str, color: str) -> None:
    """The seeds' mean, and their range, for as long as none has diverged."""
    smoothed = (curve.smoothed(outcome.setting.rounds) for curve in outcome.curves)
    if not (by_round := list(zip(*smoothed, strict=False))):
        return
    scores, numbers = unit * np.array(by_round), range(1, len(by_round) + 1)
    axes.plot(numbers, scores.mean(1), label=label, color=color)
    axes.fill_between(numbers, scores.min(1), scores.max(1), color=color, alpha=0.15, linewidth=0)
