"""The picture in docs/results/convergence.md."""

from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.convergence.results import Outcome
from benchmarks.convergence.settings import SETTINGS
from benchmarks.convergence.tables import Outcomes, best_rival


def draw(found: Outcomes, path: Path) -> None:
    figure = Figure((12, 7), layout="constrained")
    for axes, (task, setting) in zip(figure.subplots(2, 3).flat, SETTINGS.items(), strict=True):
        best = best_rival(found, task)
        colours = {"fedavg": "grey", best: "#e69f00", "stride": "#56b4e9", "stride-plus": "#004f80"}
        unit = -1 if setting.metric == "loss" else 100
        for name, colour in colours.items():
            _curve(axes, found[task, name], unit, label=name, color=colour)
        target = unit * fmean(found[task, "fedavg"].targets)
        axes.axhline(target, color="black", linestyle=":", linewidth=1)
        bounds = (target - 0.12, target + 0.4) if unit < 0 else (target - 14, target + 8)
        label = "Test loss" if unit < 0 else "Test accuracy, %"
        axes.set(title=setting.title, xlabel="Round", ylabel=label, ylim=bounds, xlim=0)
        axes.legend(frameon=False, loc="upper right" if unit < 0 else "lower right")
    figure.savefig(path, dpi=90)


def _curve(axes: Axes, outcome: Outcome, unit: int, label: str, color: str) -> None:
    """The seeds' mean, and their range, for as long as none has diverged."""
    smoothed = (curve.smoothed(outcome.setting.rounds) for curve in outcome.curves)
    if not (by_round := list(zip(*smoothed, strict=False))):
        return
    scores, numbers = unit * np.array(by_round), range(1, len(by_round) + 1)
    axes.plot(numbers, scores.mean(1), label=label, color=color)
    axes.fill_between(numbers, scores.min(1), scores.max(1), color=color, alpha=0.15, linewidth=0)
