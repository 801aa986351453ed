"""Gives each assignment its update: the one in the outbox, or a new one, charged if private."""

import copy
import math
import time
from functools import cached_property, partial

from fedstride.common.accounting import SPENT, Mechanism
from fedstride.common.blobs import Blob, map_file
from fedstride.common.moves import lengths
from fedstride.common.privacy_settings import Guarantee
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.budget import Budget
from fedstride.worker.engagement import Engagement
from fedstride.worker.openings import Openings
from fedstride.worker.orders import Order
from fedstride.worker.outbox import Outbox, Parcel
from fedstride.worker.steering import Inputs
from fedstride.worker.store import GlobalStore
from fedstride.worker.supplies import Supplies
from fedstride.worker.transfers import Transfers

_ROUNDING = 1e-3  # of a move's length: updates that are closer count as the same


class Production:
    """The making of one order's update."""

    def __init__(
        self, engagement: Engagement, order: Order, store: GlobalStore, transfers: Transfers
    ) -> None:
        self._engagement, self._order, self._store = engagement, order, store
        self._assignment = order.assignment
        self._ticket, self._start = self._assignment.ticket, Blob.from_proto(self._assignment.start)
        self._download = partial(transfers.download, order=order)
        self._supplies = Supplies(store, self._assignment, self._download)

    def parcel(self, outbox: Outbox, budget: Budget, openings: Openings) -> Parcel:
        guarantee, cost = self._engagement.recipe.privacy.per_example, self._engagement.cost
        if guarantee and cost and self._assignment.train:
            parcel = self._paid(outbox, budget, guarantee, cost)
        else:
            parcel = self._free(outbox, openings)
        if guarantee:
            parcel.update.epsilon = budget.epsilon(self._ticket.run, guarantee.delta)
        parcel.update.ticket.CopyFrom(self._ticket)
        return parcel

    def _free(self, outbox: Outbox, openings: Openings) -> Parcel:
        """An update that costs no privacy is sent again only if nothing at all has changed."""
        work = copy.copy(self._assignment)
        work.ticket.attempt = 0  # another attempt at the round wants the same update
        key = _digest(self._engagement.digest, work.SerializeToString(deterministic=True))
        if parcel := outbox.find(key):
            return parcel
        outbox.clear()
        inputs, began = self._inputs, time.monotonic()
        parcel = self._train()
        is_masked_task = self._engagement.fixed_point and self._engagement.has_dp_sgd
        if is_masked_task and openings.is_of_another_run(self._ticket, inputs.start, parcel):
            parcel = self._varied(parcel)
        parcel = self._encode(parcel)
        outbox.put(key, parcel, time.monotonic() - began)
        return parcel

    def _varied(self, opened: Parcel) -> Parcel:
        """Train again by this run's own draws, so that the update can join a sum over any sites."""
        first = self._store.find(self._supplies.save(opened.tensors), beside=self._start)
        assert first
        opened, packing = Parcel(opened.update, [map_file(first)]), self._engagement.packing
        varied = self._train(salt=f"{self._ticket.run} {self._order.welcome.site.index}")
        if not varied.tensors:
            return varied
        apart = lengths(packing, first, varied.tensors)["trainable"]
        return varied if apart > _ROUNDING * self._length(opened) else opened

    def _paid(
        self, outbox: Outbox, budget: Budget, guarantee: Guarantee, cost: tuple[Mechanism, int]
    ) -> Parcel:
        """A round is paid for once, whatever settings change while it is open."""
        ticket, recipe = self._ticket, self._engagement.recipe
        round_ = _digest(ticket.run, ticket.lineage, ticket.round, self._start.digest)
        training = recipe.seed, recipe.options, recipe.local, recipe.algorithm, guarantee
        key = f"{round_}-{_digest(*training)}"
        spent = Parcel(pb.Update(defect=SPENT), [])
        saved = outbox.find_paid(f"{round_}-*")
        if saved and budget.has_paid_for(Blob.of(saved.tensors).digest):
            if not budget.allows(ticket.run, guarantee, None):  # a limit was lowered since
                return spent
            parcel = self._encode(saved)
            # One that can never count gives way, if other settings may make a better one.
            if (parcel.tensors and math.isfinite(self._length(saved))) or outbox.find_paid(key):
                return parcel
        if not budget.allows(ticket.run, guarantee, cost):
            return spent
        if (trained := self._train()).tensors:
            outbox.put_paid(key, trained)
        is_paid = budget.spend(ticket.run, guarantee, cost, Blob.of(trained.tensors).digest)
        return self._encode(trained) if is_paid else spent

    @cached_property
    def _inputs(self) -> Inputs:
        engagement = self._engagement
        if not engagement.has_frozen:
            engagement.load_frozen(self._download(engagement.frozen))
        return self._supplies.gather(engagement.packing, engagement.frozen)

    def _train(self, salt: str = "") -> Parcel:
        save, check = self._supplies.save, self._order.check
        return self._engagement.train(self._assignment, self._inputs, save, check, salt)

    def _encode(self, trained: Parcel) -> Parcel:
        return self._engagement.encode(trained, self._inputs, self._supplies.save)

    def _length(self, trained: Parcel) -> float:
        return lengths(self._engagement.packing, self._inputs.start, trained.tensors)["trainable"]


def _digest(*parts: object) -> str:
    return Blob.of([repr(parts).encode()]).digest
