"""The worker loop: take a directive, fetch its global, train, return the update."""

import time
from collections.abc import Callable
from contextlib import suppress

from fedstride.common.errors import Halted
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.privacy.policy import Budget, SitePolicy
from fedstride.worker.privacy.secure_sum import MaskedUpdate, OpenedSums
from fedstride.worker.rpc.channel import DEFAULT_LEASE
from fedstride.worker.rpc.directives import Directive, Withdrawn
from fedstride.worker.rpc.identity import Identity
from fedstride.worker.rpc.link import Link
from fedstride.worker.rpc.transfers import Transfers, Upload
from fedstride.worker.storage.outbox import Outbox, Payload
from fedstride.worker.storage.store import GlobalStore
from fedstride.worker.stride import Unstable
from fedstride.worker.training.session import Session, read_recipe
from fedstride.worker.training.update import UpdateMaker


class Worker:
    def __init__(
        self,
        state: WorkerFolder,
        identity: Identity,
        link: Link,
        open_session: Callable[[pb.RunInfo], Session],
        policy: SitePolicy,
    ) -> None:
        self._policy, self._budget = policy, Budget(state.budget, policy.per_example)
        self._masked: MaskedUpdate | None = None
        self._state, self.link, self._open_session = state, link, open_session
        self._globals = GlobalStore(state.globals)
        self._outbox, self._openings = Outbox(state.update), OpenedSums(state.openings)
        self._transfers = Transfers(identity, self._globals)
        self._session: Session | None = None

    def serve(self, *, stay: bool, wants_result: bool = False) -> None:
        """Until the job is done or, with `stay`, for one job after another.

        With `wants_result`, the session's last work is to load the published model.
        """
        # A coordinator that has told us so is gone for good, unless its job was extended.
        patience = DEFAULT_LEASE if self._state.done.exists() and not stay else None
        while directive := self.link.directives.take(patience):
            patience = None
            if not directive.message.HasField("end"):
                self._state.done.unlink(missing_ok=True)
                with suppress(Withdrawn):
                    self._obey(directive)
                continue
            try:
                if wants_result and not directive.message.end.failure:
                    self._outbox.clear()
                    self._payload(self._session_for(directive), directive)
            except Withdrawn:
                continue
            self._wind_up(directive.message.end, stay=stay)
            if not stay:
                return
            log.info("waiting for the next job")
        log.info("the job was done already, and its coordinator is gone; --stay waits for one")

    def _wind_up(self, end: pb.End, *, stay: bool) -> None:
        self._transfers.close()
        self._session = self._masked = None
        self._outbox.clear()  # after a failure, the site may mend its data
        if not end.failure:
            files.write_file(self._state.done, b"")
        self.link.acknowledge_end()
        if end.failure and not stay:
            raise Halted(end.failure)
        log.info("%s", Halted(end.failure) if end.failure else "the job is done")

    def _session_for(self, directive: Directive) -> Session:
        if not self._session or self._session.run_info != directive.run_info:
            self._session = self._masked = None  # so that two models are never in memory
            self._policy.check(read_recipe(directive.run_info).privacy)
            self._session = self._open_session(directive.run_info)
            self.link.announce_ready(directive.run_info)
        return self._session

    def _obey(self, directive: Directive) -> None:
        session = self._session_for(directive)
        if directive.message.HasField("assignment"):
            self._deliver(session, directive)
        elif directive.message.HasField("secure_sum_request"):
            self._transfers.upload(self._answer(directive.message.secure_sum_request), directive)

    def _deliver(self, session: Session, directive: Directive) -> None:
        assignment, began = directive.assignment, time.monotonic()
        try:
            payload = self._payload(session, directive)
            verdict = self._transfers.upload(
                Upload(pb.UploadPart(update=payload.update), payload.tensors), directive
            )
        except Unstable as refusal:
            refused = pb.Refusal(round_id=assignment.round_id, reason=str(refusal))
            with suppress(Withdrawn):
                self._transfers.upload(Upload(pb.UploadPart(refusal=refused)), directive)
            raise
        except Withdrawn:
            log.info("round %d is over, or was changed", assignment.round_id.round)
            raise
        if verdict.outcome == pb.Verdict.REJECTED:
            self._outbox.clear()
            self._masked = None
        _report(payload.update, verdict, time.monotonic() - began)

    def _payload(self, session: Session, directive: Directive) -> Payload:
        """What leaves the site: the update or, under masks, only its keys so far."""
        assignment, masked = directive.assignment, self._masked
        if not masked or masked.is_used or masked.round_id != assignment.round_id:
            self._masked = None
            maker = UpdateMaker(session, directive, self._globals, self._transfers)
            payload = maker.payload(self._outbox, self._budget, self._openings)
            if not (payload.tensors and session.fixed_point):
                return payload
            start = self._globals.path(Blob.from_proto(assignment.start))
            masked = self._masked = MaskedUpdate(payload, start, session)
        return masked.announcement()

    def _answer(self, question: pb.SecureSumRequest) -> Upload:
        if self._masked and self._masked.can_answer(question):
            return self._masked.answer(question, self._openings)
        lost = pb.SecureSumAnswer(round_id=question.round_id, phase=question.phase, restarted=True)
        return Upload(pb.UploadPart(secure_sum_answer=lost))


def _report(update: pb.Update, verdict: pb.Verdict, seconds: float) -> None:
    number = update.round_id.round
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
