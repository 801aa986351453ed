"""A worker's record of the secure sums that it has helped to open."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedstride.common import files, state
from fedstride.common.blobs import Blob
from fedstride.common.masks import OPENED
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.masking import Unsafe
from fedstride.worker.outbox import Parcel

_SIZE = 16  # bytes of a subject's hash, and then of its survivors'


class Openings:
    """Two sums over different workers would differ by someone's update, so none is opened twice."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def check(self, subjects: Iterable[str], survivors: set[int]) -> None:
        """Raises if one of the `subjects` was opened over other survivors."""
        records, value = self._read(), _hash(str(sorted(survivors)))
        if any(key in records and key + value not in records for key in map(_hash, subjects)):
            raise Unsafe(OPENED)

    def record(self, subjects: Sequence[str], survivors: set[int]) -> None:
        """`check`, and then note the opening durably."""
        self.check(subjects, survivors)
        records, value = self._read(), _hash(str(sorted(survivors)))
        with files.open_private(self._path, "ab") as file:
            file.truncate(len(records))
            file.writelines(key + value for key in map(_hash, subjects) if key not in records)
            file.flush()
            os.fsync(file.fileno())
        if not records:
            files.sync(self._path.parent)
        state.remember(self._path, self._path.read_bytes())

    def is_of_another_run(self, ticket: pb.Ticket, start: Path, parcel: Parcel) -> bool:
        """Whether this very update was in a sum that only other runs have opened."""
        *_, in_run, anywhere = map(_hash, subjects_of(ticket, start, parcel))
        return anywhere in (records := self._read()) and in_run not in records

    def _read(self) -> bytes:
        state.refuse_loss(self._path)
        records = self._path.read_bytes() if self._path.exists() else b""
        return records[: len(records) // (2 * _SIZE) * (2 * _SIZE)]  # a crash may tear the last


def subjects_of(ticket: pb.Ticket, start: Path, parcel: Parcel) -> list[str]:
    """What a sum opens: the round; its global, to which a rollback could return; and the update."""
    run, beginning = ticket.run, f"{ticket.round} {start.name}"
    update = f"{beginning} {Blob.of(parcel.tensors).digest}"
    round_ = f"{run} {ticket.lineage} {ticket.round}"
    return [round_, f"{run} {beginning}", f"{run} {update}", update]


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:_SIZE]
