"""Starts or resumes a folder's run, and carries out its state machine's actions on the disk."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Job
from fedstride.common.loading import import_algorithm
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob, Bytes, read_chunks
from fedstride.common.storage.files import write_file
from fedstride.common.tensors.deltas import lengths
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import Packing
from fedstride.common.tensors.safetensors_file import WeightsFile
from fedstride.coordinator.aggregation.aggregator import Contribution, Updates
from fedstride.coordinator.aggregation.next_global import GlobalUpdater, aggregator_for
from fedstride.coordinator.aggregation.private import NoisedMean
from fedstride.coordinator.aggregation.spool import Spool
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.run import actions, resume
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.scores import Scores
from fedstride.coordinator.run.site_budget import SiteBudget, noise_doubt
from fedstride.coordinator.run.state import Checkpoint, MetricState, ModelState, RunState
from fedstride.coordinator.run.store import RunStore

if TYPE_CHECKING:
    from fedstride.coordinator.run.task_host import TaskHost


class InitialWeights(Protocol):
    """The task's model, or the job's weights file."""

    manifest: Manifest

    def pack(self, packing: Packing) -> Iterator[Bytes]: ...


class Executor:
    def __init__(
        self,
        job: Job,
        files: Path,
        folder: CoordinatorFolder,
        device: str,
        threads: int | None,
        *,
        keeps_anchors: bool = False,
    ) -> None:
        """`files` is where the job's files are. Simulated sites need their anchors kept here."""
        self._is_simulated, self.keeps_anchors = folder.simulated.exists(), keeps_anchors
        host, weights = _initial_model(job, files, device, threads)
        import_algorithm(job.algorithm.name, files)
        store = self.store = RunStore(folder)
        state, manifest = _open_state(store, job, weights), weights.manifest
        self._job, self._state, self._packing = job, state, manifest.moving
        guesses = isinstance(weights, WeightsFile) and weights.guesses_roles
        self._updater = GlobalUpdater(job, store, state, manifest.moving, guesses_roles=guesses)
        self.spool = Spool(store, state, manifest.moving, job, self._updater.sums)
        if host:
            host.open(state.model.frozen, store.path(state.model.frozen))
        has_holdout = host is not None and host.holdout is not None
        _require_holdout(job, state, manifest, has_holdout=has_holdout)
        self._host = host if host and (has_holdout or host.saves) else None  # or its model is freed
        if not state.round:
            self._score(state.model.head)
        has_tests = host is None or host.has_tests  # any script may score
        assignments = Assignments(
            job,
            state,
            manifest,
            self.spool.update_size,
            has_tests=has_tests,
            sums=self._updater.sums,
            keeps_memory=self._updater.keeps_memory,
        )
        self.run = Run(job, state, assignments, is_simulated=self._is_simulated)
        self.run.selection.latest = next(reversed(state.metrics.history.new_rounds), None)
        self._commit()

    def perform(self, action: actions.DiskAction) -> object:
        """Carries out the action, and returns the outcome that the run expects."""
        match action:
            case actions.Commit(is_between_rounds=True):
                self._commit()
                self.spool.recycle()
            case actions.Commit():
                self.store.record(self._state)
            case actions.Verify(checkpoint):
                self.store.verify_checkpoint(checkpoint)
            case actions.Unmask(secure_sum):
                return secure_sum.open()
            case actions.AddNoise(updates, deviation):
                noised = NoisedMean(self._job, self._spooled(updates), deviation)
                return self.store.put(noised.blocks())
            case actions.Aggregate():
                return self._aggregate(action)
            case actions.Publish():
                self._publish(action)
        return None

    def _aggregate(self, action: actions.Aggregate) -> actions.NextGlobal | actions.Diverged:
        mean: Iterable[Bytes]
        closing, sums = action.closing, self._updater.sums
        if isinstance(source := action.updates, Blob):
            mean = (span.read(self.store.path(source)) for span in self._packing.blocks)
            paths = None
        else:
            aggregator = aggregator_for(self._job, self._spooled(source))
            mean = aggregator.blocks()
            paths = aggregator.paths if aggregator.shows_updates else None
            if sums.size:
                closing = replace(closing, sums=sums.named(aggregator.add_sums(sums)))
        try:
            following = self._updater.next_global(closing, mean, paths)
        except actions.Diverged as alarm:
            return alarm
        self._score(checkpoint := following.checkpoint)
        if self._job.privacy.is_differential and not checkpoint.scores.columns:
            length = lengths(self._packing, None, read_chunks(self.store.path(checkpoint.model)))
            initial, count = self._state.metrics.lengths["trainable"], self._packing.parameters
            checkpoint.doubt = noise_doubt(length["trainable"], initial, count)
        return following

    def _spooled(self, updates: actions.Spooled) -> Updates:
        number, shares = updates.number, updates.shares.items()
        spooled = [Contribution(self.spool.path(number, index), share) for index, share in shares]
        start = self.store.path(self._state.model.head.blob)
        return Updates(self._packing, start, spooled, updates.residue)

    def _publish(self, action: actions.Publish) -> None:
        self.spool.empty()
        self.store.publish(self._state, action.checkpoint, action.scores)
        if self._host and self._host.saves:
            self._host.save(self.store.path(action.checkpoint.model), self.store.folder.saved)

    def _commit(self) -> None:
        held = self._state.members.blobs(anchored=self.keeps_anchors)
        self.store.commit(self._state, held if self._is_simulated else ())

    def _score(self, checkpoint: Checkpoint) -> None:
        model = self.store.path(checkpoint.model)
        values = self._host.score(model, checkpoint.round) if self._host else {}
        checkpoint.scores = Scores.of_holdout(values)


def _initial_model(
    job: Job, files: Path, device: str, threads: int | None
) -> tuple[TaskHost | None, InitialWeights]:
    if job.weights:
        return None, WeightsFile(files / Path(job.weights).expanduser())
    from fedstride.coordinator.run.task_host import TaskHost

    host = TaskHost(job, files, device, threads)
    return host, host.weights


def _open_state(store: RunStore, job: Job, weights: InitialWeights) -> RunState:
    if job.privacy.is_differential:
        _refuse_running_statistics(weights.manifest)
    state = _resumed(store, job, weights) if store.holds_a_run() else None
    state = state or _started(store, job, weights)
    if not state.metrics.lengths:
        pieces = read_chunks(store.path(state.model.head.blob))
        state.metrics.lengths = lengths(weights.manifest.moving, None, pieces)
    return state


def _require_holdout(job: Job, state: RunState, manifest: Manifest, *, has_holdout: bool) -> None:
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
    write_file(store.folder.manifest, manifest.encoded)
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
        given = [Blob.of(weights.pack(each)) for each in (manifest.moving, manifest.frozen)]
        if given != [model.head.blob, model.frozen]:
            return f"{job.weights} has changed"
    return manifest.difference(store.read_manifest(state), "in this job", "in that run")
