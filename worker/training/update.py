"""Makes an assignment's update: it trains, inside a list of filters."""

import copy
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import TypeAlias

from fedstride.common.storage.blobs import Blob, Bytes
from fedstride.common.tensors.deltas import lengths
from fedstride.common.tensors.sums import Sums
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.storage.outbox import Payload, Upload
from fedstride.worker.training.hooks import Check, Inputs, sums_of
from fedstride.worker.training.session import Session


class Work:
    """One assignment at its site. `save` stores what the site carries to its next round."""

    def __init__(
        self,
        session: Session,
        assignment: pb.Assignment,
        find_inputs: Callable[[], Inputs],
        save: Callable[[Iterable[Bytes]], Blob],
        check: Check = lambda: None,
    ) -> None:
        self.session, self.assignment = session, copy.copy(assignment)
        self._find_inputs, self.save, self._check = find_inputs, save, check

    @cached_property
    def inputs(self) -> Inputs:
        return self._find_inputs()

    def train(self, extra_seed: str = "") -> Payload:
        return self.session.train(self.assignment, self.inputs, self.save, self._check, extra_seed)

    @property
    def sums(self) -> Sums:
        return sums_of(self.assignment)

    def length(self, trained: Payload) -> float:
        """How far the trainable parameters moved."""
        return lengths(self.session.packing, self.inputs.start, trained.tensors)["trainable"]


Make: TypeAlias = Callable[[], Payload]
UpdateFilter: TypeAlias = Callable[[Work, Make], Payload]
"""Changes the update that `make` gives, which is that of the filters before it in the list.

A filter that has an update already need not call `make`, and then nothing is trained.
"""


class Refused(Exception):
    """Raised by a filter, when the site must not train."""

    def __init__(self, reason: str, epsilon: float = 0) -> None:
        self.refusal = pb.Refusal(reason=reason, epsilon=epsilon)


def make_update(work: Work, filters: Iterable[UpdateFilter]) -> Upload:
    make: Make = work.train
    for each in filters:
        make = partial(each, work, make)
    try:
        update, tensors = make()
    except Refused as refused:
        refused.refusal.round_id.CopyFrom(work.assignment.round_id)
        return Upload(pb.UploadPart(refusal=refused.refusal))
    update.round_id.CopyFrom(work.assignment.round_id)  # a saved one may be of an earlier attempt
    return Upload(pb.UploadPart(update=update), tensors)
