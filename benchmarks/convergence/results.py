"""Runs each tuned method on the reported seeds."""

import math
import sys
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from benchmarks.convergence.settings import SETTINGS
from benchmarks.convergence.trials import SEEDS, Curve, Setting, trial
from benchmarks.convergence.tuning import METHODS, YARDSTICK, Keys, peak, tuned


@dataclass(frozen=True)
class Outcome:
    """Of one method on one task, with an entry for each seed."""

    setting: Setting
    keys: Keys
    curves: list[Curve]
    targets: list[float]

    @property
    def reached(self) -> list[float]:
        pairs = zip(self.curves, self.targets, strict=True)
        return [curve.rounds_to(target, self.setting.rounds) for curve, target in pairs]

    @property
    def misses(self) -> int:
        return self.reached.count(math.inf)

    @property
    def spent(self) -> list[int]:
        """Rounds. A seed that misses counts as the whole budget, which flatters its method."""
        return [int(min(each, self.setting.rounds)) for each in self.reached]

    @property
    def rounds(self) -> float:
        return geometric_mean(self.spent)

    @property
    def bytes_a_round(self) -> float:
        """Up and down, as the mean over the rounds to the target."""
        pairs = zip(self.curves, self.spent, strict=True)
        sizes = [size for curve, rounds in pairs for size in curve.traffic[:rounds]]
        return fmean(sizes or [math.nan])

    @property
    def finals(self) -> list[float]:
        return [curve.final() for curve in self.curves]


def outcome(method: str, task: str) -> Outcome:
    """An ablation stops at the target. The methods run on, for their final quality."""
    setting = SETTINGS[task]
    fedavg = tuned(setting, YARDSTICK)
    targets = [peak(_reported(setting, fedavg, seed), setting) for seed in SEEDS]
    keys = tuned(setting, method)
    curves = [
        _reported(setting, keys, seed, math.inf if method in METHODS else target)
        for seed, target in zip(SEEDS, targets, strict=True)
    ]
    found = Outcome(setting, keys, curves, targets)
    print(f"{task}, {method}: {found.reached} rounds at {keys}", file=sys.stderr, flush=True)
    return found


def _reported(setting: Setting, keys: Keys, seed: int, target: float = math.inf) -> Curve:
    return trial(setting.job(keys, seed, "test"), setting.metric, target)
