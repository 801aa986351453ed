"""Starts a run in a state folder, or continues the one there if the job can."""

import secrets
from collections.abc import Iterator
from typing import Protocol

from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Job
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, Bytes, read_chunks
from fedstride.common.tensors.deltas import lengths
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import Packing
from fedstride.coordinator.run import resume
from fedstride.coordinator.run.site_budget import SiteBudget
from fedstride.coordinator.run.state import Checkpoint, MetricState, ModelState, RunState
from fedstride.coordinator.run.store import RunStore


class InitialWeights(Protocol):
    """The task's model, or the job's weights file."""

    manifest: Manifest

    def pack(self, packing: Packing) -> Iterator[Bytes]: ...


def open_state(store: RunStore, job: Job, weights: InitialWeights) -> RunState:
    if job.privacy.is_differential:
        _refuse_running_statistics(weights.manifest)
    state = _resumed(store, job, weights) if store.holds_a_run() else None
    state = state or _started(store, job, weights)
    if not state.metrics.lengths:
        pieces = read_chunks(store.path(state.model.head.blob))
        state.metrics.lengths = lengths(weights.manifest.moving, None, pieces)
    return state


def require_holdout(job: Job, state: RunState, manifest: Manifest, *, has_holdout: bool) -> None:
    """Refuses a private job that needs scores and has no holdout data: the sites give none."""
    if job.stop.is_named and job.privacy.is_differential and not has_holdout:
        raise FedstrideError(
            "[stop] has no score to go by: differential privacy withholds those of the sites, "
            "and there is no holdout_data()."
        )
    budget, length = SiteBudget.of(job, state.privacy), state.metrics.lengths["trainable"]
    parameters = manifest.moving.parameters
    if budget and not state.round and (swamping := budget.swamping(parameters, length)):
        if length and not has_holdout:  # weights of 0 give no scale to be sure by
            raise FedstrideError(f"{swamping} To train all the same, give the task holdout_data().")
        log.warning("%s", swamping)


def _refuse_running_statistics(manifest: Manifest) -> None:
    """Refuses BatchNorm under privacy. Workers would find it too, but only after training."""
    for spec in manifest.tensors:
        if spec.role == "buffer" and spec.name.endswith("running_mean"):
            raise FedstrideError(
                f"The model keeps statistics of its data in {spec.name}, which differential "
                "privacy cannot cover. In place of BatchNorm, use GroupNorm or LayerNorm."
            )


def _started(store: RunStore, job: Job, weights: InitialWeights) -> RunState:
    manifest = weights.manifest
    if not any(spec.role == "trainable" for spec in manifest.tensors):
        raise FedstrideError(f"The model of {job.task or job.weights} has no trainable parameter.")
    files.write_file(store.folder.manifest, manifest.encoded)
    model = ModelState(
        manifest=Blob.of([manifest.encoded]),
        frozen=store.put(weights.pack(manifest.frozen)),
        checkpoints=[Checkpoint(round=0, blob=store.put(weights.pack(manifest.moving)))],
    )
    return RunState(run=secrets.token_hex(8), job=job.model_dump(), model=model)


def _resumed(store: RunStore, job: Job, weights: InitialWeights) -> RunState | None:
    """The folder's run, or None if the job replaces one with no round done and nothing spent."""
    state = store.read()
    model, privacy = state.model, state.privacy
    has_begun = bool(state.round or state.lineage or privacy.ledger.uses)
    if Blob.of([weights.manifest.encoded]) == model.manifest:
        store.restore_manifest(weights.manifest)
    elif not (has_begun or model.manifest.is_at(store.folder.manifest)):
        return None  # a crash came while it was being replaced
    if reason := resume.obstacle(state, job) or _other_weights(state, store, job, weights):
        if has_begun:
            raise FedstrideError(
                f"This job cannot continue the run in {store.folder.path}: {reason}. "
                "Use another --state folder for a new run."
            )
        log.warning("starting afresh, since no round had finished and %s", reason)
        return None
    store.verify(state)
    if not all(step.difference.is_at(store.path(step.difference)) for step in model.steps):
        model.steps = []  # workers can take the whole global
    if not state.round:  # the task may have been mended since
        state.metrics = MetricState(history=state.metrics.history, lengths=state.metrics.lengths)
    log.info("resuming after round %d", state.round)
    resume.adopt_ending(state, job)
    return state


def _other_weights(
    state: RunState, store: RunStore, job: Job, weights: InitialWeights
) -> str | None:
    manifest, model = weights.manifest, state.model
    if job.weights and not state.round:
        given = [Blob.of(weights.pack(each)) for each in (manifest.moving, manifest.frozen)]
        if given != [model.head.blob, model.frozen]:
            return f"{job.weights} has changed"
    return manifest.difference(store.read_manifest(state), "in this job", "in that run")
