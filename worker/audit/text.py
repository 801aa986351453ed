"""Puts the findings of an audit into lines for a terminal."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from fedstride.common.logs import plain
from fedstride.worker.audit.summary import Code, Job, JobEntry, Sent
from fedstride.worker.audit.verify import Findings

_MOST_PROBLEMS = 20

type _Rows = Iterator[tuple[str, str]]


def as_text(findings: Findings) -> str:
    """Names, settings and failures come from the coordinator, so every line is escaped."""
    return "\n".join(map(plain, _lines(findings)))


def _lines(findings: Findings) -> Iterator[str]:
    for job in findings.jobs:
        name = job.versions[-1].name if job.versions else ""
        yield from _section(f"Job {name} (run {job.run})" if name else f"Run {job.run}", _job(job))
    if findings.outside_jobs.totals:
        yield from _section("Outside any job", _sent(findings.outside_jobs))
    if findings.intact:
        yield f"The log is intact: {findings.lines} lines since {_date(findings.began)}."
        yield f"Its head is {findings.head}."
    else:
        yield "The log is BROKEN, so any summary above may be wrong or incomplete."
        yield from (f"  {problem}" for problem in findings.problems[:_MOST_PROBLEMS])
        if (more := len(findings.problems) - _MOST_PROBLEMS) > 0:
            yield f"  --json lists {more} more."
    if findings.torn:
        yield f"Lines that a crash cut short, which is no alteration: {findings.torn}."
    for head, line in findings.heads.items():
        yield f"{head} is the hash of line {line}." if line else f"{head} is NOT in the log."


def _section(title: str, rows: _Rows) -> Iterator[str]:
    yield title
    previous = ""
    for label, text in rows:
        yield f"  {label * (label != previous):<10}{text}"
        previous = label
    yield ""


def _job(job: Job) -> _Rows:
    yield "Dates", f"{_date(job.first)} to {_date(job.last)}"
    shown: list[tuple[str, str]] = []
    for version in job.versions:
        rows = list(_version(version))
        if shown and rows != shown:
            yield "Changed", _date(version.time)
        yield from (row for row in rows if row not in shown)
        shown = rows
    if job.epsilon:
        yield "Spent", f"epsilon {job.epsilon:.3g}"
    yield from _sent(job.sent)
    yield "Outcome", f"{job.outcome}: {job.failure}" if job.failure else job.outcome


def _version(version: JobEntry) -> _Rows:
    code, task, settings = version.code, version.task, dict(version.settings)
    yield "Site", version.site
    yield "Code", _code(code) if code else "no task was loaded"
    if task and task != code:
        yield "Job's", _code(task)
    yield "Approval", version.approval or "none"
    privacy = settings.pop("privacy", None)
    yield "Settings", ", ".join(_pairs({"rounds": version.rounds} | settings))
    yield "Privacy", _privacy(privacy if isinstance(privacy, dict) else {})


def _code(code: Code) -> str:
    return f"{code.name} {code.digest}" + f", algorithm {code.algorithm}" * bool(code.algorithm)


def _privacy(privacy: Mapping[str, Any]) -> str:
    used = ["secure aggregation"] if privacy.get("secure_aggregation") else []
    for key in ("per_site", "per_example"):
        if isinstance(guarantee := privacy.get(key), dict):
            used.append(f"noise {key.replace('_', ' ')} ({', '.join(_pairs(guarantee))})")
    return "; ".join(used) or "no masks and no noise"


def _pairs(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _pairs(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False)}"


def _sent(sent: Sent) -> _Rows:
    for kind, total in sent.totals.items():
        yield "Sent", f"{total.count} x {kind}, {total.bytes:,} bytes"
    if not sent.totals:
        yield "Sent", "nothing"
    for text, count in sent.texts.items():
        yield "Texts", f"{count} x {text}"


def _date(time: str) -> str:
    return f"{time[:19].replace('T', ' ')} UTC"
