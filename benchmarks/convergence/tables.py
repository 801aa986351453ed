"""The tables that compare the tuned methods, in docs/results/convergence.md."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from benchmarks.convergence.results import Outcome
from benchmarks.convergence.settings import SETTINGS
from benchmarks.convergence.trials import Setting
from benchmarks.convergence.tuning import AVERAGE, KEEP_OPTIMIZER, OURS, RIVALS, YARDSTICK
from benchmarks.report import table

Outcomes = Mapping[tuple, Outcome]
"""By method and task."""


@dataclass(frozen=True)
class Comparison:
    """Tables with a row for each of the `methods`, and a column for each of the `tasks`."""

    outcomes: Outcomes
    methods: Sequence[str]
    tasks: Sequence[str]

    def best_rival(self, task: str) -> str:
        """The quickest of those that were run."""
        return min(self._rivals(task), key=lambda name: self.outcomes[name, task].rounds)

    def rounds(self, *, with_leads: bool = True) -> str:
        def gains(name: str, other: Callable[[str], str]) -> list[str]:
            found = self.outcomes
            return ratios([found[other(t), t].rounds / found[name, t].rounds for t in self.tasks])

        def fedavg(_: str) -> str:
            return YARDSTICK

        rows = [[*row, gains(row[0], fedavg)[-1]] for row in self._rows(_rounds)]
        if with_leads:
            rows.append(["Best rival", *map(self.best_rival, self.tasks), ""])
            for name in filter(self.methods.__contains__, ("stride", OURS)):
                rows.append([f"FedAvg over {name}", *gains(name, fedavg)])
                rows.append([f"Best rival over {name}", *gains(name, self.best_rival)])
        return table(["Rounds", *self._titles, "Fewer than FedAvg"], rows)

    def quality(self) -> str:
        def lead(task: str) -> str:
            rivals = (fmean(self.outcomes[name, task].finals) for name in self._rivals(task))
            ahead = fmean(self.outcomes[OURS, task].finals) - max(rivals)
            return ("+" if ahead >= 0 else "-") + score(ahead, SETTINGS[task])

        rows = self._rows(_quality)
        if OURS in self.methods:
            rows.append([f"Lead of {OURS} over the best rival", *map(lead, self.tasks)])
        return table(["Final quality", *self._titles], rows)

    def traffic(self) -> str:
        def cell(name: str, task: str) -> str:
            size, fedavg = (self.outcomes[each, task].bytes_a_round for each in (name, YARDSTICK))
            return f"{size / 1e3:,.0f} kB" if name == YARDSTICK else f"{size / fedavg - 1:+.1%}"

        rows = [[name, *(cell(name, task) for task in self.tasks)] for name in self.methods]
        return table(["Bytes a round, against FedAvg's", *self._titles], rows)

    def keys(self) -> str:
        return table(["local.lr, and other keys", *self._titles], self._rows(_keys))

    @property
    def _titles(self) -> list[str]:
        return [SETTINGS[task].title for task in self.tasks]

    def _rivals(self, task: str) -> list[str]:
        return [name for name in RIVALS if (name, task) in self.outcomes]

    def _rows(self, cell: Callable[[Outcome], str]) -> list[list[str]]:
        return [
            [name, *(cell(self.outcomes[name, task]) for task in self.tasks)]
            for name in self.methods
        ]


def ratios(values: Sequence[float]) -> list[str]:
    """Each, and then their geometric mean."""
    return [f"{each:.2f}x" for each in (*values, geometric_mean(values))]


def score(value: float, setting: Setting) -> str:
    if value == -math.inf:
        return "diverges"
    return f"{abs(value):.3f}" if setting.metric == "loss" else f"{100 * abs(value):.1f}"


def _rounds(outcome: Outcome) -> str:
    text = f"{outcome.rounds:.0f}" + "†" * outcome.misses
    least, most = min(outcome.spent), max(outcome.spent)
    return f"{text} ({least}-{most})" if least < most else text


def _quality(outcome: Outcome) -> str:
    if -math.inf in (finals := outcome.finals):
        return f"diverges on {finals.count(-math.inf)}"
    half_range = (max(finals) - min(finals)) / 2
    return " ± ".join(score(each, outcome.setting) for each in (fmean(finals), half_range))


def _keys(outcome: Outcome) -> str:
    def setting(key: str) -> str:
        name = key.partition(".")[2]
        is_on = key in (AVERAGE, KEEP_OPTIMIZER) and outcome.keys[key]
        return name if is_on else f"{name} {str(outcome.keys[key]).lower()}"

    others = (key for key in outcome.keys if key not in ("algorithm.name", "local.lr"))
    return ", ".join([str(outcome.keys["local.lr"]), *map(setting, others)])
