"""Takes a worker's update through a secure sum, and records the sums that it helps to open."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedstride.common.privacy import masks
from fedstride.common.privacy.masks import OPENED, Mask, weight
from fedstride.common.scoring.tally import Tally
from fedstride.common.storage import files, folder
from fedstride.common.storage.blobs import Blob, Bytes, map_file
from fedstride.common.tensors.deltas import lengths, shares
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.privacy.masking import Masker, Unsafe
from fedstride.worker.storage.outbox import Payload, Upload
from fedstride.worker.storage.store import GlobalStore
from fedstride.worker.training.session import Make, Work

_SIZE = 16  # bytes of a subject's hash, and then of its survivors'
_ROUNDING = 1e-3  # of a move's length: updates that are closer count as the same


class OpenedSums:
    """Lets no sum be opened twice, since two over different workers would differ by an update."""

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


class Masking:
    """The two update filters of secure aggregation, and the answers to its later phases."""

    def __init__(self, store: GlobalStore, openings: OpenedSums) -> None:
        self._store, self._openings = store, openings
        self._masked: MaskedUpdate | None = None

    def reseed(self, work: Work, make: Make) -> Payload:
        """Train again by other draws if another run opened this update, so it can join any sum."""
        opened, round_id, start = make(), work.assignment.round_id, work.inputs.start
        if not self._openings.is_of_another_run(round_id, start, opened):
            return opened
        first = self._store.find(work.save(opened.tensors))
        assert first
        opened = Payload(opened.update, [map_file(first)])
        again = work.session.train(work, f"{round_id.run} {work.session.run_info.site.index}")
        if not again.tensors:
            return again
        apart = lengths(work.session.packing, first, again.tensors)["trainable"]
        return again if apart > _ROUNDING * work.length(opened) else opened

    def announce(self, work: Work, make: Make) -> Payload:
        """Hold the tensors or the tally back, and report public keys in their place."""
        masked, round_id = self._masked, work.assignment.round_id
        if not masked or masked.is_used or masked.round_id != round_id:
            self.forget()
            payload = make()
            if work.assignment.train:  # no tally may leave beside an update, where nothing masks it
                payload.update.ClearField("tally")
            if not (payload.tensors or payload.update.tally.layout):
                return payload
            start = self._store.path(Blob.from_proto(work.assignment.start))
            masked = self._masked = MaskedUpdate(payload, start, work)
        return masked.announcement()

    def answer(self, question: pb.SecureSumRequest) -> Upload:
        if self._masked and self._masked.can_answer(question):
            return self._masked.answer(question, self._openings)
        lost = pb.SecureSumAnswer(round_id=question.round_id, phase=question.phase, restarted=True)
        return Upload(pb.UploadPart(secure_sum_answer=lost))

    def forget(self) -> None:
        self._masked = None


class MaskedUpdate:
    """One update or tally, with the secrets of one attempt at its sum."""

    def __init__(self, payload: Payload, start: Path, work: Work) -> None:
        session, self.round_id = work.session, work.assignment.round_id
        assert session.fixed_point
        self._report, self._index = payload.update, session.run_info.site.index
        self._encode: Callable[[float, Sequence[Mask]], Iterator[Bytes]]
        if payload.tensors:
            encode = session.fixed_point.encode
            self._encode = partial(encode, start, payload.tensors, sums=work.sums)
            self._subjects = subjects_of(self.round_id, start, payload)
        else:
            self._encode = partial(_masked_tally, payload.update.tally)
            # Whatever the bins, since finer ones add up to coarser ones.
            model = f"{start.name} {work.assignment.personal.digest}"
            self._subjects = [f"{self.round_id.run} tally {model}"]
        self._masker = Masker(self._index, weight(payload.update))

    @property
    def is_used(self) -> bool:
        """Whether its keys have been shared, so that they serve no other attempt."""
        return self._masker.peers is not None

    def announcement(self) -> Payload:
        update = pb.Update(keys=self._masker.keys)
        update.MergeFrom(self._report)
        if update.tally.words:
            update.tally.ClearField("words")
        return Payload(update, [])

    def can_answer(self, question: pb.SecureSumRequest) -> bool:
        """Whether the question is for these keys, and not those of an earlier process."""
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
                own_masks = self._masker.masks(question.inbox)
                reply.shares.SetInParent()
                tensors = _Regenerated(partial(self._encode, self._share(), own_masks))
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


def _masked_tally(tally: pb.Tally, _: float, own_masks: Sequence[Mask]) -> Iterator[Bytes]:
    words = Tally.unpack(tally.layout, tally.words).words.astype("u8")
    masks.apply(own_masks, 0, words)
    yield words.view("u1").data


@dataclass(frozen=True)
class _Regenerated:
    """Bytes that are made a block at a time as they are sent, and anew if they are sent again."""

    make: Callable[[], Iterator[Bytes]]

    def __iter__(self) -> Iterator[Bytes]:
        return self.make()
