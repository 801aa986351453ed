"""Runs each tuned method on the reported seeds."""

import math
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from benchmarks.convergence.settings import IID, SETTINGS
from benchmarks.convergence.trials import SEEDS, Curve, Setting, trial
from benchmarks.convergence.tuning import ABLATIONS, METHODS, Keys, on_grid, peak, tuned

EVERY_SETTING = SETTINGS | {"iid": IID}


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
    def rounds(self) -> float:
        """A seed that misses counts as the whole budget, which flatters its method."""
        return geometric_mean(min(each, self.setting.rounds) for each in self.reached)

    @property
    def megabytes(self) -> float:
        return self.rounds * fmean(curve.bytes_a_round for curve in self.curves) / 1e6


def outcome(task: str, method: str, averaged: bool = False) -> Outcome:
    """Only the methods themselves are run past the target, for their final quality."""
    setting = SETTINGS[task]
    fedavg = tuned(setting, "fedavg")
    targets = [peak(_reported(setting, fedavg, seed), setting) for seed in SEEDS]
    keys = tuned(setting, method) | ({"algorithm.average": True} if averaged else {})
    is_whole = method in METHODS and not averaged
    curves = [
        _reported(setting, keys, seed, math.inf if is_whole else target)
        for seed, target in zip(SEEDS, targets, strict=True)
    ]
    return Outcome(setting, keys, curves, targets)


def final_at(task: str, method: str, factor: float) -> float:
    """On one seed, at a multiple of FedAvg's tuned learning rate."""
    setting = EVERY_SETTING[task]
    rate = on_grid(factor * tuned(setting, "fedavg")["local.lr"])
    return _reported(
        setting, (METHODS | ABLATIONS)[method].keys | {"local.lr": rate}, SEEDS[0]
    ).final()


def _reported(setting: Setting, keys: Keys, seed: int, target: float = math.inf) -> Curve:
    return trial(setting.job(keys, seed, "test"), setting.metric, target)
