"""Puts a folder's run together, and carries out its state machine's actions on the disk."""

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
from fedstride.coordinator.aggregation.next_global import GlobalUpdater, aggregator_for
from fedstride.coordinator.aggregation.pooling import Pooling
from fedstride.coordinator.aggregation.private import NoisedMean
from fedstride.coordinator.aggregation.spool import Spool
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.run import actions, start
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.scores import PASSES, Scores
from fedstride.coordinator.run.site_budget import noise_doubt
from fedstride.coordinator.run.state import Checkpoint
from fedstride.coordinator.run.store import RunStore

if TYPE_CHECKING:
    pass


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
        host, weights = start.initial_model(job, files, device, threads)
        import_algorithm(job.algorithm.name, files)
        store = self.store = RunStore(folder)
        state, manifest = start.open_state(store, job, weights), weights.manifest
        self._job, self._state, self._packing = job, state, manifest.moving
        guesses = isinstance(weights, WeightsFile) and weights.guesses_roles
        self._updater = GlobalUpdater(job, store, state, manifest.moving, guesses_roles=guesses)
        self.spool = Spool(store, state, manifest.moving, job, self._updater.sums)
        if host:
            host.open(state.model.frozen, store.path(state.model.frozen))
        has_holdout = host is not None and host.holdout is not None
        has_tests = host is None or host.has_tests  # any script may score
        start.require_holdout(job, state, manifest, has_holdout=has_holdout)
        start.require_scored_data(job, has_tests=has_tests, has_holdout=has_holdout)
        self.host = host if host and (has_holdout or host.saves) else None  # or its model is freed
        own_scores = host.own_scores if host else None
        self._pooling = Pooling(job.scores, own_scores, job.privacy.secure_aggregation)
        self._score_again()
        assignments = Assignments(
            job,
            state,
            manifest,
            self.spool.update_size,
            has_tests=has_tests,
            sums=self._updater.sums,
            keeps_memory=self._updater.keeps_memory,
            has_own_scores=own_scores is not None,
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
            case actions.Measure(number=number, masked=indices):
                masked = [self.spool.path(number, index) for index in indices]
                return self._pooling.of_sites(action, masked)
            case actions.CountRounds(last):
                return self.store.counted_rounds(last)
            case actions.KeepModel(number, index):
                return self.store.put(read_chunks(self.spool.path(number, index)))
            case actions.Publish(scores=scores, is_new=False):
                self.spool.empty()
                self.store.write_scores(scores)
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
        checkpoint = following.checkpoint
        checkpoint.scores = self._holdout_scores(checkpoint)
        if self._job.privacy.is_differential and not checkpoint.scores.columns:
            length = lengths(self._packing, None, read_chunks(self.store.path(checkpoint.model)))
            initial, count = self._state.metrics.lengths["trainable"], self._packing.parameters
            checkpoint.doubt = noise_doubt(length["trainable"], initial, count)
        return following

    def _spooled(self, updates: actions.Spooled) -> Updates:
        number, shares = updates.number, updates.shares.items()
        spooled = [Contribution(self.spool.path(number, index), share) for index, share in shares]
        head = self.store.path(self._state.model.head.blob)
        return Updates(self._packing, head, spooled, updates.residue)

    def _publish(self, action: actions.Publish) -> None:
        self.spool.empty()
        self.store.publish(self._state, action.checkpoint, action.scores)
        if self.host and self.host.saves:
            path, blob = self.store.path, self._state.model.personal
            personal = path(blob) if blob else None
            self.host.save(path(action.checkpoint.model), personal, self.store.folder.saved)

    def _commit(self) -> None:
        held = self._state.site_blobs(anchored=self.keeps_anchors) if self._is_simulated else ()
        self.store.commit(self._state, held)

    def _score_again(self) -> None:
        """Score the initial model on the holdout data, and any other if `scores` has changed."""
        model = self._state.model
        if not self._state.round:
            model.head.scores = self._holdout_scores(model.head)
        for each in filter(None, (model.head, model.best, model.confirmed)):
            pool = each.scores.pools.get("holdout")
            if each.scores.of("holdout") and (pool.names if pool else []) != self._job.scores:
                model.set_scores(each, each.scores.with_holdout(self._holdout_scores(each)))

    def _holdout_scores(self, checkpoint: Checkpoint) -> Scores:
        if not (self.host and self.host.holdout is not None):
            return Scores()
        grid: bytes | None = b""
        for _ in range(PASSES):
            if grid is None:
                break
            found = self.host.score(self.store.path(checkpoint.model), checkpoint.round, grid)
            pool, grid = (
                self._pooling.of_total(found.tally, (), grid) if found.tally else (None, None)
            )
        return Scores.of_holdout(found.means, pool)
