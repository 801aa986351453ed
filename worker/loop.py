"""The worker loop: take an order, fetch its global, train, return the update."""

import time
from collections.abc import Callable
from contextlib import suppress

from fedstride.common import files
from fedstride.common.blobs import Blob
from fedstride.common.errors import Halted
from fedstride.common.logs import log
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.budget import Budget
from fedstride.worker.channel import DEFAULT_LEASE
from fedstride.worker.discretion import Demands
from fedstride.worker.engagement import Engagement, read_recipe
from fedstride.worker.identity import Identity
from fedstride.worker.layout import WorkerState
from fedstride.worker.link import Link
from fedstride.worker.openings import Openings
from fedstride.worker.orders import Order, Withdrawn
from fedstride.worker.outbox import Outbox, Parcel
from fedstride.worker.production import Production
from fedstride.worker.store import GlobalStore
from fedstride.worker.stride import Unstable
from fedstride.worker.summand import Summand
from fedstride.worker.transfers import Transfers


class Worker:
    def __init__(
        self,
        state: WorkerState,
        identity: Identity,
        link: Link,
        engage: Callable[[pb.Welcome], Engagement],
        demands: Demands,
    ) -> None:
        self._demands, self._budget = demands, Budget(state.budget, demands.per_example)
        self._summand: Summand | None = None
        self._state, self.link, self._engage = state, link, engage
        self._globals = GlobalStore(state.globals)
        self._outbox, self._openings = Outbox(state.update), Openings(state.openings)
        self._transfers = Transfers(identity, self._globals)
        self._engagement: Engagement | None = None

    def serve(self, *, stay: bool, wants_result: bool = False) -> None:
        """Until the job is done or, with `stay`, for one job after another.

        With `wants_result`, the engagement's last work is to load the published model.
        """
        # A coordinator that has told us so is gone for good, unless its job was extended.
        patience = DEFAULT_LEASE if self._state.done.exists() and not stay else None
        while order := self.link.orders.take(patience):
            patience = None
            if not order.directive.HasField("end"):
                self._state.done.unlink(missing_ok=True)
                with suppress(Withdrawn):
                    self._obey(order)
                continue
            try:
                if wants_result and not order.directive.end.failure:
                    self._outbox.clear()
                    self._parcel(self._engaged(order), order)
            except Withdrawn:
                continue
            self._wind_up(order.directive.end, stay=stay)
            if not stay:
                return
            log.info("waiting for the next job")
        log.info("the job was done already, and its coordinator is gone; --stay waits for one")

    def _wind_up(self, end: pb.End, *, stay: bool) -> None:
        self._transfers.close()
        self._engagement = self._summand = None
        self._outbox.clear()  # after a failure, the site may mend its data
        if not end.failure:
            files.write_file(self._state.done, b"")
        self.link.acknowledge_end()
        if end.failure and not stay:
            raise Halted(end.failure)
        log.info("%s", Halted(end.failure) if end.failure else "the job is done")

    def _engaged(self, order: Order) -> Engagement:
        if not self._engagement or self._engagement.welcome != order.welcome:
            self._engagement = self._summand = None  # so that two models are never in memory
            self._demands.check(read_recipe(order.welcome).privacy)
            self._engagement = self._engage(order.welcome)
            self.link.announce_ready(order.welcome)
        return self._engagement

    def _obey(self, order: Order) -> None:
        engagement = self._engaged(order)
        if order.directive.HasField("assignment"):
            self._deliver(engagement, order)
        elif order.directive.HasField("summing"):
            self._transfers.upload(self._answer(order.directive.summing), order)

    def _deliver(self, engagement: Engagement, order: Order) -> None:
        assignment, began = order.assignment, time.monotonic()
        try:
            parcel = self._parcel(engagement, order)
            verdict = self._transfers.upload(parcel, order)
        except Unstable as refusal:
            refused = pb.Update(ticket=assignment.ticket, defect=str(refusal))
            with suppress(Withdrawn):
                self._transfers.upload(Parcel(refused, []), order)
            raise
        except Withdrawn:
            log.info("round %d is over, or was changed", assignment.ticket.round)
            raise
        if verdict.outcome == pb.Verdict.REJECTED:
            self._outbox.clear()
            self._summand = None
        _report(parcel.update, verdict, time.monotonic() - began)

    def _parcel(self, engagement: Engagement, order: Order) -> Parcel:
        """What leaves the site: the update or, under masks, only its keys so far."""
        assignment, summand = order.assignment, self._summand
        if not summand or summand.is_used or summand.ticket != assignment.ticket:
            self._summand = None
            production = Production(engagement, order, self._globals, self._transfers)
            parcel = production.parcel(self._outbox, self._budget, self._openings)
            if not (parcel.tensors and engagement.fixed_point):
                return parcel
            start = self._globals.path(Blob.from_proto(assignment.start))
            summand = self._summand = Summand(parcel, start, engagement)
        return summand.announcement()

    def _answer(self, question: pb.Summing) -> Parcel:
        if self._summand and self._summand.can_answer(question):
            return self._summand.answer(question, self._openings)
        return Parcel(pb.Update(ticket=question.ticket, phase=question.phase, restarted=True), [])


def _report(update: pb.Update, verdict: pb.Verdict, seconds: float) -> None:
    number = update.ticket.round
    if verdict.outcome == pb.Verdict.REJECTED:
        log.warning("round %d: the update was rejected: %s", number, verdict.reason)
    elif verdict.outcome == pb.Verdict.ACCEPTED and update.examples and not update.steps:
        log.info("round %d: trained in private, %.2f s", number, seconds)
    elif verdict.outcome == pb.Verdict.ACCEPTED and update.examples:
        loss, examples = update.train_loss, update.examples
        fields = {"round": number, "train_loss": loss, "examples": examples, "seconds": seconds}
        text = "round %(round)d: loss %(train_loss).4g on %(examples)d examples, %(seconds).2f s"
        if not (loss or update.first_loss):  # a script may give none
            text = "round %(round)d: %(examples)d examples, %(seconds).2f s"
        log.info(text, fields, extra={"fields": fields})
