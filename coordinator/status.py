"""A snapshot of the run, for `fedstride status` and the live display."""

from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, Field

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import listing
from fedstride.common.storage import files
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.site_table import Entry
from fedstride.coordinator.membership.sites import Sites
from fedstride.coordinator.run.metrics import Line
from fedstride.coordinator.run.migration import read_state
from fedstride.coordinator.run.state import Member, RunState
from fedstride.coordinator.standing.queue import Queue, QueuedJob

State = Literal["starting", "waiting", "running", "done", "failed", "stopped"]


class WorkerStatus(BaseModel):
    name: str
    state: str
    examples: int | None = None
    last_counted: int | None = None
    """The last round in which its update counted."""
    step: int | None = None
    batches: int | None = None
    """Of the assignment in hand: the optimiser's steps, and the batches begun."""
    stalled: int = 0
    """For how many seconds those have not changed, once that is more than a lease."""
    failure: str = ""
    traceback: str = ""
    """Of its last failure, even if it is back. The traceback comes only if its owner allows."""

    @classmethod
    def of(cls, name: str, state: str, member: Member | None) -> WorkerStatus:
        examples, anchor = (member.examples, member.anchor) if member else (None, None)
        counted = anchor.round if anchor else None
        return cls(name=name, state=state, examples=examples, last_counted=counted)


class JobStatus(QueuedJob):
    round: int = 0
    rounds: int | None = None
    waiting_for: str = ""
    never_counted: list[str] = Field([])

    def progress(self) -> str:
        has_rounds = self.rounds and self.state != "queued"
        state = self.state + f" without {listing(self.never_counted)}" * bool(self.never_counted)
        return state + f", {self.round} of {self.rounds} rounds finished" * bool(has_rounds)


class Status(BaseModel):
    state: State
    round: int = 0
    """How many rounds have finished."""
    rounds: int | None = None
    waiting_for: str = ""
    error: str = ""
    traceback: str = ""
    """Of a submitted job's own code, at the coordinator."""
    early_end: str = ""
    """Why the run ended before its rounds."""
    sites: list[str] | None = None
    """The job's workers.sites."""
    workers: list[WorkerStatus] = []
    latest: Line | None = None
    checkpoints: list[int] = []
    best: int | None = None
    model: int | None = None
    """The round of model.safetensors."""
    stale_model: str = ""
    """Says so if that is older than the run."""
    never_counted: list[str] = []
    """The sites of whose data the published model has seen nothing."""
    audit: dict[str, str] = {}
    """The last hash that each site gave of its audit log."""
    jobs: list[JobStatus] | None = None
    """Of a standing coordinator: those that are queued or running."""


def listed_state(entry: Entry) -> str:
    """A worker's state, as far as the site list alone shows it."""
    return "revoked" if entry.revoked else "not connected" if entry.key else "invited"


def read_status(state: CoordinatorFolder) -> Status:
    state.require()
    if state.jobs.exists():
        return _standing_status(state)
    status, run = _written(state), None
    if state.in_use():
        if _predates_this_start(state):
            status = Status(state="starting")
    else:
        status.waiting_for = ""
        if status.state not in ("done", "failed"):
            status.state = "stopped"
        if state.progress.exists():  # the snapshot may be a moment behind
            status = status.model_copy(update=run_fields(run := read_state(state)))
            status.latest = next(reversed(run.metrics.history.new_rounds), status.latest)
            if status.state == "done" and status.round != status.rounds and not status.early_end:
                status.state = "stopped"
    known = {worker.name: worker for worker in status.workers}
    status.workers = []
    named = set((run.job["workers"].get("sites") if run else status.sites) or ())
    for entry in Sites(state).entries:
        if named and entry.name not in named:
            continue
        worker = known.get(entry.name) or WorkerStatus(name=entry.name, state=listed_state(entry))
        if entry.key is None or status.state == "stopped":
            worker.state = listed_state(entry)
        if run:
            stored = WorkerStatus.of(entry.name, worker.state, run.members.sites.get(entry.name))
            worker = stored.model_copy(update=worker.model_dump(include={"failure", "traceback"}))
        status.workers.append(worker)
    return status


def read_jobs(state: CoordinatorFolder, *, is_over: bool | None = None) -> list[JobStatus]:
    """The jobs of a standing coordinator, in the order of submission."""
    jobs = [each for each in Queue.of(state).jobs if is_over in (None, each.is_over)]
    found, is_served = [], state.in_use()
    for job in jobs:
        own = _written(state.run_folder(job.name))
        found.append(JobStatus(**dict(job), round=own.round, rounds=own.rounds))
        found[-1].never_counted = own.never_counted if job.state == "done" else []
        if not job.is_over and not is_served:
            found[-1].waiting_for = "the coordinator is not running"
        elif job.state == "running":
            found[-1].waiting_for = own.waiting_for
    return found


def _standing_status(state: CoordinatorFolder) -> Status:
    jobs, is_served = read_jobs(state, is_over=False), state.in_use()
    running = [job.name for job in jobs if job.state == "running" and is_served]
    known = {worker.name: worker for worker in _written(state).workers} if is_served else {}
    for name in running:
        for worker in _written(state.run_folder(name)).workers:
            known[worker.name] = worker.model_copy(update={"state": f"{name}: {worker.state}"})
    workers = [
        known[entry.name]
        if entry.key and entry.name in known
        else WorkerStatus(name=entry.name, state=listed_state(entry))
        for entry in Sites(state).entries
    ]
    stage: State = "running" if running else "waiting" if is_served else "stopped"
    if is_served and (_written(state).state == "starting" or _predates_this_start(state)):
        stage = "starting"
    return Status(state=stage, workers=workers, jobs=jobs)


def _written(state: CoordinatorFolder) -> Status:
    with suppress(FileNotFoundError, FedstrideError):  # a power cut may have emptied it
        return files.read_record(state.status, Status)
    return Status(state="starting")


def stale_model(state: CoordinatorFolder) -> str:
    """Says so if the folder's model.safetensors is older than its run."""
    with suppress(OSError, FedstrideError):
        return read_state(state).model.staleness()
    return ""


def _predates_this_start(state: CoordinatorFolder) -> bool:
    """Whether status.json is older than the address, which each start writes anew."""
    with suppress(FileNotFoundError):
        return state.status.stat().st_mtime_ns < state.address.stat().st_mtime_ns
    return False


def run_fields(state: RunState) -> dict[str, Any]:
    """The fields of a status that come from run.json."""
    return {
        "round": state.round,
        "rounds": state.job["rounds"],
        "sites": state.job["workers"].get("sites"),
        "checkpoints": [checkpoint.round for checkpoint in state.model.sound()],
        "best": state.model.best_or_last().round,
        "model": state.model.published.round if state.model.published else None,
        "stale_model": state.model.staleness(),
        "never_counted": state.model.published.never_counted if state.model.published else [],
        "audit": dict(state.members.audit),
    }
