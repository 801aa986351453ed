"""`fedstride worker --stay`: each job runs in a process of its own, which loads its code afresh.

The parent holds the state folder, and has neither connected nor imported a task. A child connects,
waits for a job, does it and exits. So a crash fails that job alone, and nothing piles up.
"""

import faulthandler
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from fedstride.common import shutdown
from fedstride.common.errors import Halted, SharedError, TaskError
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob
from fedstride.launch import processes
from fedstride.launch.errors import report_error
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.failures import report_of
from fedstride.worker.loop import Worker
from fedstride.worker.main import Membership, connected, task_planner
from fedstride.worker.rpc.directives import Directive
from fedstride.worker.tasks import SiteTasks

TRIES = 3
"""Failures in a row, after which the site gives a job up. One may be the host's, and pass."""


class _LastJob(NamedTuple):
    """What a child tells the parent whenever it changes, and the parent tells the next child."""

    job: str = ""
    """The digest of its RunInfo."""
    is_running: bool = False
    end: bytes | None = None
    """The End that the site has taken."""
    failures: int = 0
    report: bytes = b""
    """The Heartbeat that tells of the last failure."""


def stay(membership: Membership, tasks: SiteTasks) -> None:
    state = membership.state
    state.create()
    with state.locked(), processes.ending_children():
        if not state.identity.exists():
            membership.invitation()  # a child has no standard input
        checking = processes.start(
            "", logging.INFO, partial(tasks.check, imports=not membership.asks)
        )
        checking.join()
        if checking.exitcode:
            processes.follow_failure(checking)
        last = _LastJob()
        while True:
            last = _supervise(membership, tasks, last)


def _supervise(membership: Membership, tasks: SiteTasks, last: _LastJob) -> _LastJob:
    ours, theirs = processes.CONTEXT.Pipe(duplex=False)
    with ours:
        child = processes.start("", logging.INFO, partial(_child, membership, tasks, last, theirs))
        theirs.close()
        # With a timeout: the DataLoader processes of a killed child hold its pipe open.
        with suppress(EOFError):
            while ours.poll(0.5) or child.is_alive() or ours.poll():
                last = ours.recv() if ours.poll() else last
    child.join()
    status = child.exitcode or 0
    child.close()
    if last.is_running:
        reason = f"The job's process {shutdown.describe_exit(status)}."
        log.warning("%s", reason)
        report = pb.Heartbeat(leaving=reason).SerializeToString()
        return last._replace(is_running=False, failures=last.failures + 1, report=report)
    if status > 0:  # no job's fault, and it has said why
        raise SystemExit(1)
    return last


def _child(membership: Membership, tasks: SiteTasks, last: _LastJob, parent: Connection) -> None:
    faulthandler.enable(2)  # so that the site's log says where a segfault was
    with connected(membership, task_planner(membership, tasks)) as worker:
        worker.leave_on_signal()
        _OneJob(worker, membership, last, parent.send).serve()


class _OneJob:
    def __init__(
        self,
        worker: Worker,
        membership: Membership,
        last: _LastJob,
        tell: Callable[[_LastJob], None],
    ) -> None:
        self._worker, self._policy, self._last, self._tell = worker, membership.policy, last, tell
        threading.Thread(target=self._exit_if_hung, daemon=True).start()

    def serve(self) -> None:
        """Returns once this process has run a job's code, and that job is over or has failed."""
        worker = self._worker
        while directive := worker.link.directives.take():
            if _job_of(directive) != self._last.job:
                worker.forget_pending()
                if self._last.is_running:
                    return self._note(_LastJob())
                self._note(_LastJob(_job_of(directive)))
            if not self._last.job or self._answers_without_running(directive):
                continue
            self._note(self._last._replace(is_running=True, end=None))
            try:
                end = worker.follow(directive)
            except (Exception, SystemExit) as error:
                if error is worker.link.directives.failure:
                    self._note(self._last._replace(is_running=False))
                    raise
                return self._fail(error)
            if end is not None:
                return self._note_end(end)
            if directive.message.assignment.train and not directive.is_withdrawn:
                self._note(self._last._replace(failures=0))
        return None

    def _answers_without_running(self, directive: Directive) -> bool:
        """Deal with a job that the site has finished or given up, and say whether it was one."""
        last, message, worker = self._last, directive.message, self._worker
        if (
            message.HasField("end")
            and message.end.SerializeToString(deterministic=True) == last.end
        ):
            worker.link.acknowledge_end()
        elif last.failures < TRIES:
            return False
        elif message.HasField("end"):
            worker.end_job(message.end, has_result=False)
            self._note_end(message.end)
        else:
            worker.decline(directive.run_info, pb.Heartbeat.FromString(last.report))
        return True

    def _fail(self, error: BaseException) -> None:
        report_error(error)
        report = report_of(error, with_traceback=self._policy.shares_tracebacks)
        is_refusal = isinstance(error, SharedError) and not isinstance(error, TaskError)
        failures = TRIES if is_refusal else self._last.failures + 1
        log.warning("giving this job up" if failures >= TRIES else "trying the job again")
        self._note(_LastJob(self._last.job, failures=failures, report=report.SerializeToString()))

    def _note_end(self, end: pb.End) -> None:
        if end.failure:
            log.info("%s", Halted(end.failure))
        log.info("waiting for the next job")
        self._note(_LastJob(self._last.job, end=end.SerializeToString(deterministic=True)))

    def _note(self, last: _LastJob) -> None:
        if last != self._last:
            self._tell(last)
        self._last = last

    def _exit_if_hung(self) -> None:
        """Exit if the job has been over for a lease, and its code has still not noticed."""
        since = time.monotonic()
        while True:
            time.sleep(0.25)
            waiting = self._worker.link.directives.untaken()
            is_over = waiting and (
                waiting.message.HasField("end") or _job_of(waiting) != self._last.job
            )
            if not (is_over and self._last.is_running):
                since = time.monotonic()
            elif time.monotonic() - since > self._worker.link.lease:
                log.warning("the job is over, and its code hangs")
                os._exit(1)


def _job_of(directive: Directive) -> str:
    """Empty while the coordinator has no job for the site."""
    run_info = directive.run_info
    return Blob.of([run_info.SerializeToString()]).digest if run_info.run else ""
