"""Turns the worker loop inside out: it runs on a thread, and the script iterates over its work.

The two take turns with the model. Whenever one has it, the other is waiting.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from torch import nn

from fedstride.joining.engagement import Errand, ScriptEngagement
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.loop import Worker
from fedstride.worker.steering import Inputs, Steering


class _Stop(Exception):
    """Ends the worker's thread, whether it waits for the coordinator or for the script."""


class Relay:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._errands: SimpleQueue[Errand | BaseException | None] = SimpleQueue()
        self._answers: SimpleQueue[pb.Update | Exception] = SimpleQueue()

    # On the script's thread.

    @contextmanager
    def running(self, worker: Worker) -> Iterator[None]:
        thread = threading.Thread(target=self._serve, args=(worker,), name="worker", daemon=True)
        thread.start()
        try:
            yield
        finally:
            worker.link.orders.fail(_Stop())
            self.answer(_Stop())
            thread.join()

    def errands(self) -> Iterator[Errand]:
        """Until the job is done. Each needs an answer."""
        while (message := self._errands.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            yield message

    def answer(self, outcome: pb.Update | Exception) -> None:
        self._answers.put(outcome)

    # On the worker's thread.

    def engage(self, welcome: pb.Welcome) -> ScriptEngagement:
        self._engagement = ScriptEngagement(welcome, self._model)
        self._engagement.trainer = self
        return self._engagement

    def work(
        self,
        assignment: pb.Assignment,
        inputs: Inputs,
        steering: Steering,
        check: Callable[[], None],
    ) -> pb.Update:
        check()
        self._errands.put(Errand(self._engagement, assignment, inputs, check))
        if isinstance(outcome := self._answers.get(), Exception):
            raise outcome
        check()  # a script that was told so may have cut the round short
        return outcome

    def _serve(self, worker: Worker) -> None:
        try:
            worker.serve(stay=False, wants_result=True)
        except BaseException as failure:
            self._errands.put(failure)
        else:
            self._errands.put(None)
