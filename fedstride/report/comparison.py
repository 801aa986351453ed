"""Runs side by side: their settings, and what each spent on the same quality."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from fedstride.report.metrics import Metric
from fedstride.report.reading import Cost, Run


def settings(runs: Sequence[Run]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Those that differ, with each run's value, and those that are shared."""
    jobs = [dict(_flattened(run.job)) for run in runs]
    differing, shared = {}, {}
    for key in dict.fromkeys(key for job in jobs for key in job):
        values = {job.get(key) for job in jobs if job}  # a run that never began has no say
        if len(values) > 1:
            differing[key] = [job.get(key, "\N{EN DASH}") for job in jobs]
        else:
            shared[key] = str(values.pop())
    return differing, shared


def race(metric: Metric, runs: Sequence[Run]) -> tuple[float, list[Cost | None]] | None:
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


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield prefix + key, text
