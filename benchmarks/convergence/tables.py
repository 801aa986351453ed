"""The tables of docs/results/convergence.md."""

import math
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean, geometric_mean

from benchmarks.convergence.results import EVERY_SETTING, Outcome
from benchmarks.convergence.settings import SETTINGS
from benchmarks.convergence.trials import Setting
from benchmarks.convergence.tuning import ABLATIONS, METHODS, RIVALS
from benchmarks.report import table

Outcomes = Mapping[tuple, Outcome]
TITLES = [setting.title for setting in SETTINGS.values()]


def best_rival(found: Outcomes, task: str) -> str:
    return min(RIVALS, key=lambda name: found[task, name].rounds)


def rounds(found: Outcomes) -> str:
    best = {task: best_rival(found, task) for task in SETTINGS}
    rows = [
        [name, *(_rounds(found[task, name]) for task in SETTINGS), _gain(found, found, name)]
        for name in METHODS
    ]
    for ours in ("stride", "stride-plus"):
        leads = [found[task, best[task]].rounds / found[task, ours].rounds for task in SETTINGS]
        cells = [f"{lead:.2f}x" for lead in [*leads, geometric_mean(leads)]]
        rows.append([f"Best rival over {ours}", *cells])
    return table(["Rounds", *TITLES, "Fewer than FedAvg"], rows)


def megabytes(found: Outcomes) -> str:
    return _by_method("MB to the target", found, lambda each: each.megabytes)


def quality(found: Outcomes) -> str:
    def cell(outcome: Outcome) -> str:
        finals = [curve.final() for curve in outcome.curves]
        if -math.inf in finals:
            return f"diverges on {finals.count(-math.inf)}"
        half_range = (max(finals) - min(finals)) / 2
        return " ± ".join(score(each, outcome.setting) for each in (fmean(finals), half_range))

    return _by_method("Final quality", found, cell)


def keys(found: Outcomes) -> str:
    def cell(outcome: Outcome) -> str:
        tuned = {key: value for key, value in outcome.keys.items() if key != "algorithm.name"}
        rate = tuned.pop("local.lr")
        others = (f"{key.partition('.')[2]} {str(value).lower()}" for key, value in tuned.items())
        return ", ".join([str(rate), *others])

    return _by_method("local.lr, and other keys", found, cell)


def parts(found: Outcomes) -> str:
    rows = [
        [name, *_plain_rounds(found, name), _gain(found, found, name)]
        for name in ("stride-plus", *ABLATIONS)
    ]
    return table(["Rounds", *TITLES, "Fewer than FedAvg"], rows)


def averaging(found: Outcomes, averaged: Outcomes) -> str:
    names = [name for name in METHODS if name != "stride-plus"]
    rows = [
        [
            name,
            *_plain_rounds(averaged, name),
            _gain(found, found, name),
            _gain(found, averaged, name),
        ]
        for name in names
    ]
    return table(["Rounds, with the average", *TITLES, "Gain without", "Gain with"], rows)


def rates(finals: Mapping[tuple, float], methods: Iterable[str], factors: list[float]) -> str:
    rows = [
        [f"{setting.title}, {name}"]
        + [score(finals[task, name, factor], setting) for factor in factors]
        for task, setting in EVERY_SETTING.items()
        for name in methods
    ]
    return table(["Final quality, at FedAvg's rate times", *map("{:g}".format, factors)], rows)


def score(value: float, setting: Setting) -> str:
    if value == -math.inf:
        return "diverges"
    return f"{abs(value):.3f}" if setting.metric == "loss" else f"{100 * value:.1f}"


def _by_method(title: str, found: Outcomes, cell: Callable[[Outcome], object]) -> str:
    rows = [[name, *(cell(found[task, name]) for task in SETTINGS)] for name in METHODS]
    return table([title, *TITLES], rows)


def _rounds(outcome: Outcome, ranged: bool = True) -> str:
    text, budget = f"{outcome.rounds:.0f}" + "†" * outcome.misses, outcome.setting.rounds
    least, most = (min(each(outcome.reached), budget) for each in (min, max))
    return f"{text} ({least}-{most})" if ranged and least < most else text


def _plain_rounds(found: Outcomes, name: str) -> list[str]:
    return [_rounds(found[task, name], ranged=False) for task in SETTINGS]


def _gain(found: Outcomes, others: Outcomes, name: str) -> str:
    gains = (found[task, "fedavg"].rounds / others[task, name].rounds for task in SETTINGS)
    return f"{geometric_mean(gains):.2f}x"
