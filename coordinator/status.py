"""A snapshot of the run, for `fedstride status` and the live display."""

from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.sites import Entry, Sites
from fedstride.coordinator.run.metrics import Line
from fedstride.coordinator.run.migration import read_state
from fedstride.coordinator.run.state import Member, RunState

State = Literal["starting", "waiting", "running", "done", "failed", "stopped"]


class WorkerStatus(BaseModel):
    name: str
    state: str
    examples: int | None = None
    last_counted: int | None = None
    """The last round in which its update counted."""

    @classmethod
    def of(cls, name: str, state: str, member: Member | None) -> WorkerStatus:
        examples, anchor = (member.examples, member.anchor) if member else (None, None)
        counted = anchor.round if anchor else None
        return cls(name=name, state=state, examples=examples, last_counted=counted)


class Status(BaseModel):
    state: State
    round: int = 0
    """How many rounds have finished."""
    rounds: int | None = None
    waiting_for: str = ""
    error: str = ""
    early_end: str = ""
    """Why the run ended before its rounds."""
    workers: list[WorkerStatus] = []
    latest: Line | None = None
    checkpoints: list[int] = []
    best: int | None = None
    model: int | None = None
    """The round of model.safetensors."""
    stale_model: str = ""
    """Says so if that is older than the run."""


def listed_state(entry: Entry) -> str:
    """A worker's state, as far as the site list alone shows it."""
    return "revoked" if entry.revoked else "not connected" if entry.key else "invited"


def read_status(state: CoordinatorFolder) -> Status:
    state.require()
    status, run = Status(state="starting"), None
    with suppress(FileNotFoundError, FedstrideError):  # a power cut may have emptied it
        status = files.read_record(state.status, Status)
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
    for entry in Sites(state).entries:
        worker = known.get(entry.name) or WorkerStatus(name=entry.name, state=listed_state(entry))
        if entry.key is None or status.state == "stopped":
            worker.state = listed_state(entry)
        if run:
            worker = WorkerStatus.of(entry.name, worker.state, run.members.sites.get(entry.name))
        status.workers.append(worker)
    return status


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
        "checkpoints": [checkpoint.round for checkpoint in state.model.sound()],
        "best": state.model.best_or_last().round,
        "model": state.model.published.round if state.model.published else None,
        "stale_model": state.model.staleness(),
    }
