"""All of a run's work that executes its user's code: the task's, and an algorithm's.

Its arguments and results can be pickled, so a coordinator can give it a process of its own.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedstride.common import limits
from fedstride.common.algorithm import GlobalRound
from fedstride.common.errors import FedstrideError
from fedstride.common.job.bundle import Bundle
from fedstride.common.job.schema import BUILT_IN, Job
from fedstride.common.job.source import code_of
from fedstride.common.loading import import_algorithm
from fedstride.common.storage.blobs import Blob, Bytes, read_chunks
from fedstride.common.tensors.deltas import lengths
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.safetensors_file import WeightsFile
from fedstride.common.tensors.sums import NO_SUMS, Sums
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

if TYPE_CHECKING:  # these import torch, which a job with no task must not
    from fedstride.coordinator.run.analyser import Analyser
    from fedstride.coordinator.run.task_host import TaskHost


class Opened(NamedTuple):
    """A run that has been started or resumed, and what its code turned out to need."""

    job: Job
    """With the task's defaults."""
    sent: Job
    state: RunState
    manifest: Manifest
    sums: Sums = NO_SUMS
    keeps_memory: bool = False
    has_tests: bool = True
    has_own_scores: bool = False
    saves: bool = False
    findings: bytes | None = None
    """Empty while the data is being described, and None if it never is."""
    fit_summary: str = ""
    """Set if the analysis has fitted the model, so that no round trains it."""
    needs_code: bool = True
    """Whether any of the user's code runs between the start and `save`."""
    guesses_roles: bool = False


class JobCode:
    def __init__(
        self, job: Job, files: Path, folder: CoordinatorFolder, device: str, threads: int | None
    ) -> None:
        """`files` is where the job's files are. Nothing is imported before `open`."""
        self._given, self._files, self._folder = job, files, folder
        self._analyser: Analyser | None = None
        self._host: TaskHost | None = None
        self._device, self._threads = device, threads

    def open(self) -> Opened:
        """Open the job's first stage or, once its analysis has ended, its training."""
        job, store, analyser = self._given, RunStore(self._folder), self._analyser
        code = code_of(job.task, job.algorithm.name, self._files) if job.task else None
        bundle = self._bundle() if job.task else []
        found = analyser.findings if analyser else None
        findings = found.pack() if found else None
        if job.task and not found:
            findings = start.stored_findings(store, job, self._files)
        self._basis = Blob.of(
            [repr((code and (code.digest, code.algorithm), job.options)).encode()]
        ).digest
        host = self._task_host(findings or b"") if job.task else None
        import_algorithm(job.algorithm.name, self._files)
        if host and host.is_described and not findings:
            opened = self._open_analysis(store, host, has_begun=findings is not None)
        else:
            opened = self._open_training(store, host, findings or None)
        if code:
            resume.adopt_code(opened.state, code, store.put(bundle) if bundle else None)
        return opened

    def take_over(self, opened: Opened) -> None:
        """Get ready for the rounds of a run that is open, with no task."""
        job, state, packing = opened.job, opened.state, opened.manifest.moving
        self._job, self._state, self._packing = job, state, packing
        self._store, guesses = RunStore(self._folder), opened.guesses_roles
        self._updater = GlobalUpdater(job, self._store, state, packing, guesses_roles=guesses)
        self._pooling = Pooling(job.scores, None, job.privacy.secure_aggregation)

    def open_to_save(self, opened: Opened) -> None:
        """Build the task again, for a run that another process opened."""
        host = self._host = self._task_host(opened.findings or b"")
        host.build_model()
        manifest = start.initial_weights(host.job, self._files, host).manifest
        if difference := manifest.difference(opened.manifest, "now", "in the run"):
            raise FedstrideError(f"The task cannot save the model, since {difference}.")
        frozen = opened.state.model.frozen
        host.open(frozen, RunStore(self._folder).path(frozen))

    def analyse(self, answers: Measure | None, masked: Sequence[Path]) -> bytes | None:
        assert self._analyser
        return self._analyser.step(answers, masked)

    def _task_host(self, findings: bytes) -> TaskHost:
        from fedstride.coordinator.run.task_host import TaskHost

        return TaskHost(self._given, self._files, self._device, self._threads, findings)

    def _open_analysis(self, store: RunStore, host: TaskHost, *, has_begun: bool) -> Opened:
        from fedstride.coordinator.run.analyser import Analyser

        if has_begun:
            raise FedstrideError(
                f"This job describes the sites' data first, and the run in {self._folder.path} "
                "began without that. Use another --state folder for a new run."
            )
        self._analyser = Analyser(host, self._folder)
        self._state = start.open_analysis(store, host.job)
        return Opened(host.job, host.sent, self._state, start.NoWeights.manifest, findings=b"")

    def _open_training(
        self, store: RunStore, host: TaskHost | None, findings: bytes | None
    ) -> Opened:
        if host:
            host.build_model()
        job = host.job if host else self._given
        weights = start.initial_weights(job, self._files, host)
        state = start.open_state(store, job, weights, self._state if self._analyser else None)
        state.model.findings, manifest = (
            store.put([findings]) if findings else None,
            weights.manifest,
        )
        guesses = isinstance(weights, WeightsFile) and weights.guesses_roles
        self.take_over(opened := Opened(job, job, state, manifest, guesses_roles=guesses))
        if host:
            host.open(state.model.frozen, store.path(state.model.frozen))
        has_holdout = host is not None and host.holdout is not None
        has_tests = host is None or host.has_tests  # any script may score
        start.require_holdout(job, state, manifest, has_holdout=has_holdout)
        start.require_scored_data(job, has_tests=has_tests, has_holdout=has_holdout)
        own_scores, saves = (host.own_scores, host.saves) if host else (None, False)
        self._host = host if has_holdout or saves else None  # or it is freed
        self._pooling = self._pooling._replace(own_scores=own_scores)
        self._score_again()
        return opened._replace(
            sent=host.sent if host else job,
            needs_code=has_holdout or bool(own_scores) or job.algorithm.name not in BUILT_IN,
            sums=self._updater.sums,
            keeps_memory=self._updater.keeps_memory,
            has_tests=has_tests,
            has_own_scores=own_scores is not None,
            saves=saves,
            findings=findings,
            fit_summary=self._analyser.summary if self._analyser else "",
        )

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
            bundle = Bundle.of(self._given.task, self._given.algorithm.name, self._files)
            if len(content := bundle.model_dump_json().encode()) <= limits.BUNDLE_BYTES:
                return [content]
        return []

    def _score_again(self) -> None:
        """Score the initial model on the holdout data, and any other whose scores are stale."""
        model = self._state.model
        has_changed = model.adopt_basis(self._basis)
        if not self._state.round:
            model.head.scores = self._holdout_scores(model.head)
        in_use = filter(None, (model.head, model.best, model.confirmed))
        for each in model.kept() if has_changed else in_use:  # ruin is judged against them all
            pool = each.scores.pools.get("holdout")
            is_stale = has_changed or (pool.names if pool else []) != self._job.scores
            if is_stale and each.scores.of("holdout"):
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
