"""Runs the worker loop on a thread, so that the script can iterate over its work.

The two take turns with the model. Whenever one has it, the other is waiting.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from torch import nn

from fedstride.joining.session import RoundWork, ScriptSession
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.loop import Worker
from fedstride.worker.training.hooks import AlgorithmHooks, Check, Inputs


class _Stop(Exception):
    """Ends the worker's thread, whether it waits for the coordinator or for the script."""


class WorkerThread:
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
        self._work_items.put(RoundWork(self._session, assignment, inputs, check))
        if isinstance(outcome := self._answers.get(), Exception):
            raise outcome
        check()  # a script that was told so may have cut the round short
        return outcome

    def _serve(self, worker: Worker) -> None:
        try:
            worker.serve(stay=False, wants_result=True)
        except BaseException as failure:
            self._work_items.put(failure)
        else:
            self._work_items.put(None)
