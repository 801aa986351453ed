"""The worker loop: take a directive, fetch its global, train, return the update."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from fedstride.common import shutdown
from fedstride.common.errors import Halted
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.approval import Approvals
from fedstride.worker.filters import filters_for
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.privacy.policy import Budget, SitePolicy
from fedstride.worker.privacy.secure_sum import Masking
from fedstride.worker.results import keep_results, write_results
from fedstride.worker.rpc.channel import DEFAULT_LEASE
from fedstride.worker.rpc.directives import Directive, Withdrawn
from fedstride.worker.rpc.link import Link
from fedstride.worker.rpc.transfers import Transfers
from fedstride.worker.storage.outbox import Outbox, Upload
from fedstride.worker.storage.store import InputFiles
from fedstride.worker.stride import Unstable
from fedstride.worker.training.hooks import Inputs
from fedstride.worker.training.session import Session, Work, make_update, read_recipe


class Plan(NamedTuple):
    """How a site will do a job."""

    open_session: Callable[[], Session]
    code: pb.Code | None = None
    """The task that it runs; None for a script."""
    approval: str = ""


type Planner = Callable[[Worker, Directive], Plan | None]
"""It may wait for the site's owner. None if the job has ended, and was never approved."""


class Worker:
    """Decides what to do with each directive. All traffic goes through `link` and `transfers`."""

    def __init__(
        self,
        state: WorkerFolder,
        link: Link,
        transfers: Transfers,
        plan: Planner,
        policy: SitePolicy,
    ) -> None:
        self._state, self.link, self.transfers = state, link, transfers
        self._policy, self._budget = policy, Budget(state.budget, policy.per_example)
        self._outbox, self._plan = Outbox(state.update), plan
        self._masking = Masking(transfers.store, state, policy)
        self._session: Session | None = None
        self._batches, self._declined = 0, pb.RunInfo()
        link.progress = self._progress

    def serve(self) -> None:
        """Follow directives until a job is done."""
        # A coordinator that has told us so is gone for good, unless its job was extended.
        timeout = DEFAULT_LEASE if self._state.done.exists() else None
        while directive := self.link.directives.take(timeout):
            timeout = None
            if directive.run_info.run and (end := self.follow(directive)) is not None:
                if end.failure:
                    raise Halted(end.failure)
                return
        log.info("the job was done already, and its coordinator is gone; --stay waits for one")

    def follow(self, directive: Directive) -> pb.End | None:
        """Carry out one directive of a job. Returns its End, once that has been taken."""
        message = directive.message
        with suppress(Withdrawn):
            if not message.HasField("end"):
                self._state.done.unlink(missing_ok=True)
                self._handle(directive)
                return None
            session = self._session_for(directive) if message.end.HasField("result") else None
            if session:
                self._take_result(session, directive)
            self.end_job(message.end, has_result=session is not None)
            return message.end
        return None

    def end_job(self, end: pb.End, *, has_result: bool) -> None:
        self.transfers.close()
        self._close_session()
        self.forget_pending()
        self._outbox.clear()  # after a failure, the site may mend its data
        if not end.failure:
            files.write_file(self._state.done, b"")
            lacks_result = end.HasField("result") and not has_result
            log.info("the job is done%s", ", without this site" * lacks_result)
        self.transfers.audit.end(end.failure)
        self.link.acknowledge_end()

    def decline(self, run_info: pb.RunInfo, report: pb.Heartbeat) -> None:
        """Tell the coordinator, for as long as the job lasts, why the site has given it up."""
        if self._declined != run_info:
            self._declined = run_info
            self._record(report)
        report.declines = True
        self.link.announce(run_info, report)

    def leave(self, report: pb.Heartbeat) -> None:
        try:
            self._record(report)
        except OSError as error:  # the failure may be of this very disk, and that much may be said
            report = pb.Heartbeat(leaving=os.strerror(error.errno or 0))
        self.link.close(report)

    def leave_on_signal(self) -> None:
        shutdown.on_signal(partial(self.leave, pb.Heartbeat(leaving="it was stopped")))

    def forget_pending(self) -> None:
        Approvals(self._state).withdraw()

    def _record(self, report: pb.Heartbeat) -> None:
        self.transfers.audit.message("reason", report.leaving)
        self.transfers.audit.message("traceback", report.traceback)

    def _progress(self) -> pb.Progress | None:
        """Under differential privacy, the steps would give the site's size away."""
        if not (session := self._session) or session.recipe.privacy.is_differential:
            return None
        return pb.Progress(step=session.hooks.steps_taken, batches=self._batches)

    def _take_result(self, session: Session, directive: Directive) -> None:
        def gather(assignment: pb.Assignment) -> Inputs:
            return self._work(session, directive, assignment).inputs

        self._outbox.clear()
        self._load_frozen(session, directive)
        manifest, end = session.weights.manifest, directive.message.end
        names = (spec.name for spec in manifest.frozen.tensors)
        frozen = dict(zip(names, session.weights.pack(manifest.frozen), strict=True))
        state, run_info = self._state, directive.run_info
        final, is_whole = write_results(state, end, manifest, frozen, gather, run_info.findings)
        is_own = end.own or manifest.personal.tensors
        kept = keep_results(state, run_info, may_replace=is_whole) if is_own else None
        session.finish(self._work(session, directive, final), state.saved)  # which may fail
        if kept and state.saved.exists():
            shutil.copytree(state.saved, kept / state.saved.name, copy_function=os.link)

    def _session_for(self, directive: Directive) -> Session | None:
        run_info = directive.run_info
        if not self._session or self._session.run_info != run_info:
            self._close_session()  # so that two models are never in memory
            self._policy.check(read_recipe(run_info).privacy)
            if not (plan := self._plan(self, directive)):
                return None
            self.transfers.audit.job(run_info, plan.code, approval=plan.approval)
            self.transfers.store.begin_run(run_info.run, Blob.from_proto(run_info.frozen))
            self._session = plan.open_session()
            self.link.announce(run_info, pb.Heartbeat(ready=True, task=plan.code))
        return self._session

    def _close_session(self) -> None:
        self._session = None
        self._masking.forget()

    def _handle(self, directive: Directive) -> None:
        session, message = self._session_for(directive), directive.message
        assert session
        if message.HasField("assignment"):
            self._batches = session.hooks.steps_taken = 0
            self._deliver(session, directive)
        elif message.HasField("secure_sum_request"):
            self.transfers.upload(self._masking.answer(message.secure_sum_request), directive)

    def _deliver(self, session: Session, directive: Directive) -> None:
        round_id, began = directive.assignment.round_id, time.monotonic()
        try:
            upload = self._make_update(session, directive)
            verdict = self.transfers.upload(upload, directive)
        except Unstable as error:
            refusal = pb.Refusal(round_id=round_id, reason=str(error))
            with suppress(Withdrawn):
                self.transfers.upload(Upload(pb.UploadPart(refusal=refusal)), directive)
            raise
        except Withdrawn:
            log.info("round %d is over, or was changed", round_id.round)
            raise
        if verdict.outcome == pb.Verdict.REJECTED:
            self._outbox.clear()
            self._masking.forget()
        _log_verdict(round_id.round, upload.first.update, verdict, time.monotonic() - began)

    def _make_update(self, session: Session, directive: Directive) -> Upload:
        download = partial(self.transfers.download, directive=directive)
        assignment = self._masking.vet(session, directive.assignment, download)
        work = self._work(session, directive, assignment)
        if work.assignment.own.share and not self._policy.allows_cross_site:
            work.assignment.own.share = False
            log.warning("the site's own model stays here; --allow-cross-site would let it travel")
        upload = make_update(work, filters_for(session, self._budget, self._outbox, self._masking))
        for name, blob in upload.first.update.state.items():
            if name in ("personal", "model"):
                self.transfers.store.keep_personal(Blob.from_proto(blob))
        return upload

    def _work(self, session: Session, directive: Directive, assignment: pb.Assignment) -> Work:
        download = partial(self.transfers.download, directive=directive)
        inputs = InputFiles(self.transfers.store, assignment, download)

        def gather() -> Inputs:
            self._load_frozen(session, directive)
            return inputs.gather(session.packing, session.frozen)

        def check() -> None:
            directive.check()
            self._batches += 1

        return Work(session, assignment, gather, inputs.save, check)

    def _load_frozen(self, session: Session, directive: Directive) -> None:
        if not session.has_frozen:
            session.load_frozen(path := self.transfers.download(session.frozen, directive))
            self.transfers.store.flush(path)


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
