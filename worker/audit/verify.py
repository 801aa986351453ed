"""Reads the whole audit log, finds what was altered, and sums up the rest. It changes nothing."""

import fcntl
import io
from collections.abc import Collection, Iterator
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from fedstride.common.errors import FedstrideError
from fedstride.worker.audit.chain import Head, was_begun
from fedstride.worker.audit.summary import Entry, Job, Sent, Summary
from fedstride.worker.folder import WorkerFolder


class Findings(BaseModel):
    intact: bool = True
    problems: list[str] = []
    lines: int = 0
    torn: int = 0
    """Lines that a crash cut short."""
    began: str = ""
    head: str = ""
    heads: dict[str, int | None] = {}
    """The line of each hash that was asked about."""
    jobs: list[Job] = []
    outside_jobs: Sent = Sent()


def verify(state: WorkerFolder, heads: Collection[str] = ()) -> Findings:
    """Check the log, also beside a running worker, and look for the `heads` in it."""
    if not was_begun(state.audit, state.audit_head):
        state.require()
        raise FedstrideError(f"{state.path} has no audit log. A worker begins one when it starts.")
    findings = Findings(heads=dict.fromkeys(heads))
    if not state.audit.exists():
        findings.problems.append(f"{state.audit.name} was deleted.")
    else:
        with state.audit.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # so that the head and the size are of one moment
            recorded, size = Head.read(state.audit_head), file.seek(0, io.SEEK_END)
            fcntl.flock(file, fcntl.LOCK_UN)
            if not recorded:
                findings.problems.append(f"{state.audit_head.name} is missing or damaged.")
            _follow(_lines(file, size), recorded or Head(), findings)
    findings.intact = not findings.problems
    return findings


def _follow(lines: Iterator[bytes], recorded: Head, findings: Findings) -> None:
    head, summary, problems = Head(), Summary(), findings.problems
    is_past_head = not recorded.end
    for number, line in enumerate(lines, 1):
        if not head.is_followed_by(line):
            if is_past_head and head.is_torn(line):
                findings.torn += 1
                break
            before = f"line {number - 1}" if number > 1 else "the log's beginning"
            problems.append(f"Line {number} does not follow from {before}.")
        head = head.after(line)
        findings.lines, findings.head = number, head.hash
        is_past_head |= head.hash == recorded.hash
        if head.hash in findings.heads:
            findings.heads[head.hash] = number
        try:
            summary.add(entry := Entry.model_validate_json(line), line)
        except ValidationError:
            problems.append(f"Line {number} is not an entry.")
            continue
        findings.began = findings.began or entry.time
        findings.torn += entry.event == "torn"
        if entry.event == "break":
            problems.append(f"Line {number}: at {entry.time} a worker found that {entry.problem}.")
    if not is_past_head:
        problems.append("The last line that the worker wrote was changed or removed.")
    findings.jobs, findings.outside_jobs = list(summary.jobs.values()), summary.outside_jobs


def _lines(file: BinaryIO, size: int) -> Iterator[bytes]:
    file.seek(0)
    while line := file.readline(size):
        size -= len(line)
        yield line
