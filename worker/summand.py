"""A worker's update on its way into a secure sum."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedstride.common.blobs import Bytes
from fedstride.common.moves import shares
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.engagement import Engagement
from fedstride.worker.masking import Masker, Unsafe
from fedstride.worker.openings import Openings, subjects_of
from fedstride.worker.outbox import Parcel


class Summand:
    def __init__(self, parcel: Parcel, start: Path, engagement: Engagement) -> None:
        assert engagement.fixed_point
        self.ticket = copy.copy(parcel.update.ticket)
        self._parcel, self._start, self._index = parcel, start, engagement.welcome.site.index
        self._fixed = engagement.fixed_point
        self._subjects = subjects_of(self.ticket, start, parcel)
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
                # Once it is sent, the others can open the sum without this worker's consent.
                openings.check(self._subjects, set(question.inbox.shares))
                hiding, update = self._masker.masks(question.inbox), self._parcel.tensors
                tensors = _Afresh(
                    partial(self._fixed.encode, self._start, update, self._share(), hiding)
                )
            else:
                revealed = self._masker.reveal(set(question.survivors))
                openings.record(self._subjects, set(question.survivors))
                reply.shares.CopyFrom(revealed)
        except Unsafe as refusal:
            reply.defect = str(refusal)
        return Parcel(reply, tensors or [])

    def _share(self) -> float:
        assert self._masker.peers is not None
        examples = {peer.index: peer.examples for peer in self._masker.peers.peers}
        return shares(examples)[self._index]


@dataclass(frozen=True)
class _Afresh:
    """Bytes that are made a block at a time as they are sent, and anew if they are sent again."""

    make: Callable[[], Iterator[Bytes]]

    def __iter__(self) -> Iterator[Bytes]:
        return self.make()
