"""The run on disk. Replacing run.json is the one act that moves it forward."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from google.protobuf.message import DecodeError
from pydantic import BaseModel

from fedstride.common import files
from fedstride.common.blobs import Blob, Bytes, Draft, drafting, save
from fedstride.common.errors import FedstrideError
from fedstride.common.manifest import Manifest
from fedstride.coordinator.layout import CoordinatorState
from fedstride.coordinator.progress import Checkpoint, Progress
from fedstride.proto import federation_pb2 as pb


class RunStore:
    def __init__(self, state: CoordinatorState) -> None:
        self.state = state

    def path(self, blob: Blob) -> Path:
        return self.state.checkpoints / blob.digest

    def put(self, pieces: Iterable[Bytes]) -> Blob:
        return save(files.make_folder(self.state.checkpoints), pieces)

    def drafting(self) -> AbstractContextManager[Draft]:
        return drafting(self.state.checkpoints)

    def verified(self, blob: Blob, what: str) -> Path:
        if not blob.is_at(self.path(blob)):
            raise FedstrideError(
                f"{self.path(blob)}, {what}, is damaged or missing. Restore it from a backup, or "
                "go back to an earlier round with `fedstride rollback`."
            )
        return self.path(blob)

    def read_progress(self) -> Progress:
        if not self.state.progress.exists():
            raise FedstrideError(f"No run has started in {self.state.path}.")
        return files.read_record(self.state.progress, Progress)

    def read_manifest(self) -> Manifest:
        try:
            return Manifest.from_proto(pb.Manifest.FromString(self.state.manifest.read_bytes()))
        except DecodeError:
            raise FedstrideError(
                f"{self.state.manifest} is damaged. Restore it from a backup."
            ) from None

    def record(self, progress: Progress) -> None:
        """Make `progress` the truth, and remove nothing: a round under way needs its files."""
        files.write_record(self.state.progress, progress)

    def commit(self, progress: Progress, also_kept: Iterable[Blob] = ()) -> None:
        """Record it, then bring the other files into line with it."""
        self.record(progress)
        self._complete_metrics(progress)
        kept = (*progress.blobs(), *also_kept)
        files.keep_only(self.state.checkpoints, {blob.digest for blob in kept})

    def checkpoint(self, progress: Progress, which: str) -> Checkpoint:
        """`which` is a round's number, "best" or "last". A diverged one is not on offer."""
        sound = progress.sound_checkpoints()
        known = {str(checkpoint.round): checkpoint for checkpoint in sound}
        rounds = ", ".join(known)
        known |= {"best": progress.best, "last": sound[-1]}
        if which.lower() not in known:
            raise FedstrideError(
                f"There is no checkpoint of round {which}. Those kept are of rounds {rounds}; "
                f"the best is of round {progress.best.round}."
            )
        return known[which.lower()]

    def roll_back(self, progress: Progress, target: Checkpoint) -> None:
        for blob in (target.blob, target.model):
            self.verified(blob, f"the checkpoint of round {target.round}")
        self._complete_metrics(progress)
        files.remove_folder(self.state.saved)  # only the task can write it for the older round
        if target.round < progress.head.round:
            progress.unscored, progress.unscored_sites = None, {}
        progress.metrics_size = _size_through(self.state.metrics, target.round)
        progress.site_metrics_size = _size_through(self.state.site_metrics, target.round)
        progress.checkpoints = [each for each in progress.checkpoints if each.round <= target.round]
        progress.lineage += 1
        progress.dismissed, progress.steps = [], []
        progress.residual, progress.kept, progress.numbers = None, {}, {}
        progress.release, progress.survivors = None, []
        for member in progress.members.values():
            member.anchor = None
        self.commit(progress)

    def _complete_metrics(self, progress: Progress) -> None:
        progress.metrics_size = _complete(
            self.state.metrics, progress.metrics_size, progress.metrics_tail
        )
        progress.site_metrics_size = _complete(
            self.state.site_metrics, progress.site_metrics_size, progress.site_metrics_tail
        )
        progress.metrics_tail, progress.site_metrics_tail = [], []


def _complete(path: Path, size: int, lines: Sequence[BaseModel]) -> int:
    """Make the file its first `size` bytes and then these lines. Returns its new size."""
    tail = "".join(line.model_dump_json(exclude_defaults=True) + "\n" for line in lines).encode()
    with files.open_private(path, "a+b") as file:
        size = min(size, file.tell())  # its owner may have emptied it
        file.seek(size)
        if file.read(len(tail) + 1) != tail:
            file.truncate(size)
            file.write(tail)
            file.flush()
        os.fsync(file.fileno())
    return size + len(tail)


def _size_through(path: Path, number: int) -> int:
    with path.open("rb") as lines:
        return sum(len(line) for line in lines if json.loads(line)["round"] <= number)
