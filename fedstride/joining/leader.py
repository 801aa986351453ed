"""The process that is the site's worker: a lone script, or rank 0.

The worker loop runs on a thread, so that the script can iterate over its work. The two take turns
with the model: whenever one has it, the other is waiting.
"""

import copy
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from pydantic import BaseModel
from torch import nn

from fedstride.common.errors import FedstrideError, SharedError
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob
from fedstride.joining.followers import Followers
from fedstride.joining.ranks import Ranks
from fedstride.joining.script import Round, Script
from fedstride.joining.session import RoundWork, ScriptSession
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.loop import Worker
from fedstride.worker.main import Membership, open_worker
from fedstride.worker.storage.store import GlobalStore
from fedstride.worker.stride import Unstable
from fedstride.worker.training.hooks import AlgorithmHooks, Check, Inputs
from fedstride.worker.training.personal import load_inputs
from fedstride.worker.training.session import LocalTrainer


class _Left(SharedError):
    """The script left its loop, by a break or an exception. A generator is not told which."""


def lead(script: Script, ranks: Ranks, membership: Membership) -> Generator[Round]:
    worker_thread, followers, holds_final = WorkerThread(script.model), Followers(ranks), False
    with (
        suppress(_Left),
        open_worker(membership, worker_thread.open_session) as worker,
        worker_thread.running(worker),
    ):
        for work in worker_thread.work_items():
            followers.send_work(work)
            holds_final = _record_final(membership.state, work)
            try:
                worker_thread.answer((yield from script.run_round(work, ranks)))
            except Unstable as refusal:  # the worker tells the coordinator, and raises it again
                worker_thread.answer(refusal)
            except GeneratorExit:
                raise _Left("its script left the loop") from None
        if not holds_final:
            _restore_final(membership.state, script.model)
        followers.finish(script.model)


class _Stop(Exception):
    """Ends the worker's thread, whether it waits for the coordinator or for the script."""


class WorkerThread(LocalTrainer):
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._work_items: SimpleQueue[RoundWork | BaseException | None] = SimpleQueue()
        self._answers: SimpleQueue[pb.Update | Exception] = SimpleQueue()

    # On the script's thread.

    @contextmanager
    def running(self, worker: Worker) -> Iterator[None]:
        thread = threading.Thread(target=self._serve, args=(worker,), name="worker", daemon=True)
        thread.start()
        try:
            yield
        finally:
            worker.link.directives.fail(_Stop())
            self.answer(_Stop())
            thread.join()

    def work_items(self) -> Iterator[RoundWork]:
        """Yield work until the job is done. Each item needs an answer."""
        while (message := self._work_items.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            yield message

    def answer(self, outcome: pb.Update | Exception) -> None:
        self._answers.put(outcome)

    # On the worker's thread.

    def open_session(self, run_info: pb.RunInfo) -> ScriptSession:
        self._session = ScriptSession(run_info, self._model)
        self._session.trainer = self
        return self._session

    def work(
        self, assignment: pb.Assignment, inputs: Inputs, hooks: AlgorithmHooks, check: Check
    ) -> pb.Update:
        check()
        self._work_items.put(RoundWork(self._session, copy.copy(assignment), inputs, check))
        if isinstance(outcome := self._answers.get(), Exception):
            raise outcome
        check()  # a script that was told so may have cut the round short
        return outcome

    def _serve(self, worker: Worker) -> None:
        try:
            worker.serve()
        except BaseException as failure:
            self._work_items.put(failure)
        else:
            self._work_items.put(None)


class _FinalRecord(BaseModel):
    """Which global is the run's result, for a script that starts again after the end."""

    welcome: str
    """The RunInfo, in hexadecimal, under the key that released state folders have."""
    model: Blob
    personal: Blob | None = None


def _record_final(state: WorkerFolder, work: RoundWork) -> bool:
    """Record the result if the work brings it, as one with no round_id does. Says if it did."""
    if work.assignment.HasField("round_id"):
        state.final.unlink(missing_ok=True)
        return False
    run_info = work.session.run_info.SerializeToString().hex()
    given = work.assignment
    personal = Blob.if_named(given.personal) or Blob.if_named(given.initial_personal)
    record = _FinalRecord(welcome=run_info, model=Blob.from_proto(given.start), personal=personal)
    files.write_record(state.final, record)
    return True


def _restore_final(state: WorkerFolder, model: nn.Module) -> None:
    """Load the recorded result, for a script whose coordinator is gone."""
    if not (state.final.exists() and _load_final(state, model)):
        raise FedstrideError(
            "The job is done, but this site does not hold its final model. Run the coordinator "
            "again, and then this script."
        )
    log.warning(
        "the coordinator is gone, so this is the final model as this site last heard of it; if the "
        "run has been extended since, run the coordinator again"
    )


def _load_final(state: WorkerFolder, model: nn.Module) -> bool:
    record, store = files.read_record(state.final, _FinalRecord), GlobalStore(state)
    session = ScriptSession(pb.RunInfo.FromString(bytes.fromhex(record.welcome)), model)
    if not session.has_frozen and (frozen := store.find(session.frozen)):
        session.load_frozen(frozen)
    path, personal = store.find(record.model), record.personal and store.find(record.personal)
    if not (session.has_frozen and path) or (record.personal and not personal):
        return False
    load_inputs(session.weights, Inputs(path, state={"personal": personal} if personal else {}))
    return True
