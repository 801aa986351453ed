"""A worker's record of the secure sums that it has helped to open."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedstride.common.privacy.masks import OPENED
from fedstride.common.storage import files, folder
from fedstride.common.storage.blobs import Blob
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.privacy.masking import Unsafe
from fedstride.worker.storage.outbox import Payload

_SIZE = 16  # bytes of a subject's hash, and then of its survivors'


class OpenedSums:
    """Lets no sum be opened twice, since two over different workers would differ by an update."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def check(self, subjects: Iterable[str], survivors: set[int], signers: bytes = b"") -> None:
        """Raises if one of the `subjects` was opened over other survivors."""
        records, value = self._read(), _hash(f"{sorted(survivors)}{signers.hex()}")
        if any(key in records and key + value not in records for key in map(_hash, subjects)):
            raise Unsafe(OPENED)

    def record(self, subjects: Sequence[str], survivors: set[int], signers: bytes = b"") -> None:
        """`check`, and then note the opening durably."""
        self.check(subjects, survivors, signers)
        records, value = self._read(), _hash(f"{sorted(survivors)}{signers.hex()}")
        with files.open_private(self._path, "ab") as file:
            file.truncate(len(records))
            file.writelines(key + value for key in map(_hash, subjects) if key not in records)
            file.flush()
            os.fsync(file.fileno())
        if not records:
            files.sync(self._path.parent)
        folder.remember(self._path, self._path.read_bytes())

    def is_of_another_run(self, round_id: pb.RoundId, start: Path, payload: Payload) -> bool:
        """Whether this very update was in a sum that only other runs have opened."""
        *_, in_run, anywhere = map(_hash, subjects_of(round_id, start, payload))
        return anywhere in (records := self._read()) and in_run not in records

    def _read(self) -> bytes:
        folder.refuse_loss(self._path)
        records = self._path.read_bytes() if self._path.exists() else b""
        return records[: len(records) // (2 * _SIZE) * (2 * _SIZE)]  # a crash may tear the last


def subjects_of(round_id: pb.RoundId, start: Path, payload: Payload) -> list[str]:
    """What a sum opens: the round; its global, to which a rollback could return; and the update."""
    run, beginning = round_id.run, f"{round_id.round} {start.name}"
    update = f"{beginning} {Blob.of(payload.tensors).digest}"
    round_ = f"{run} {round_id.lineage} {round_id.round}"
    return [round_, f"{run} {beginning}", f"{run} {update}", update]


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:_SIZE]
