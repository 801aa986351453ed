"""What runs are compared by: their metrics, their settings, and the cost of the same quality."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import listing
from fedstride.common.metrics import direction
from fedstride.coordinator.run.metrics import Key
from fedstride.report.reading import Cost, Run

MOST_SHOWN = 16
_SOURCES = ["holdout", "test", "train", "privacy"]
_TRAINING = ["local", "algorithm", "transport", "stop"]
_ACRONYMS = ["auroc", "auc", "auprc", "ap", "roc", "pr", "f1", "ppv", "tpr", "tnr", "ece"]
_SPELLINGS = {name: name.upper() for name in (*_ACRONYMS, "rmse", "mse", "mae")}
_SPELLINGS |= {"r2": "R²", "iou": "IoU", "dice": "Dice", "brier": "Brier"}


@dataclass(frozen=True)
class Metric:
    key: Key
    sign: int
    """1 if higher is better, and -1 if lower is."""
    is_percent: bool
    is_pooled: bool = False

    @property
    def name(self) -> str:
        """A pooled score's name as a paper spells it. Any other is the task's own text."""
        if not self.is_pooled:
            return self.key[1]
        words = " ".join(_SPELLINGS.get(word, word) for word in self.key[1].split("_"))
        return {"Brier": "Brier score", "calibration": "calibration error"}.get(words, words)

    @property
    def title(self) -> str:
        return f"{self.key[0]} {self.name}"

    def show(self, value: float | None) -> str:
        if value is None:
            return "not finite"
        if self.is_percent:
            return f"{value:.1%}"
        has_decimals = self.is_pooled and (value == 0 or 0.01 <= abs(value) < 10)
        return f"{value:.3f}" if has_decimals else f"{value:.4g}"

    def show_change(self, change: float) -> str:
        if self.is_percent:
            return f"{100 * change:+.1f} pt"
        return f"{change:+.3f}" if 0.001 <= abs(change) < 10 else f"{change:+.3g}"


def metrics_of(runs: Sequence[Run], first: str | None) -> list[Metric]:
    """The runs' metrics. The first is the one asked for, a pooled one, or one that most have."""
    keys = list(dict.fromkeys(key for run in runs for key in run.metrics()))
    asked = [key for key in keys if is_named(key, first)]
    if first and keys and not asked:
        known = listing([" ".join(key) for key in keys], most=MOST_SHOWN)
        raise FedstrideError(f"No run has a metric named {first}. They have: {known}.")

    pooled = Counter(key for run in runs for key in run.pooled_keys() if key in (asked or keys))
    lead = max(pooled, key=pooled.__getitem__, default=None)

    def prominence(key: Key) -> tuple[object, ...]:
        source, name = key
        is_score, absent = source in _SOURCES[:2], sum(not run.has(key) for run in runs)
        familiarity = {"accuracy": 0, "loss": 1}.get(name.lower(), 2)
        usual = not is_score, absent, _SOURCES.index(source), familiarity
        return key not in asked, key != lead, *usual

    pooled_names = {name for run in runs for name in run.pooled}
    return [
        Metric(key, _sign(key, runs), _is_percent(key, runs), key[1] in pooled_names)
        for key in sorted(keys, key=prominence)
    ]


def is_named(key: Key, name: str | None) -> bool:
    """Whether --metric means it, as in "auroc" or "holdout AUROC"."""
    return name is not None and name.lower() in (key[1].lower(), " ".join(key).lower())


def _sign(key: Key, runs: Sequence[Run]) -> int:
    """Which way a metric improves. An unknown one is taken to improve when the loss does."""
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


def settings(runs: Sequence[Run]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The settings that differ, with each run's value, and those that are shared."""
    jobs = [dict(_flattened(_in_effect(run))) for run in runs]
    differing, shared = {}, {}
    for key in dict.fromkeys(key for job in jobs for key in job):
        values = {job.get(key) for job in jobs if job}  # a run that never began has no say
        if len(values) > 1:
            differing[key] = [job.get(key, "\N{EN DASH}") for job in jobs]
        else:
            shared[key] = str(values.pop())
    return differing, shared


def cost_to_reach(metric: Metric, runs: Sequence[Run]) -> tuple[float, list[Cost | None]] | None:
    """The best value that every run with this metric reached, and what it first cost each."""
    curves = [run.curves.get(metric.key, {}) for run in runs]
    bests = [max(metric.sign * value for value in curve.values()) for curve in curves if curve]
    if len(bests) < 2:
        return None
    goal = min(bests)
    return metric.sign * goal, [
        next((run.costs[at] for at, value in curve.items() if metric.sign * value >= goal), None)
        for run, curve in zip(runs, curves, strict=True)
    ]


def _in_effect(run: Run) -> dict[str, Any]:
    """The job, without the tables on training if it only describes or fits exactly."""
    is_untrained = run.fit or (run.description and not (run.job.get("rounds") or run.published))
    return {key: each for key, each in run.job.items() if not (is_untrained and key in _TRAINING)}


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key == "categories" and prefix.startswith("options.columns.") and value:
            # A sample's categories may be rarer than a site's floor allows.
            yield prefix + key, f"{len(value)} listed" if isinstance(value, list) else "listed"
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield prefix + key, text
