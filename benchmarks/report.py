"""Turns results into Markdown tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from benchmarks.measurement import Measurement
from benchmarks.work import Work

MEASURES: dict[str, Callable[[Measurement], list[float]]] = {
    "Seconds a round": lambda run: run.round_seconds,
    "Seconds to the end of round 1": lambda run: [run.first_round_seconds],
    "Coordinator's peak MB": lambda run: [run.coordinator_peak_mb],
    "The same after round 1": lambda run: [run.coordinator_later_mb],
    "Largest worker's peak MB": lambda run: [run.worker_peak_mb],
}


@dataclass
class Result:
    contender: str
    work: Work
    repeats: list[Measurement] = field(default_factory=list)
    skipped: str | None = None  # the reason


def markdown(results: Sequence[Result], baseline: str) -> str:
    legend = "Each cell is the median (min to max) over all repeats."
    if any(result.contender == baseline for result in results):
        legend += f" A ratio is that median over {baseline}'s."
    notes = [
        f"{result.contender} skipped {result.work.name}: {result.skipped}."
        for result in results
        if result.skipped
    ]
    tables = [_table(title, results, baseline) for title in MEASURES]
    return "\n\n".join([*tables, legend, *notes])


def _table(title: str, results: Sequence[Result], baseline: str) -> str:
    samples = {
        (result.contender, result.work.name): [
            value for run in result.repeats for value in MEASURES[title](run) if value
        ]
        for result in results
    }
    cases = list(dict.fromkeys(case for _, case in samples))
    rows = []
    for contender in dict.fromkeys(contender for contender, _ in samples):
        others = {} if contender == baseline else samples
        cells = [_cell(samples[contender, case], others.get((baseline, case))) for case in cases]
        rows.append([contender, *cells])
    return table([title, *cases], rows)


def table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[_number(x) if isinstance(x, float) else str(x) for x in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *cells])


def spread(values: Sequence[float], form: str) -> str:
    """The mean, and the least and greatest."""
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _cell(values: list[float], baseline: list[float] | None) -> str:
    if not values:
        return "-"
    text = _number(median(values))
    if len(values) > 1:
        text += f" ({_number(min(values))} to {_number(max(values))})"
    if baseline:
        text += f", **{median(values) / median(baseline):.2f}x**"
    return text


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
