"""Puts the page together. The templates escape every value, so names and reasons stay text."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import jinja2

from fedstride.common import logs
from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.report import charts, comparison, curves, fairness, regression, results, site_results
from fedstride.report.attendance import Mark
from fedstride.report.comparison import MOST_SHOWN, metrics_of
from fedstride.report.confusion import Confusion
from fedstride.report.reading import Run, read_runs
from fedstride.report.table_one import table_one


def write_report(folders: Sequence[Path], out: Path, metric: str | None = None) -> None:
    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise FedstrideError(f"{out} exists, and is not an .html file. Choose another --out.")
    page = render(read_runs(folders), metric)
    out.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(out, durable=False) as draft, files.naming(out):
        draft.write_text(page, encoding="utf-8")


def render(runs: Sequence[Run], first_metric: str | None) -> str:
    metrics = metrics_of(runs, first_metric)
    charted = [each for each in metrics if any(each.key in run.curves for run in runs)]
    at_sites = [each for each in metrics if any(each.key in run.site_scores for run in runs)]
    differing, shared = comparison.settings(runs)
    headline = next((each for each in metrics if any(run.has(each.key) for run in runs)), None)
    headlines = [results.Row.of(headline, run.published) for run in runs] if headline else []
    by_key = {metric.key: metric for metric in metrics}
    asked = [key for key in by_key if comparison.is_named(key, first_metric)]
    return _TEMPLATES.get_template("page.html").render(
        runs=runs,
        written=datetime.now().astimezone(),
        headline=headline,
        headlines=headlines,
        compared=_shared_axis(headlines),
        all_results=[results.results(run, by_key, asked) for run in runs],
        reached=comparison.cost_to_reach(headline, runs) if headline else None,
        differing=differing,
        shared=shared,
        qualities=[charts.quality(metric, runs) for metric in charted[:MOST_SHOWN]],
        unshown=[metric.title for metric in charted[MOST_SHOWN:]],
        fairnesses=[fairness.fairness(metric, runs) for metric in at_sites[:MOST_SHOWN]],
    )


def _shared_axis(rows: Sequence[results.Row]) -> charts.Axis | None:
    """An axis for the runs' leading score, if it is pooled and several have published it."""
    scored = [row for row in rows if row.own and row.metric.is_pooled]
    if len(scored) < 2:
        return None
    floors = [results.Estimate(row.no_skill) for row in scored]
    return results.axis_for(scored[0].metric, [*(row.own for row in scored), *floors])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def _visible(value: object) -> object:
    """Shows control characters, which could reorder the text around them. Not for our markup."""
    return logs.plain(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fedstride.report"),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(Mark=Mark, MOST_SITES=fairness.MOST_SITES, zip=zip)
_TEMPLATES.globals.update(figures=curves.figures, UNIT=charts.value_axis([0, 1], is_percent=False))
_TEMPLATES.globals.update(Confusion=Confusion, table_one=table_one)
_TEMPLATES.globals.update(forest=regression.forest, survival=regression.survival)
_TEMPLATES.globals.update(site_table=site_results.site_table, cross_table=site_results.cross_table)
_TEMPLATES.filters.update(duration=charts.duration, size=charts.size, listing=logs.listing)
_TEMPLATES.filters.update(counted=_counted, number="{:,}".format)
