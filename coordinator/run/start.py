"""Builds a job's initial model, starts or resumes its run, and refuses what cannot work."""

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fedstride.common.analysis.questions import Findings
from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Job
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob, Bytes, read_chunks
from fedstride.common.storage.files import write_file
from fedstride.common.tensors.deltas import lengths
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import Packing
from fedstride.common.tensors.safetensors_file import WeightsFile
from fedstride.coordinator.run import resume
from fedstride.coordinator.run.site_budget import SiteBudget
from fedstride.coordinator.run.state import Checkpoint, MetricState, ModelState, RunState
from fedstride.coordinator.run.store import RunStore

if TYPE_CHECKING:
    from fedstride.coordinator.run.task_host import TaskHost


class InitialWeights(Protocol):
    """The task's model, or the job's weights file."""

    manifest: Manifest

    def pack(self, packing: Packing) -> Iterator[Bytes]: ...


class NoWeights:
    """The model of a job while its data is being described."""

    manifest = Manifest(())

    def pack(self, packing: Packing) -> Iterator[Bytes]:
        return iter(())


def initial_weights(job: Job, files: Path, host: TaskHost | None) -> InitialWeights:
    path = files / Path(job.weights or "").expanduser()
    weights: InitialWeights = host.weights if host else WeightsFile(path)
    if job.local.personal:
        weights.manifest = weights.manifest.with_personal(job.local.personal)
    return weights


def stored_findings(store: RunStore, job: Job, files: Path) -> bytes | None:
    """Those of a run that has begun, which may be empty, or else those of the job's weights."""
    if store.holds_a_run() and _has_begun(state := store.read()):
        return store.findings(state)
    return Findings.in_model(files / Path(job.weights).expanduser()) if job.weights else None


def open_analysis(store: RunStore, job: Job) -> RunState:
    """A state with an empty model. One that a crash cut short keeps its ID."""
    state = _started(store, job, NoWeights())
    if store.holds_a_run() and not (earlier := store.read()).model.head.blob.size:
        state.run = state.run if earlier.members.dismissed else earlier.run
    return state


def _has_begun(state: RunState) -> bool:
    return bool(state.round or state.lineage or state.privacy.ledger.uses)


def open_state(
    store: RunStore, job: Job, weights: InitialWeights, analysis: RunState | None
) -> RunState:
    """Start or resume the run, or else take it over from the `analysis` that has just ended."""
    if job.privacy.is_differential:
        _refuse_running_statistics(job, weights.manifest)
    state = _resumed(store, job, weights) if store.holds_a_run() and not analysis else None
    state = state or _started(store, job, weights)
    state.run = analysis.run if analysis else state.run
    if not state.metrics.lengths:
        pieces = read_chunks(store.path(state.model.head.blob))
        state.metrics.lengths = lengths(weights.manifest.moving, None, pieces)
    model = state.model
    if not job.local.baseline:
        model.initial = None
    elif not (state.round and model.initial and model.initial.is_at(store.path(model.initial))):
        model.initial = store.put(weights.pack(weights.manifest.moving))
    return state


def require_scored_data(job: Job, *, has_tests: bool, has_holdout: bool) -> None:
    """Refuses a job that asks for scores, and has no data to give them."""
    if job.local.baseline and not has_tests:
        raise FedstrideError(
            "local.baseline is scored at the sites, so the task needs test_data()."
        )
    is_evaluation = not (job.rounds or job.local.finetune)
    if has_holdout or not (job.scores or is_evaluation):
        return
    what = "scores has" if job.scores else "rounds = 0 trains nothing, and has"
    if job.privacy.is_differential:
        raise FedstrideError(
            f"{what} nothing to score: differential privacy withholds the sites' scores, and "
            "there is no holdout data."
        )
    if not has_tests:
        raise FedstrideError(f"{what} nothing to score. Give the task test_data().")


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


def _refuse_running_statistics(job: Job, manifest: Manifest) -> None:
    """Refuses BatchNorm under privacy. Workers would find it too, but only after training."""
    for spec in manifest.tensors:
        is_covered = spec.role == "buffer" or job.privacy.per_example
        if is_covered and spec.name.endswith("running_mean"):
            raise FedstrideError(
                f"The model keeps statistics of its data in {spec.name}, which differential "
                "privacy cannot cover. In place of BatchNorm, use GroupNorm or LayerNorm."
            )


def _started(store: RunStore, job: Job, weights: InitialWeights) -> RunState:
    manifest = weights.manifest
    is_needed = job.rounds and not isinstance(weights, NoWeights)
    if is_needed and not any(spec.role == "trainable" for spec in manifest.tensors):
        shared = " outside local.personal" if job.local.personal else ""
        raise FedstrideError(
            f"The model of {job.task or job.weights} has no trainable parameter{shared}."
        )
    write_file(store.folder.manifest, manifest.encoded)
    model = ModelState(
        manifest=Blob.of([manifest.encoded]),
        frozen=store.put(weights.pack(manifest.frozen)),
        personal=store.put(weights.pack(manifest.personal)) if manifest.personal.tensors else None,
        checkpoints=[Checkpoint(round=0, blob=store.put(weights.pack(manifest.moving)))],
    )
    return RunState(run=secrets.token_hex(8), job=job.model_dump(), model=model)


def _resumed(store: RunStore, job: Job, weights: InitialWeights) -> RunState | None:
    """The folder's run, or None if the job replaces one with no round done and nothing spent."""
    state = store.read()
    model, has_begun = state.model, _has_begun(state)
    if Blob.of([weights.manifest.encoded]) == model.manifest:
        if not model.manifest.is_at(store.folder.manifest):
            write_file(store.folder.manifest, weights.manifest.encoded)
    elif not (has_begun or model.manifest.is_at(store.folder.manifest)):
        return None  # a crash came while it was being replaced
    if reason := resume.incompatibility(state, job) or _other_weights(state, store, job, weights):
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
        parts = manifest.moving, manifest.frozen, manifest.personal
        given = [Blob.of(weights.pack(each)) for each in parts]
        if given != [model.head.blob, model.frozen, model.personal or Blob.of([])]:
            return f"{job.weights} has changed"
    if state.job.get("weights") and not (job.weights or state.round):
        return "the job no longer names weights"
    return manifest.difference(store.read_manifest(state), "in this job", "in that run")
