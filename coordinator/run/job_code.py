"""All of a run's work that executes its user's code: the task's, and an algorithm's.

Its arguments and results can be pickled, so a standing coordinator gives it a process of its own.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedstride.common import limits
from fedstride.common.algorithm import GlobalRound
from fedstride.common.job.bundle import Bundle
from fedstride.common.job.schema import Job
from fedstride.common.job.source import code_of
from fedstride.common.loading import import_algorithm
from fedstride.common.storage.blobs import Blob, Bytes, read_chunks
from fedstride.common.tensors.deltas import lengths
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.safetensors_file import WeightsFile
from fedstride.common.tensors.sums import Sums
from fedstride.coordinator.aggregation.aggregator import Updates
from fedstride.coordinator.aggregation.next_global import GlobalUpdater, aggregator_for
from fedstride.coordinator.aggregation.pooling import Pooling
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run import resume, start
from fedstride.coordinator.run.actions import Diverged, Measure, Measured, NextGlobal
from fedstride.coordinator.run.scores import PASSES, Scores
from fedstride.coordinator.run.site_budget import noise_doubt
from fedstride.coordinator.run.state import AlgorithmState, Checkpoint, ModelState, RunState
from fedstride.coordinator.run.store import RunStore


class Opened(NamedTuple):
    """A run that has been started or resumed, and what its code turned out to need."""

    state: RunState
    manifest: Manifest
    sums: Sums
    keeps_memory: bool
    has_tests: bool
    has_own_scores: bool
    saves: bool


class JobCode:
    def __init__(
        self, job: Job, files: Path, folder: CoordinatorFolder, device: str, threads: int | None
    ) -> None:
        """`files` is where the job's files are. Nothing is imported before `open`."""
        self._job, self._files, self._folder = job, files, folder
        self._device, self._threads = device, threads

    def open(self) -> Opened:
        job, store = self._job, RunStore(self._folder)
        code = code_of(job.task, job.algorithm.name, self._files) if job.task else None
        bundle = self._bundle() if job.task else []
        host, weights = start.initial_model(job, self._files, self._device, self._threads)
        import_algorithm(job.algorithm.name, self._files)
        state, manifest = start.open_state(store, job, weights), weights.manifest
        if code:
            resume.adopt_code(state, code, store.put(bundle) if bundle else None)
        self._store, self._state, self._packing = store, state, manifest.moving
        guesses = isinstance(weights, WeightsFile) and weights.guesses_roles
        updater = GlobalUpdater(job, store, state, manifest.moving, guesses_roles=guesses)
        if host:
            host.open(state.model.frozen, store.path(state.model.frozen))
        has_holdout = host is not None and host.holdout is not None
        has_tests = host is None or host.has_tests  # any script may score
        start.require_holdout(job, state, manifest, has_holdout=has_holdout)
        start.require_scored_data(job, has_tests=has_tests, has_holdout=has_holdout)
        own_scores, saves = (host.own_scores, host.saves) if host else (None, False)
        self._updater, self._host = (
            updater,
            host if has_holdout or saves else None,
        )  # or it is freed
        self._pooling = Pooling(job.scores, own_scores, job.privacy.secure_aggregation)
        self._score_again()
        needs = updater.sums, updater.keeps_memory, has_tests, own_scores is not None, saves
        return Opened(state, manifest, *needs)

    def aggregate(
        self, source: Updates | Blob, closing: GlobalRound, now: tuple[ModelState, AlgorithmState]
    ) -> NextGlobal | Diverged:
        """The next global, from these updates or from a mean that is stored already."""
        self._state.model, self._state.algorithm = now
        mean: Iterable[Bytes]
        if isinstance(source, Blob):
            mean = (span.read(self._store.path(source)) for span in self._packing.blocks)
            paths = None
        else:
            aggregator, sums = aggregator_for(self._job, source), self._updater.sums
            mean = aggregator.blocks()
            paths = aggregator.paths if aggregator.shows_updates else None
            if sums.size:
                closing = replace(closing, sums=sums.named(aggregator.add_sums(sums)))
        try:
            following = self._updater.next_global(closing, mean, paths)
        except Diverged as alarm:
            return alarm
        checkpoint = following.checkpoint
        checkpoint.scores = self._holdout_scores(checkpoint)
        if self._job.privacy.is_differential and not checkpoint.scores.columns:
            length = lengths(self._packing, None, read_chunks(self._store.path(checkpoint.model)))
            initial, count = self._state.metrics.lengths["trainable"], self._packing.parameters
            checkpoint.doubt = noise_doubt(length["trainable"], initial, count)
        return following

    def measure(self, action: Measure, masked: Sequence[Path]) -> Measured | None:
        return self._pooling.of_sites(action, masked)

    def save(self, model: Path, personal: Path | None, folder: Path) -> None:
        assert self._host
        self._host.save(model, personal, folder)

    def _bundle(self) -> list[Bytes]:
        """The bytes of the job's source, or none if a site could not be sent it."""
        with suppress(ValueError):
            bundle = Bundle.of(self._job.task, self._job.algorithm.name, self._files)
            if len(content := bundle.model_dump_json().encode()) <= limits.BUNDLE_BYTES:
                return [content]
        return []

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
        if not (self._host and self._host.holdout is not None):
            return Scores()
        grid, pool = b"", None
        for _ in range(PASSES):
            found = self._host.score(self._store.path(checkpoint.model), checkpoint.round, grid)
            if not found.tally:
                break
            pool, finer = self._pooling.of_total(found.tally, (), grid)
            if not (grid := finer or b""):
                break
        return Scores.of_holdout(found.means, pool)
