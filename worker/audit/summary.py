"""Sums up the audit log's entries, job by job."""

from typing import Any, Literal

from pydantic import BaseModel


class Code(BaseModel):
    name: str = ""
    digest: str = ""
    algorithm: str = ""


class JobEntry(BaseModel):
    time: str
    name: str
    site: str
    rounds: int
    task: Code | None
    code: Code | None
    approval: str
    settings: dict[str, Any]


class Report(BaseModel):
    epsilon: float = 0
    reason: str = ""
    defect: str = ""
    refusal: str = ""


class Entry(BaseModel):
    """The keys that a summary needs, of any event."""

    time: str
    event: str
    run: str = ""
    kind: str = ""
    size: int = 0
    masked: bool = False
    compressed: bool = False
    report: Report = Report()
    text: str = ""
    failure: str = ""
    problem: str = ""


class Total(BaseModel):
    count: int = 0
    bytes: int = 0


class Sent(BaseModel):
    totals: dict[str, Total] = {}
    """By kind."""
    texts: dict[str, int] = {}
    """How often each left."""

    def add(self, entry: Entry) -> None:
        is_masked = entry.masked or entry.event == "tensors"
        kind = entry.kind + " (masked)" * is_masked + " (compressed)" * entry.compressed
        total, report = self.totals.setdefault(kind, Total()), entry.report
        total.count += entry.event != "tensors"  # which completes an upload that was counted
        total.bytes += entry.size
        if text := entry.text or report.reason or report.defect or report.refusal:
            self.texts[text] = self.texts.get(text, 0) + 1


class Job(BaseModel):
    run: str
    first: str
    last: str
    versions: list[JobEntry] = []
    """One more for each change of the job's code, settings or approval."""
    sent: Sent = Sent()
    epsilon: float = 0
    outcome: Literal["done", "failed", "not ended"] = "not ended"
    failure: str = ""


class Summary:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.outside_jobs = Sent()
        self._open: Job | None = None

    def add(self, entry: Entry, line: bytes) -> None:
        if entry.event not in ("job", "upload", "tensors", "message", "end"):
            return
        job = self._job_of(entry)
        if entry.event in ("upload", "tensors", "message"):
            (job.sent if job else self.outside_jobs).add(entry)
        if not job:
            return
        job.last, job.epsilon = entry.time, max(job.epsilon, entry.report.epsilon)
        if entry.event == "job":
            job.versions.append(JobEntry.model_validate_json(line))
        if entry.event == "end":
            job.outcome, job.failure = "failed" if entry.failure else "done", entry.failure
        elif entry.event != "message":
            job.outcome, job.failure = "not ended", ""
        self._open = job if job.outcome == "not ended" else None

    def _job_of(self, entry: Entry) -> Job | None:
        """An entry with no run is of the open job: its process may have died, or just started."""
        if entry.run and entry.run not in self.jobs:
            self.jobs[entry.run] = Job(run=entry.run, first=entry.time, last=entry.time)
        return self.jobs[entry.run] if entry.run else self._open
