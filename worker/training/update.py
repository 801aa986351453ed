"""Gives each assignment its update: the one in the outbox, or a new one, charged if private."""

import copy
import math
import time
from functools import cached_property, partial

from fedstride.common.job.schema import Guarantee
from fedstride.common.privacy.accounting import SPENT, Mechanism
from fedstride.common.storage.blobs import Blob, map_file
from fedstride.common.tensors.deltas import lengths
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.privacy.policy import Budget
from fedstride.worker.privacy.secure_sum import OpenedSums
from fedstride.worker.rpc.directives import Directive
from fedstride.worker.rpc.transfers import Transfers
from fedstride.worker.storage.outbox import Outbox, Payload
from fedstride.worker.storage.store import GlobalStore, InputFiles
from fedstride.worker.training.hooks import Inputs
from fedstride.worker.training.session import Session

_ROUNDING = 1e-3  # of a move's length: updates that are closer count as the same


class UpdateMaker:
    """The making of one directive's update."""

    def __init__(
        self, session: Session, directive: Directive, store: GlobalStore, transfers: Transfers
    ) -> None:
        self._session, self._directive, self._store = session, directive, store
        self._assignment = directive.assignment
        self._round_id, self._start = (
            self._assignment.round_id,
            Blob.from_proto(self._assignment.start),
        )
        self._download = partial(transfers.download, directive=directive)
        self._files = InputFiles(store, self._assignment, self._download)

    def payload(self, outbox: Outbox, budget: Budget, openings: OpenedSums) -> Payload:
        guarantee, cost = self._session.recipe.privacy.per_example, self._session.cost
        if guarantee and cost and self._assignment.train:
            payload = self._paid(outbox, budget, guarantee, cost)
        else:
            payload = self._free(outbox, openings)
        if guarantee:
            payload.update.epsilon = budget.epsilon(self._round_id.run, guarantee.delta)
        payload.update.round_id.CopyFrom(self._round_id)
        return payload

    def _free(self, outbox: Outbox, openings: OpenedSums) -> Payload:
        """An update that costs no privacy is sent again only if nothing at all has changed."""
        work = copy.copy(self._assignment)
        work.round_id.attempt = 0  # another attempt at the round wants the same update
        key = _digest(self._session.digest, work.SerializeToString(deterministic=True))
        if payload := outbox.find(key):
            return payload
        outbox.clear()
        inputs, began = self._inputs, time.monotonic()
        payload = self._train()
        is_masked_task = self._session.fixed_point and self._session.has_dp_sgd
        if is_masked_task and openings.is_of_another_run(self._round_id, inputs.start, payload):
            payload = self._varied(payload)
        payload = self._encode(payload)
        outbox.put(key, payload, time.monotonic() - began)
        return payload

    def _varied(self, opened: Payload) -> Payload:
        """Train again by this run's own draws, so that the update can join a sum over any sites."""
        first = self._store.find(self._files.save(opened.tensors), beside=self._start)
        assert first
        opened, packing = Payload(opened.update, [map_file(first)]), self._session.packing
        varied = self._train(salt=f"{self._round_id.run} {self._directive.run_info.site.index}")
        if not varied.tensors:
            return varied
        apart = lengths(packing, first, varied.tensors)["trainable"]
        return varied if apart > _ROUNDING * self._length(opened) else opened

    def _paid(
        self, outbox: Outbox, budget: Budget, guarantee: Guarantee, cost: tuple[Mechanism, int]
    ) -> Payload:
        """A round is paid for once, whatever settings change while it is open."""
        round_id, recipe = self._round_id, self._session.recipe
        round_ = _digest(round_id.run, round_id.lineage, round_id.round, self._start.digest)
        training = recipe.seed, recipe.options, recipe.local, recipe.algorithm, guarantee
        key = f"{round_}-{_digest(*training)}"
        spent = Payload(pb.Update(defect=SPENT), [])
        saved = outbox.find_paid(f"{round_}-*")
        if saved and budget.has_paid_for(Blob.of(saved.tensors).digest):
            if not budget.allows(round_id.run, guarantee, None):  # a limit was lowered since
                return spent
            payload = self._encode(saved)
            # One that can never count gives way, if other settings may make a better one.
            if (payload.tensors and math.isfinite(self._length(saved))) or outbox.find_paid(key):
                return payload
        if not budget.allows(round_id.run, guarantee, cost):
            return spent
        if (trained := self._train()).tensors:
            outbox.put_paid(key, trained)
        is_paid = budget.spend(round_id.run, guarantee, cost, Blob.of(trained.tensors).digest)
        return self._encode(trained) if is_paid else spent

    @cached_property
    def _inputs(self) -> Inputs:
        session = self._session
        if not session.has_frozen:
            session.load_frozen(self._download(session.frozen))
        return self._files.gather(session.packing, session.frozen)

    def _train(self, salt: str = "") -> Payload:
        save, check = self._files.save, self._directive.check
        return self._session.train(self._assignment, self._inputs, save, check, salt)

    def _encode(self, trained: Payload) -> Payload:
        return self._session.encode(trained, self._inputs, self._files.save)

    def _length(self, trained: Payload) -> float:
        return lengths(self._session.packing, self._inputs.start, trained.tensors)["trainable"]


def _digest(*parts: object) -> str:
    return Blob.of([repr(parts).encode()]).digest
