"""The worker loop: take a directive, fetch its global, train, return the update."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fedstride.common.errors import Halted
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.filters import filters_for
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.privacy.policy import Budget, SitePolicy
from fedstride.worker.privacy.secure_sum import Masking
from fedstride.worker.results import write_results
from fedstride.worker.rpc.channel import DEFAULT_LEASE
from fedstride.worker.rpc.directives import Directive, Withdrawn
from fedstride.worker.rpc.link import Link
from fedstride.worker.rpc.transfers import Transfers
from fedstride.worker.storage.outbox import Outbox, Upload
from fedstride.worker.storage.store import InputFiles
from fedstride.worker.stride import Unstable
from fedstride.worker.training.hooks import Inputs
from fedstride.worker.training.session import Session, Work, make_update, read_recipe


class Worker:
    """Decides what to do with each directive. All traffic goes through `link` and `transfers`."""

    def __init__(
        self,
        state: WorkerFolder,
        link: Link,
        transfers: Transfers,
        open_session: Callable[[pb.RunInfo], Session],
        policy: SitePolicy,
    ) -> None:
        self._state, self.link, self._transfers = state, link, transfers
        self._policy, self._budget = policy, Budget(state.budget, policy.per_example)
        self._outbox, self._open_session = Outbox(state.update), open_session
        self._masking = Masking(transfers.store, state, policy)
        self._session: Session | None = None

    def serve(self, *, stay: bool) -> None:
        """Follow directives until the job is done or, with `stay`, for one job after another."""
        # A coordinator that has told us so is gone for good, unless its job was extended.
        timeout = DEFAULT_LEASE if self._state.done.exists() and not stay else None
        while directive := self.link.directives.take(timeout):
            timeout = None
            if not directive.message.HasField("end"):
                self._state.done.unlink(missing_ok=True)
                with suppress(Withdrawn):
                    self._handle(directive)
                continue
            try:
                if directive.message.end.HasField("result"):
                    self._take_result(self._session_for(directive), directive)
            except Withdrawn:
                continue
            self._end_job(directive.message.end, stay=stay)
            if not stay:
                return
            log.info("waiting for the next job")
        log.info("the job was done already, and its coordinator is gone; --stay waits for one")

    def _take_result(self, session: Session, directive: Directive) -> None:
        def gather(assignment: pb.Assignment) -> Inputs:
            return self._work(session, directive, assignment).inputs

        self._outbox.clear()
        self._load_frozen(session, directive)
        manifest, end = session.weights.manifest, directive.message.end
        names = (spec.name for spec in manifest.frozen.tensors)
        frozen = dict(zip(names, session.weights.pack(manifest.frozen), strict=True))
        final = write_results(self._state, end, manifest, frozen, gather)
        session.finish(self._work(session, directive, final), self._state.saved)

    def _end_job(self, end: pb.End, *, stay: bool) -> None:
        self._transfers.close()
        self._close_session()
        self._outbox.clear()  # after a failure, the site may mend its data
        if not end.failure:
            files.write_file(self._state.done, b"")
        self.link.acknowledge_end()
        if end.failure and not stay:
            raise Halted(end.failure)
        log.info("%s", Halted(end.failure) if end.failure else "the job is done")

    def _session_for(self, directive: Directive) -> Session:
        if not self._session or self._session.run_info != directive.run_info:
            self._close_session()  # so that two models are never in memory
            self._policy.check(read_recipe(directive.run_info).privacy)
            self._session = self._open_session(directive.run_info)
            self.link.announce_ready(directive.run_info)
        return self._session

    def _close_session(self) -> None:
        self._session = None
        self._masking.forget()

    def _handle(self, directive: Directive) -> None:
        session, message = self._session_for(directive), directive.message
        if message.HasField("assignment"):
            self._deliver(session, directive)
        elif message.HasField("secure_sum_request"):
            self._transfers.upload(self._masking.answer(message.secure_sum_request), directive)

    def _deliver(self, session: Session, directive: Directive) -> None:
        round_id, began = directive.assignment.round_id, time.monotonic()
        try:
            upload = self._make_update(session, directive)
            verdict = self._transfers.upload(upload, directive)
        except Unstable as error:
            refusal = pb.Refusal(round_id=round_id, reason=str(error))
            with suppress(Withdrawn):
                self._transfers.upload(Upload(pb.UploadPart(refusal=refusal)), directive)
            raise
        except Withdrawn:
            log.info("round %d is over, or was changed", round_id.round)
            raise
        if verdict.outcome == pb.Verdict.REJECTED:
            self._outbox.clear()
            self._masking.forget()
        _log_verdict(round_id.round, upload.first.update, verdict, time.monotonic() - began)

    def _make_update(self, session: Session, directive: Directive) -> Upload:
        download = partial(self._transfers.download, directive=directive)
        assignment = self._masking.vet(session, directive.assignment, download)
        work = self._work(session, directive, assignment)
        if work.assignment.own.share and not self._policy.allows_cross_site:
            work.assignment.own.share = False
            log.warning("the site's own model stays here; --allow-cross-site would let it travel")
        return make_update(work, filters_for(session, self._budget, self._outbox, self._masking))

    def _work(self, session: Session, directive: Directive, assignment: pb.Assignment) -> Work:
        download = partial(self._transfers.download, directive=directive)
        inputs = InputFiles(self._transfers.store, assignment, download)

        def gather() -> Inputs:
            self._load_frozen(session, directive)
            return inputs.gather(session.packing, session.frozen)

        return Work(session, assignment, gather, inputs.save, directive.check)

    def _load_frozen(self, session: Session, directive: Directive) -> None:
        if not session.has_frozen:
            session.load_frozen(self._transfers.download(session.frozen, directive))


def _log_verdict(number: int, update: pb.Update, verdict: pb.Verdict, seconds: float) -> None:
    if verdict.outcome == pb.Verdict.REJECTED:
        log.warning("round %d: the update was rejected: %s", number, verdict.reason)
    elif "model" in update.state:
        log.info("trained a model of the site's own, %.2f s", seconds)
    elif verdict.outcome == pb.Verdict.ACCEPTED and update.examples and not update.steps:
        log.info("round %d: trained in private, %.2f s", number, seconds)
    elif verdict.outcome == pb.Verdict.ACCEPTED and update.examples:
        loss, examples = update.train_loss, update.examples
        fields = {"round": number, "train_loss": loss, "examples": examples, "seconds": seconds}
        text = "round %(round)d: loss %(train_loss).4g on %(examples)d examples, %(seconds).2f s"
        if not (loss or update.first_loss):  # a script may give none
            text = "round %(round)d: %(examples)d examples, %(seconds).2f s"
        log.info(text, fields, extra={"fields": fields})
