"""What a changed job does to a run: whether it can go on, and what it says and forgets. No I/O."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from fedstride.common.job.schema import BUILT_IN, Job
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.run.state import BufferState, RunState
from fedstride.proto import federation_pb2 as pb


def incompatibility(state: RunState, job: Job) -> str | None:
    """Why the job cannot continue the run, as far as its keys tell."""
    if job.rounds < state.round:
        return f"rounds is {job.rounds}, but that run has finished {state.round}"
    if job.seed != state.job["seed"]:
        return f"seed is {job.seed} in this job, but {state.job['seed']} in that run"
    if (sites := job.workers.sites) != (had := state.job["workers"].get("sites")):
        places = {name: member.index for name, member in state.members.sites.items()}
        moved = [name for index, name in enumerate(sites or ()) if places.get(name, index) != index]
        if moved or (had and not sites):
            return "workers.sites does not keep each site in the place that it has in that run"
    for kind in ("per_site", "per_example"):  # a guarantee must cover every round
        key, wanted = f"privacy.{kind}", getattr(job.privacy, kind)
        had = state.job["privacy"].get(kind)
        if bool(wanted) != bool(had):
            return f"{key} is set in only one of this job and that run"
        if not wanted:
            continue
        if kind == "per_site":
            spent = state.privacy.ledger.epsilon(wanted.delta)
        else:
            spent = state.privacy.example_epsilon or 0
            if spent and wanted.delta < had["delta"]:
                return f"{key}.delta is below the {had['delta']:g} that it has been spent at"
        is_changed = (wanted.epsilon, wanted.delta) != (had["epsilon"], had["delta"])
        if spent > wanted.epsilon and is_changed:
            return f"{key}.epsilon is {wanted.epsilon:g}, but that run has spent {spent:.4g}"
    return None


def adopt_ending(state: RunState, job: Job) -> None:
    """Take over the keys that matter even if no more is trained."""
    _take(state, job, {"rounds", "stop", "scores"})


def adopt_code(state: RunState, code: pb.Code, source: Blob | None) -> None:
    """Record the task's code, and what it replaces if rounds were trained by another version."""
    known, is_begun = state.code, state.round > max(state.code.earlier, default=0)
    if (
        known.digest
        and state.round
        and (known.digest, known.algorithm) != (code.digest, code.algorithm)
    ):
        text = "from round %d on, the code has changed: the task's digest is %.12s, and was %.12s"
        log.warning(text, state.round + 1, code.digest, known.digest)
        known.earlier |= {state.round: known.digest} if is_begun else {}
    known.name, known.digest, known.algorithm = code.name, code.digest, code.algorithm
    known.source = source


def adopt_job(state: RunState, job: Job) -> None:
    """Take over all keys, before a round is trained under them."""
    if job.algorithm.name != state.job["algorithm"]["name"]:
        state.reset_algorithm()
    if not (state.privacy.release or job.privacy.secure_aggregation):
        state.privacy.close_round()
    if not job.workers.buffer:
        state.buffer = BufferState()
    _take(state, job, set(Job.model_fields))


def _take(state: RunState, job: Job, keys: set[str]) -> None:
    """Record these keys of the job as the run's, and log each that changes."""
    taken = state.job | job.model_dump(include=keys)
    old, new = _in_effect(state.job), _in_effect(taken)
    for key in old | new:
        if old.get(key) != new.get(key):
            change = f"{key} is {new.get(key)!r}, not {old.get(key)!r}"
            log.warning("from round %d on, %s", state.round + 1, change)
    state.job = taken


def _in_effect(job: dict[str, Any]) -> dict[str, Any]:
    """Each dotted key's value, with defaults filled in, so that spelling one out is no change."""
    flat = dict(_flattened(job, Job))
    has_length = flat["local.steps"] or flat["local.seconds"]
    defaults: dict[str, object] = {"local.epochs": None if has_length else 1}
    if built_in := BUILT_IN.get(flat["algorithm.name"]):
        defaults |= {f"algorithm.{key}": value for key, value in built_in.items()}
    return flat | {key: value for key, value in defaults.items() if flat.get(key) is None}


def _flattened(table: dict[str, Any], kind: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    fields = kind.model_fields if isinstance(kind, type) and issubclass(kind, BaseModel) else {}
    defaults = {name: field.default for name, field in fields.items() if not field.is_required()}
    for key, value in (defaults | table).items():
        if isinstance(value, (dict, BaseModel)):
            inner = fields[key].annotation if key in fields else None
            yield from _flattened(dict(value), inner, f"{prefix}{key}.")
        else:
            yield prefix + key, value
