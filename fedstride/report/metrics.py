"""What a metric's name and values say about how to show it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import listing
from fedstride.common.metrics import direction
from fedstride.coordinator.run.metrics import Key
from fedstride.report.reading import Run

MOST_SHOWN = 16

_SOURCES = ["holdout", "test", "train", "privacy"]


@dataclass(frozen=True)
class Metric:
    key: Key
    sign: int
    """1 if higher is better, and -1 if lower is."""
    is_percent: bool

    @property
    def title(self) -> str:
        return " ".join(self.key)

    def show(self, value: float | None) -> str:
        if value is None:
            return "not finite"
        return f"{value:.1%}" if self.is_percent else f"{value:.4g}"


def metrics_of(runs: Sequence[Run], first: str | None) -> list[Metric]:
    """The headline comes first: the one asked for, or the best guide that most runs have."""
    keys = list(dict.fromkeys(key for run in runs for key in (*run.curves, *run.site_scores)))
    asked = [key for key in keys if first in (key[1], " ".join(key))]
    if first and keys and not asked:
        known = listing([" ".join(key) for key in keys], most=MOST_SHOWN)
        raise FedstrideError(f"No run has a metric named {first}. They have: {known}.")

    def prominence(key: Key) -> tuple[object, ...]:
        source, name = key
        is_score, absent = source in _SOURCES[:2], sum(key not in run.curves for run in runs)
        familiarity = {"accuracy": 0, "loss": 1}.get(name.lower(), 2)
        return key not in asked, not is_score, absent, _SOURCES.index(source), familiarity

    return [
        Metric(key, _sign(key, runs), _is_percent(key, runs))
        for key in sorted(keys, key=prominence)
    ]


def _sign(key: Key, runs: Sequence[Run]) -> int:
    """An unknown metric is taken to improve when the loss does."""
    source, name = key[0], key[1].lower()
    for rule in (run.job.get("stop", {}) for run in runs):
        if rule.get("better") and rule["metric"].lower() == name:
            return 1 if rule["better"] == "higher" else -1
    if sign := -1 if source == "privacy" else direction(key[1]):
        return sign
    agreement = sum(_trend(run, key) * (_trend(run, (source, "loss")) or -1) for run in runs)
    return -1 if agreement > 0 else 1


def _trend(run: Run, key: Key) -> int:
    values = list(run.curves.get(key, {}).values()) or [0]
    return (values[-1] > values[0]) - (values[-1] < values[0])


def _is_percent(key: Key, runs: Iterable[Run]) -> bool:
    return "accuracy" in key[1].lower() and all(
        0 <= value <= 1 for run in runs for value in run.values(key)
    )
