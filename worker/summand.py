"""A worker's update on its way into a secure sum, and its record of the sums it helped to open."""

import copy
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedstride.common import files
from fedstride.common.blobs import Blob, Bytes
from fedstride.common.moves import shares
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.engagement import Engagement
from fedstride.worker.masking import Masker, Unsafe
from fedstride.worker.outbox import Parcel


class Openings:
    """Two sums over different workers would differ by someone's update, so none is opened twice."""

    _SIZE = 16

    def __init__(self, path: Path) -> None:
        self._path = path

    def record(self, subjects: Iterable[str], survivors: set[int]) -> None:
        """Durably; or raises, if one of the `subjects` was opened over other survivors."""
        keys, value, size = (
            map(self._hash, subjects),
            self._hash(str(sorted(survivors))),
            self._SIZE,
        )
        with files.open_private(self._path, "a+b") as file:
            file.truncate(file.tell() // (2 * size) * (2 * size))  # a crash may have torn the last
            file.seek(0)
            records = file.read()
            for key in keys:
                if (at := records.find(key)) < 0:
                    file.write(key + value)
                elif records[at + size : at + 2 * size] != value:
                    raise Unsafe("it has helped to open this round's sum over other workers")
            file.flush()
            os.fsync(file.fileno())
        if not records:
            files.sync(self._path.parent)

    def _hash(self, text: str) -> bytes:
        return hashlib.sha256(text.encode()).digest()[: self._SIZE]


class Summand:
    def __init__(self, parcel: Parcel, start: Path, engagement: Engagement) -> None:
        assert engagement.fixed_point
        self.ticket = copy.copy(parcel.update.ticket)
        self._parcel, self._start, self._index = parcel, start, engagement.welcome.site.index
        self._fixed, self._max_share = engagement.fixed_point, engagement.recipe.algorithm.max_share
        self._masker = Masker(self._index, parcel.update.examples)

    @property
    def is_used(self) -> bool:
        """Its keys have been shared, so they serve no other attempt."""
        return self._masker.peers is not None

    def announcement(self) -> Parcel:
        """The update's report, with public keys in place of its tensors."""
        update = pb.Update(keys=self._masker.keys)
        update.MergeFrom(self._parcel.update)
        return Parcel(update, [])

    def can_answer(self, question: pb.Summing) -> bool:
        """Not if it is for keys that an earlier process announced."""
        is_listed = any(peer.keys == self._masker.keys for peer in question.peers.peers)
        return question.ticket == self.ticket and (is_listed or self.is_used)

    def answer(self, question: pb.Summing, openings: Openings) -> Parcel:
        reply, tensors = pb.Update(ticket=self.ticket, phase=question.phase), None
        try:
            if question.phase == pb.SHARE:
                reply.shares.CopyFrom(self._masker.share(question.peers))
            elif question.phase == pb.MASK:
                hiding, update = self._masker.masks(question.inbox), self._parcel.tensors
                tensors = _Afresh(
                    partial(self._fixed.encode, self._start, update, self._share(), hiding)
                )
            else:
                revealed = self._masker.reveal(set(question.survivors))
                openings.record(self._subjects(), set(question.survivors))
                reply.shares.CopyFrom(revealed)
        except Unsafe as refusal:
            reply.defect = str(refusal)
        return Parcel(reply, tensors or [])

    def _share(self) -> float:
        assert self._masker.peers is not None
        examples = {peer.index: peer.examples for peer in self._masker.peers.peers}
        return shares(examples, self._max_share)[self._index]

    def _subjects(self) -> list[str]:
        """The round; and the update itself, which a rollback or a new run could ask for again."""
        ticket, digest = self.ticket, Blob.of(self._parcel.tensors).digest
        return [f"{ticket.run} {ticket.lineage} {ticket.round}", f"{ticket.round} {digest}"]


@dataclass(frozen=True)
class _Afresh:
    """Bytes that are made a block at a time as they are sent, and anew if they are sent again."""

    make: Callable[[], Iterator[Bytes]]

    def __iter__(self) -> Iterator[Bytes]:
        return self.make()
