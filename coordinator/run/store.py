"""The run on disk. Replacing run.json is the one act that moves it forward."""

from collections.abc import Iterable
from pathlib import Path

from fedstride.common.analysis.questions import Findings
from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, Bytes, map_file, save
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.safetensors_file import write_parts
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run import recording
from fedstride.coordinator.run.metrics import FinalScores, HistoryFile, HistoryReader, Line
from fedstride.coordinator.run.migration import read_state
from fedstride.coordinator.run.state import Checkpoint, RunState
from fedstride.proto import federation_pb2 as pb


class RunStore:
    def __init__(self, folder: CoordinatorFolder) -> None:
        self.folder = folder
        self._rounds, self._sites = HistoryFile(folder.metrics), HistoryFile(folder.site_metrics)
        self._flushed: dict[Path, Blob] = {}
        """What each file that run.json names held when it was last flushed."""

    def path(self, blob: Blob) -> Path:
        return self.folder.checkpoints / blob.digest

    def put(self, pieces: Iterable[Bytes]) -> Blob:
        """Store a blob. It is flushed when `record` first names it."""
        return save(files.make_folder(self.folder.checkpoints), pieces, flush="later")

    def holds_a_run(self) -> bool:
        """Whether a run has begun. Raises if run.json is lost, so that no new run replaces it."""
        folder = self.folder
        if folder.progress.exists():
            return True
        # A first start leaves at most six blobs before it writes run.json.
        blobs = [path for path in folder.checkpoints.glob("*") if "-" not in path.name]
        if len(blobs) > 6 or any(map(Path.exists, (folder.metrics, folder.model))):
            raise FedstrideError(
                f"{folder.progress} is missing, and cannot be rebuilt. Restore it from a backup, "
                "or use another --state folder for a new run."
            )
        return False

    def read(self) -> RunState:
        if not self.holds_a_run():
            raise FedstrideError(f"No run has started in {self.folder.path}.")
        return read_state(self.folder)

    def read_manifest(self, state: RunState) -> Manifest:
        if not state.model.manifest.is_at(self.folder.manifest):
            raise FedstrideError(
                f"{self.folder.manifest} is damaged or missing. Running the job again rebuilds it."
            )
        return Manifest.from_proto(pb.Manifest.FromString(self.folder.manifest.read_bytes()))

    def verified(self, blob: Blob, what: str) -> Path:
        if not blob.is_at(self.path(blob)):
            raise FedstrideError(
                f"{self.path(blob)}, {what}, is damaged or missing. Restore it from a backup, or "
                "go back to a round that is whole with `fedstride rollback`."
            )
        return self.path(blob)

    def verify_checkpoint(self, checkpoint: Checkpoint) -> None:
        for blob in {checkpoint.blob, checkpoint.model}:
            self.verified(blob, f"the checkpoint of round {checkpoint.round}")

    def verify(self, state: RunState) -> None:
        """Check all that the next round, or the end of the run, will need."""
        model = state.model
        for checkpoint in filter(None, (model.head, model.best, model.confirmed)):
            self.verify_checkpoint(checkpoint)
        for what, blob in {
            "the frozen tensors": model.frozen,
            "the initial personal tensors": model.personal,
            "the residual of compression": model.residual,
            f"the noised mean of round {state.round + 1}": state.privacy.release,
            "the algorithm's arrays": state.algorithm.arrays,
            "the algorithm's kept arrays": state.algorithm.kept_arrays,
            **{f"the algorithm's {name}": blob for name, blob in state.algorithm.kept.items()},
        }.items():
            if blob:
                self.verified(blob, what)
        self._rounds.verify(state.metrics.history.rounds)
        self._sites.verify(state.metrics.history.sites)

    def record(self, state: RunState) -> None:
        """Flush the files that the state newly names, then write run.json. Removes nothing."""
        folder, history = self.folder, state.metrics.history
        named = {self.path(blob): blob for blob in state.blobs()}
        named |= {folder.metrics: history.rounds, folder.site_metrics: history.sites}
        new = [path for path, blob in named.items() if self._flushed.get(path) != blob]
        files.sync_together(filter(Path.exists, [*new, folder.checkpoints]))
        files.write_record(folder.progress, state)
        self._flushed = named

    def commit(self, state: RunState, also_kept: Iterable[Blob] = ()) -> None:
        """Write run.json, then bring the other files into line with it."""
        self.record(state)
        self._complete_history(state)
        kept = (*state.blobs(), *also_kept)
        files.keep_only(self.folder.checkpoints, {blob.digest for blob in kept})

    def checkpoint(self, state: RunState, which: str) -> Checkpoint:
        """Find a checkpoint by its round, or as "best" or "last". Diverged ones are left out."""
        sound, best = state.model.sound(), state.model.best_or_last()
        known = {str(checkpoint.round): checkpoint for checkpoint in sound}
        if not (found := (known | {"best": best, "last": sound[-1]}).get(which.lower())):
            raise FedstrideError(
                f"There is no checkpoint of round {which}. Those kept are of rounds "
                f"{', '.join(known)}; the best is of round {best.round}."
            )
        return found

    def export(self, state: RunState, checkpoint: Checkpoint, path: Path) -> None:
        """Write the checkpoint's model as a safetensors file."""
        manifest, model = self.read_manifest(state), state.model
        moving = self.verified(checkpoint.model, f"the checkpoint of round {checkpoint.round}")
        frozen = self.verified(model.frozen, "the frozen tensors")
        what = "the initial personal tensors"
        personal = self.verified(model.personal, what) if model.personal else None
        notes = Findings.metadata(self.findings(state))
        frozen_tensors = manifest.frozen.cut(map_file(frozen))
        write_parts(path, manifest, moving, personal, frozen_tensors, checkpoint.round, notes)

    def findings(self, state: RunState) -> bytes:
        blob = state.model.findings
        return self.verified(blob, "the description's findings").read_bytes() if blob else b""

    def publish(self, state: RunState, checkpoint: Checkpoint, scores: FinalScores) -> None:
        """Write model.safetensors and scores.json, so that no crash leaves another's scores."""
        self.folder.scores.unlink(missing_ok=True)
        self.export(state, checkpoint, self.folder.model)
        self.write_scores(scores)

    def write_scores(self, scores: FinalScores) -> None:
        content = scores.model_dump_json(indent=2, exclude_defaults=True) + "\n"
        files.write_file(self.folder.scores, content.encode())

    def counted_rounds(self, last: int) -> dict[str, list[int]]:
        """By site, the rounds up to `last` in which its update counted."""
        counted: dict[str, list[int]] = {}
        for line in HistoryReader(self.folder.metrics, Line):
            for name in line.workers if line.round <= last else ():
                counted.setdefault(name, []).append(line.round)
        return counted

    def roll_back(self, state: RunState, target: Checkpoint) -> None:
        """Abandon the later rounds, and whatever is damaged. Publishes the target."""
        model, history = state.model, state.metrics.history
        self.verify_checkpoint(target)
        self.read_manifest(state)
        history.rounds = self._rounds.through(history.rounds, target.round)
        history.sites = self._sites.through(history.sites, target.round)
        history.new_rounds = [each for each in history.new_rounds if each.round <= target.round]
        history.new_sites = [each for each in history.new_sites if each.round <= target.round]
        files.remove_folder(self.folder.saved)  # only the task can write it for the older round
        self.folder.status.unlink(missing_ok=True)
        model.checkpoints = [each for each in model.checkpoints if self._is_whole(each)]
        model.forget_ranks(lambda each: not self._is_whole(each))
        state.roll_back(target)
        self.commit(state, state.site_blobs(anchored=False))  # a simulation keeps them here
        model.published, model.published_after = recording.final_scores(state, target), target.round
        self.publish(state, target, model.published)
        self.record(state)

    def _is_whole(self, checkpoint: Checkpoint) -> bool:
        return all(blob.is_at(self.path(blob)) for blob in {checkpoint.blob, checkpoint.model})

    def _complete_history(self, state: RunState) -> None:
        history = state.metrics.history
        history.rounds = self._rounds.complete(history.rounds, history.new_rounds)
        history.sites = self._sites.complete(history.sites, history.new_sites)
        history.new_rounds, history.new_sites = [], []
