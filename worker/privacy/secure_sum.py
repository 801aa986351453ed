"""Takes a worker's update through a secure sum, and records the sums that it helps to open."""

import copy
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedstride.common.privacy.masks import OPENED
from fedstride.common.storage import files, folder
from fedstride.common.storage.blobs import Blob, Bytes
from fedstride.common.tensors.deltas import shares
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.privacy.masking import Masker, Unsafe
from fedstride.worker.rpc.transfers import Upload
from fedstride.worker.storage.outbox import Payload
from fedstride.worker.training.session import Session

_SIZE = 16  # bytes of a subject's hash, and then of its survivors'


class OpenedSums:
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


class MaskedUpdate:
    def __init__(self, payload: Payload, start: Path, session: Session) -> None:
        assert session.fixed_point
        self.round_id = copy.copy(payload.update.round_id)
        self._payload, self._start, self._index = payload, start, session.run_info.site.index
        self._fixed = session.fixed_point
        self._subjects = subjects_of(self.round_id, start, payload)
        self._masker = Masker(self._index, payload.update.examples)

    @property
    def is_used(self) -> bool:
        """Its keys have been shared, so they serve no other attempt."""
        return self._masker.peers is not None

    def announcement(self) -> Payload:
        """The update's report, with public keys in place of its tensors."""
        update = pb.Update(keys=self._masker.keys)
        update.MergeFrom(self._payload.update)
        return Payload(update, [])

    def can_answer(self, question: pb.SecureSumRequest) -> bool:
        """Not if it is for keys that an earlier process announced."""
        is_listed = any(peer.keys == self._masker.keys for peer in question.peers.peers)
        return question.round_id == self.round_id and (is_listed or self.is_used)

    def answer(self, question: pb.SecureSumRequest, openings: OpenedSums) -> Upload:
        reply, tensors = pb.SecureSumAnswer(round_id=self.round_id, phase=question.phase), None
        try:
            if question.phase == pb.SHARE:
                reply.shares.CopyFrom(self._masker.share(question.peers))
            elif question.phase == pb.MASK:
                # Once it is sent, the others can open the sum without this worker's consent.
                openings.check(self._subjects, set(question.inbox.shares))
                hiding, update = self._masker.masks(question.inbox), self._payload.tensors
                reply.shares.SetInParent()
                tensors = _Regenerated(
                    partial(self._fixed.encode, self._start, update, self._share(), hiding)
                )
            else:
                revealed = self._masker.reveal(set(question.survivors))
                openings.record(self._subjects, set(question.survivors))
                reply.shares.CopyFrom(revealed)
        except Unsafe as refusal:
            reply.refusal = str(refusal)
        return Upload(pb.UploadPart(secure_sum_answer=reply), tensors or ())

    def _share(self) -> float:
        assert self._masker.peers is not None
        examples = {peer.index: peer.examples for peer in self._masker.peers.peers}
        return shares(examples)[self._index]


@dataclass(frozen=True)
class _Regenerated:
    """Bytes that are made a block at a time as they are sent, and anew if they are sent again."""

    make: Callable[[], Iterator[Bytes]]

    def __iter__(self) -> Iterator[Bytes]:
        return self.make()
