"""Opens a run, and carries out the actions of its state machine on the disk."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedstride.common.job.schema import Job
from fedstride.common.loading import import_algorithm
from fedstride.common.storage.blobs import Blob, Bytes, read_chunks
from fedstride.common.tensors.deltas import lengths
from fedstride.common.tensors.safetensors_file import WeightsFile
from fedstride.coordinator.aggregation.aggregator import Contribution, Updates
from fedstride.coordinator.aggregation.next_global import GlobalUpdater
from fedstride.coordinator.aggregation.noised import NoisedMean
from fedstride.coordinator.aggregation.registry import aggregator_for
from fedstride.coordinator.aggregation.spool import Spool
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.run import actions
from fedstride.coordinator.run.opening import InitialWeights, open_state, require_holdout
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.scores import Scores
from fedstride.coordinator.run.site_budget import noise_doubt
from fedstride.coordinator.run.state import Checkpoint
from fedstride.coordinator.run.store import RunStore

if TYPE_CHECKING:
    from fedstride.coordinator.run.task_host import TaskHost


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
        state, manifest = open_state(store, job, weights), weights.manifest
        self._job, self._state, self._packing = job, state, manifest.moving
        self._updater = GlobalUpdater(job, store, state, manifest.moving)
        self.spool = Spool(store, state, manifest.moving, job, self._updater.sums)
        if host:
            host.open(state.model.frozen, store.path(state.model.frozen))
        has_holdout = host is not None and host.holdout is not None
        require_holdout(job, state, manifest, has_holdout=has_holdout)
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
                closing = replace(closing, sums=sums.named(aggregator.add_sums(sums).tobytes()))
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
) -> "tuple[TaskHost | None, InitialWeights]":
    if job.weights:
        return None, WeightsFile(files / Path(job.weights).expanduser())
    from fedstride.coordinator.run.task_host import TaskHost

    host = TaskHost(job, files, device, threads)
    return host, host.weights
