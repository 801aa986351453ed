"""Opens a run, and carries out the actions of its state machine on the disk."""

from collections.abc import Iterable
from pathlib import Path

from fedstride.common.job.schema import Job
from fedstride.common.storage.blobs import Blob, Bytes
from fedstride.common.training.devices import DeviceChoice
from fedstride.common.training.loading import import_algorithm
from fedstride.common.training.task import overrides
from fedstride.coordinator.aggregation.aggregator import Contribution, Updates
from fedstride.coordinator.aggregation.next_global import GlobalUpdater
from fedstride.coordinator.aggregation.noised import NoisedMean
from fedstride.coordinator.aggregation.registry import aggregator_for
from fedstride.coordinator.aggregation.spool import Spool
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.run import actions
from fedstride.coordinator.run.opening import initial_model, open_state, refuse_blindness
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.scores import Scores
from fedstride.coordinator.run.state import Checkpoint
from fedstride.coordinator.run.store import RunStore
from fedstride.coordinator.run.task_host import Holdout, Saver


class Executor:
    def __init__(
        self, job: Job, files: Path, folder: CoordinatorFolder, device: DeviceChoice
    ) -> None:
        """`files` is where the job's files are."""
        self._is_simulated = folder.simulated.exists()
        task, weights = initial_model(job, files)
        import_algorithm(job.algorithm.name, files)
        store = self.store = RunStore(folder)
        state, manifest = open_state(store, job, weights), weights.manifest
        self._job, self._state, self._packing = job, state, manifest.moving
        self.updater = GlobalUpdater(job, store, state, manifest.moving)
        self.spool = Spool(store, state, manifest.moving, job)
        self._holdout = None if task is None else Holdout.of(task, weights, job, device)
        refuse_blindness(job, state, manifest, has_holdout=bool(self._holdout))
        self._saver = Saver(task, weights, store) if task and overrides(task, "save") else None
        if not state.round:
            self._score(state.model.head)
        has_tests = task is None or overrides(task, "test_data")  # any script may score
        assignments = Assignments(job, state, manifest, self.spool.update_size, has_tests=has_tests)
        self.run = Run(job, state, assignments, is_simulated=self._is_simulated)
        self.run.selection.latest = next(reversed(state.metrics.history.new_rounds), None)
        self._commit()

    def perform(self, action: actions.DiskAction) -> object:
        """Returns the outcome that the run expects."""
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
        if isinstance(source := action.updates, Blob):
            mean, paths = (
                (span.read(self.store.path(source)) for span in self._packing.blocks),
                None,
            )
        else:
            aggregator = aggregator_for(self._job, self._spooled(source))
            mean, paths = (
                aggregator.blocks(),
                aggregator.paths if aggregator.shows_updates else None,
            )
        try:
            following = self.updater.next_global(action.closing, mean, paths)
        except actions.Diverged as alarm:
            return alarm
        self._score(following.checkpoint)
        return following

    def _spooled(self, updates: actions.Spooled) -> Updates:
        number, shares = updates.number, updates.shares.items()
        spooled = [Contribution(self.spool.path(number, index), share) for index, share in shares]
        start = self.store.path(self._state.model.head.blob)
        return Updates(self._packing, start, spooled, updates.residue)

    def _publish(self, action: actions.Publish) -> None:
        self.spool.empty()
        self.store.publish(self._state, action.checkpoint, action.scores)
        if self._saver:
            self._saver.save(action.checkpoint.model)

    def _commit(self) -> None:
        held = self._state.members.blobs(anchored=self.updater.anchored)
        self.store.commit(self._state, held if self._is_simulated else ())

    def _score(self, checkpoint: Checkpoint) -> None:
        model = self.store.path(checkpoint.model)
        values = self._holdout.score(model, checkpoint.round) if self._holdout else {}
        checkpoint.scores = Scores.of_holdout(values)
