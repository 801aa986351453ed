"""The list of submitted jobs, which commands edit beside a running coordinator."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.storage.folder import refuse_loss, remember
from fedstride.coordinator.folder import CoordinatorFolder

type JobState = Literal["queued", "running", "done", "failed", "cancelled"]


class QueuedJob(BaseModel):
    name: str
    number: int
    """From 1, in the order of submission. A job that is resumed takes a new one."""
    sites: list[str] | None = None
    """None if it takes all of the federation's."""
    state: JobState = "queued"
    error: str = ""
    submitted: datetime
    ended: datetime | None = None

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "running")

    def shares_sites(self, other: QueuedJob) -> bool:
        return not (self.sites and other.sites and set(self.sites).isdisjoint(other.sites))

    def end(self, state: JobState, error: str = "") -> None:
        self.state, self.error, self.ended = state, error, now()


class _JobList(BaseModel):
    jobs: list[QueuedJob] = []


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def startable(jobs: Iterable[QueuedJob], running: Iterable[QueuedJob]) -> list[QueuedJob]:
    """Those that share no site with a running job, or with one that was submitted earlier."""
    ahead, free = list(running), []
    names = {job.name for job in ahead}
    for job in (job for job in jobs if not job.is_over):
        if job.name not in names and not any(map(job.shares_sites, ahead)):
            free.append(job)
        ahead.append(job)
    return free


class Queue:
    def __init__(self, state: CoordinatorFolder) -> None:
        self._state, self._version = state, object()
        self.jobs: list[QueuedJob] = []
        self.refresh()

    @classmethod
    def of(cls, state: CoordinatorFolder) -> Queue:
        """The queue of a folder that has one."""
        state.require()
        if not state.jobs.exists():
            refuse_loss(state.jobs)
            raise FedstrideError(
                f"{state.path} has no queue of jobs. Name the state folder of `fedstride serve`."
            )
        return cls(state)

    @classmethod
    def create(cls, state: CoordinatorFolder) -> Queue:
        state.create()
        if state.progress.exists() or state.federation.path != state.path:
            raise FedstrideError(
                f"{state.path} holds a single run. Give a standing coordinator a new state "
                "folder; `fedstride serve --sites-from DIR` takes over the enrolled sites."
            )
        with state.editing():
            if not state.jobs.exists():
                files.write_record(state.jobs, _JobList())
                remember(state.jobs)
        return cls(state)

    def refresh(self) -> bool:
        """Read the list if it has changed, and say whether it had."""
        if (version := files.version(self._state.jobs)) == self._version:
            return False
        self.jobs, self._version = files.read_record(self._state.jobs, _JobList).jobs, version
        return True

    def find(self, name: str) -> QueuedJob:
        by_name = {job.name: job for job in self.jobs}
        if name not in by_name:
            nearest = difflib.get_close_matches(name, by_name, n=1, cutoff=0)
            hint = f" The nearest is {nearest[0]}." if nearest else ""
            raise FedstrideError(f"No job is named {name}.{hint}")
        return by_name[name]

    def cancel(self, name: str) -> None:
        with self.editing():
            if (job := self.find(name)).is_over:
                raise FedstrideError(f"The job {name} is {job.state} already.")
            job.end("cancelled")

    def mark(self, started: QueuedJob, state: JobState, error: str = "") -> None:
        """Record what became of a job, unless it has been cancelled or resumed meanwhile."""
        with self.editing():
            for job in self.jobs:
                if job.number == started.number and not job.is_over:
                    job.state = state
                    if job.is_over:
                        job.end(state, error)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Changes to `jobs` within the block are written at its end, all or none."""
        with self._state.editing():
            try:
                self.jobs = files.read_record(self._state.jobs, _JobList).jobs
                yield
                files.write_record(self._state.jobs, _JobList(jobs=self.jobs))
            finally:
                self._version = object()  # a reused inode within one clock tick looks unchanged
