"""Starts a run in a state folder, or continues the one there if the job can."""

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedstride.common import files
from fedstride.common.blobs import Blob, map_file
from fedstride.common.errors import FedstrideError
from fedstride.common.job import Job
from fedstride.common.loading import build, find_task
from fedstride.common.logs import log
from fedstride.common.manifest import Manifest
from fedstride.common.task import Task
from fedstride.common.weights import Weights
from fedstride.common.weights_file import read_weights
from fedstride.coordinator.progress import Checkpoint, Progress
from fedstride.coordinator.store import RunStore


def initial_model(job: Job, folder: Path) -> tuple[Task | None, Weights]:
    if job.weights:
        return None, read_weights(folder / Path(job.weights).expanduser())
    task, model = build(find_task(job.task, folder), job)
    return task, Weights(model)


def _refuse_running_statistics(manifest: Manifest) -> None:
    """Workers would find this too, but only after training."""
    for spec in manifest.tensors:
        if spec.role == "buffer" and spec.name.endswith("running_mean"):
            raise FedstrideError(
                f"The model keeps statistics of its data in {spec.name}, which differential "
                "privacy cannot cover. In place of BatchNorm, use GroupNorm or LayerNorm."
            )


def open_run(store: RunStore, job: Job, weights: Weights) -> Progress:
    if job.privacy.is_differential:
        _refuse_running_statistics(weights.manifest)
    if store.state.progress.exists():
        progress = store.read_progress()
        if not (obstacle := _obstacle(progress, store, job, weights)):
            _resume(progress, store, job)
            _restore_frozen(weights, progress.frozen, store)
            return progress
        if _has_begun(progress):
            raise FedstrideError(
                f"This job cannot continue the run in {store.state.path}: {obstacle}. "
                "Use another --state folder for a new run."
            )
        log.warning("starting afresh, since no round had finished and %s", obstacle)
        store.state.progress.unlink()
    manifest = weights.manifest
    if not any(spec.role == "trainable" for spec in manifest.tensors):
        raise FedstrideError(f"The model of {job.task or job.weights} has no trainable parameter.")
    files.write_file(store.state.manifest, manifest.encoded)
    return Progress(
        run=secrets.token_hex(8),
        job=job.model_dump(),
        frozen=store.put(weights.pack(manifest.frozen)),
        checkpoints=[Checkpoint(round=0, blob=store.put(weights.pack(manifest.moving)))],
    )


def _has_begun(progress: Progress) -> bool:
    return bool(progress.head.round or progress.lineage or progress.ledger.uses)


def _obstacle(progress: Progress, store: RunStore, job: Job, weights: Weights) -> str | None:
    if job.rounds < progress.head.round:
        return f"rounds is {job.rounds}, but that run has finished {progress.head.round}"
    if job.seed != progress.job["seed"]:
        return f"seed is {job.seed} in this job, but {progress.job['seed']} in that run"
    for kind in ("per_site", "per_example"):  # a guarantee must cover every round
        if bool(getattr(job.privacy, kind)) != bool(progress.job["privacy"].get(kind)):
            return f"privacy.{kind} is set in only one of this job and that run"
    if job.weights and not progress.head.round:
        packings = weights.manifest.moving, weights.manifest.frozen
        if [Blob.of(weights.pack(p)) for p in packings] != [progress.head.blob, progress.frozen]:
            return f"{job.weights} has changed"
    return weights.manifest.difference(store.read_manifest(), "in this job", "in that run")


def _resume(progress: Progress, store: RunStore, job: Job) -> None:
    if not (done := progress.head.round):
        progress.first_losses.clear()  # the task may have been mended since
    for blob in {progress.head.blob, progress.head.model}:
        store.verified(blob, f"the checkpoint of round {done}")
    if progress.release:
        store.verified(progress.release, f"the noised mean of round {done + 1}")
    if not (progress.release or job.privacy.secure_aggregation):
        progress.survivors = []
    if job.algorithm.name != progress.job["algorithm"]["name"]:
        progress.kept, progress.numbers = {}, {}
        for anchor in filter(None, (member.anchor for member in progress.members.values())):
            anchor.memory = None
    for name, blob in progress.kept.items():
        store.verified(blob, f"the algorithm's {name}")
    store.verified(progress.frozen, "the frozen tensors")
    if progress.residual:
        store.verified(progress.residual, "the residual of compression")
    if not all(step.difference.is_at(store.path(step.difference)) for step in progress.steps):
        progress.steps = []  # workers can take the whole global
    log.info("resuming after round %d", done)
    for change in _changes(progress.job, job.model_dump()):
        log.warning("from round %d on, %s", done + 1, change)
    progress.job = job.model_dump()
    if job.rounds > done:
        progress.dismissed = []


def _restore_frozen(weights: Weights, frozen: Blob, store: RunStore) -> None:
    """Only if they differ, since loading turns a memory-mapped base into a private copy."""
    if Blob.of(weights.pack(weights.manifest.frozen)) != frozen:
        weights.load(weights.manifest.frozen, map_file(store.path(frozen)))


def _changes(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _changes(before, after, f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key} is {after!r}, not {before!r}"
