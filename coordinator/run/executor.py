"""Puts a folder's run together, and carries out its state machine's actions on the disk."""

from collections.abc import Callable, Iterable
from pathlib import Path

from fedstride.common.storage.blobs import Blob, read_chunks
from fedstride.coordinator.aggregation.aggregator import Contribution, Origin, Updates
from fedstride.coordinator.aggregation.private import NoisedMean
from fedstride.coordinator.aggregation.spool import Spool
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.run import actions
from fedstride.coordinator.run.analysis import AnalysisRun
from fedstride.coordinator.run.asynchronous import AsynchronousRun
from fedstride.coordinator.run.job_code import JobCode
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.store import RunStore


class Executor:
    def __init__(
        self,
        folder: CoordinatorFolder,
        code: JobCode,
        *,
        name: str = "",
        keeps_anchors: bool = False,
    ) -> None:
        """Simulated sites need their anchors kept here."""
        self._is_simulated, self.keeps_anchors = folder.simulated.exists(), keeps_anchors
        self.also_kept: Callable[[], Iterable[Blob]] = tuple
        """The state that simulated sites have saved, while their updates are on their way."""
        opened, self.code, self.store = code.open(), code, RunStore(folder)
        state, self._packing, self.saves = opened.state, opened.manifest.moving, opened.saves
        self._job, self._state, self._name = (job := opened.job), state, name
        self.spool = Spool(self.store, state, self._packing, job, opened.sums)
        assignments = Assignments(
            job,
            state,
            opened.manifest,
            self.spool.update_size,
            has_tests=opened.has_tests,
            sums=opened.sums,
            keeps_memory=opened.keeps_memory,
            has_own_scores=opened.has_own_scores,
            name=name,
            findings=opened.findings,
            sent=opened.sent,
            is_fitted=bool(opened.fit_summary),
        )
        kind = (
            AnalysisRun
            if opened.findings == b""
            else AsynchronousRun
            if job.workers.buffer
            else Run
        )
        self.run = kind(job, state, assignments, is_simulated=self._is_simulated)
        self.run.early_end = opened.fit_summary
        self.run.selection.latest = next(reversed(state.metrics.history.new_rounds), None)
        self._commit()

    def next_stage(self) -> Executor:
        folder = self.store.folder
        return Executor(folder, self.code, name=self._name, keeps_anchors=self.keeps_anchors)

    def perform(self, action: actions.DiskAction) -> object:
        """Carries out the action, and returns the outcome that the run expects."""
        match action:
            case actions.Commit(is_between_rounds=True):
                self._commit()
                if not self._job.workers.buffer:  # or else other updates are on their way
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
            case actions.Aggregate(source, closing):
                given = source if isinstance(source, Blob) else self._updates(source)
                now = self._state.model, self._state.algorithm
                return self.code.aggregate(given, closing, now)
            case actions.Measure():
                return self.code.measure(action, self._masked(action))
            case actions.Analyse(answers):
                return self.code.analyse(answers, self._masked(answers) if answers else [])
            case actions.CountRounds(last):
                return self.store.counted_rounds(last)
            case actions.KeepModel(number, index):
                blob = self.store.put(read_chunks(path := self.spool.path(number, index)))
                path.unlink()
                return blob
            case actions.Publish(scores=scores, is_new=False):
                self.spool.empty()
                self.store.write_scores(scores)
            case actions.Publish():
                self._publish(action)
        return None

    def _masked(self, tallies: actions.Measure) -> list[Path]:
        return [self.spool.path(tallies.number, index) for index in tallies.masked]

    def _updates(self, source: actions.Spooled | actions.Stale) -> Updates:
        if isinstance(source, actions.Spooled):
            return self._spooled(source)
        path, arrays = self.store.path, self._state.algorithm.arrays
        held = [Contribution(path(x.blob), share) for x, share in zip(*source, strict=True)]
        origins = [
            Origin(path(each.turn.start), each.turn.arrays == arrays) for each in source.held
        ]
        return Updates(self._packing, path(self._state.model.head.blob), held, origins=origins)

    def _spooled(self, updates: actions.Spooled) -> Updates:
        number, shares = updates.number, updates.shares.items()
        spooled = [Contribution(self.spool.path(number, index), share) for index, share in shares]
        head = self.store.path(self._state.model.head.blob)
        return Updates(self._packing, head, spooled, updates.residue)

    def _publish(self, action: actions.Publish) -> None:
        self.spool.empty()
        self.store.publish(self._state, action.checkpoint, action.scores)
        if self.saves:
            path, blob = self.store.path, self._state.model.personal
            personal = path(blob) if blob else None
            self.code.save(path(action.checkpoint.model), personal, self.store.folder.saved)

    def _commit(self) -> None:
        if self._is_simulated:
            kept = [*self._state.site_blobs(anchored=self.keeps_anchors), *self.also_kept()]
        else:
            kept = [*self.run.scheduler.assignments.kept_anchors()]
        self.store.commit(self._state, kept)
