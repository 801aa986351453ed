"""Puts the page together. The templates escape every value, so names and reasons stay text."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import jinja2

from fedstride.common import logs
from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.report import charts, comparison, fairness
from fedstride.report.attendance import Mark
from fedstride.report.comparison import MOST_SHOWN, metrics_of
from fedstride.report.reading import Run, read_runs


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
    return _TEMPLATES.get_template("page.html").render(
        runs=runs,
        written=datetime.now().astimezone(),
        headline=charted[0] if charted else None,
        reached=comparison.cost_to_reach(charted[0], runs) if charted else None,
        differing=differing,
        shared=shared,
        qualities=[charts.quality(metric, runs) for metric in charted[:MOST_SHOWN]],
        unshown=[metric.title for metric in charted[MOST_SHOWN:]],
        fairnesses=[fairness.fairness(metric, runs) for metric in at_sites[:MOST_SHOWN]],
    )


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
_TEMPLATES.filters.update(duration=charts.duration, size=charts.size, listing=logs.listing)
_TEMPLATES.filters.update(counted=_counted, number="{:,}".format)
