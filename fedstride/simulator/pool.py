"""Shares a round's sites among runners."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait

from fedstride.launch import processes
from fedstride.proto import federation_pb2 as pb
from fedstride.simulator.site_runner import Answer, SiteRunner, SiteWork
from fedstride.worker.training.task_session import Host


class Pool(ABC):
    size: int

    def open_session(self, run_info: bytes) -> None:
        self._rounds = pb.RunInfo.FromString(run_info).rounds
        self._holders: dict[int, tuple[int, str]] = {}
        """For each site that keeps state, the runner that holds it and an attribute's name."""
        self._start_runners(run_info)

    @abstractmethod
    def _start_runners(self, run_info: bytes) -> None: ...

    @abstractmethod
    def verify(self) -> None:
        """Call `verify` on every runner, while all are idle."""

    @abstractmethod
    def send(self, runner: int, work: SiteWork) -> None: ...

    @abstractmethod
    def receive(self) -> tuple[int, Answer]:
        """The next answer of any runner."""

    def run(self, work_items: Sequence[SiteWork]) -> Iterator[tuple[SiteWork, Answer]]:
        """Yield each site's answer. It goes to the runner with its data, unless another is idle.

        A site that keeps state always goes to the runner that holds it.
        """
        pinned: list[deque[SiteWork]] = [deque() for _ in range(self.size)]
        queues: list[deque[SiteWork]] = [deque() for _ in range(self.size)]
        for work in work_items:
            if work.site.index in self._holders:
                runner, kept = self._holders[work.site.index]
                pinned[runner].append(work._replace(kept=kept))
            else:
                queues[work.site.index % self.size].append(work)
        busy: dict[int, SiteWork] = {}

        def dispatch(runner: int) -> None:
            own = pinned[runner] or queues[runner]
            if queue := own or max(queues, key=len):
                busy[runner] = queue.popleft() if own else queue.pop()
                self.send(runner, busy[runner])

        for runner in sorted(range(self.size), key=lambda each: not queues[each]):
            dispatch(runner)
        while busy:
            runner, answer = self.receive()
            work = busy.pop(runner)
            if answer.kept:
                self._holders[work.site.index] = runner, answer.kept
            dispatch(runner)
            yield work, answer
        assignment = pb.Assignment.FromString(work_items[0].assignment)
        if assignment.round_id.round >= self._rounds:
            self.verify()


class InlinePool(Pool):
    """One runner, in this process."""

    size = 1

    def __init__(self, host: Host) -> None:
        self._host = host

    def _start_runners(self, run_info: bytes) -> None:
        self._runner = SiteRunner(self._host, run_info)

    def verify(self) -> None:
        self._runner.verify()

    def send(self, runner: int, work: SiteWork) -> None:
        self._answer = self._runner.run(work)

    def receive(self) -> tuple[int, Answer]:
        return 0, self._answer


class ProcessPool(Pool):
    """A process for each runner. Make it before this process computes anything."""

    def __init__(self, host: Host, size: int) -> None:
        self.size, self._pipes, self._processes = size, [], []
        for turn in range(size):
            ours, theirs = processes.CONTEXT.Pipe()
            body = partial(_serve, host._replace(turn=turn), theirs)
            self._processes.append(processes.start(f"process {turn}", logging.WARNING, body))
            self._pipes.append(ours)
            theirs.close()

    def _start_runners(self, run_info: bytes) -> None:
        for runner in range(self.size):
            self.send(runner, run_info)

    def verify(self) -> None:
        for runner in range(self.size):
            self.send(runner, None)
        for _ in range(self.size):
            self.receive()

    def send(self, runner: int, work: SiteWork | bytes | None) -> None:
        with self._reporting_failure(runner):
            self._pipes[runner].send(work)

    def receive(self) -> tuple[int, Answer]:
        # With a timeout: the DataLoader processes of a killed runner hold its pipe open.
        while not (ready := wait(self._pipes, timeout=1)):
            for process in self._processes:
                if not process.is_alive():
                    processes.follow_failure(process)
        runner = self._pipes.index(ready[0])  # type: ignore[arg-type]
        with self._reporting_failure(runner):
            return runner, self._pipes[runner].recv()

    @contextmanager
    def _reporting_failure(self, runner: int) -> Iterator[None]:
        try:
            yield
        except EOFError, ConnectionError:
            self._processes[runner].join()
            processes.follow_failure(self._processes[runner])


def _serve(host: Host, pipe: Connection) -> None:
    runner = SiteRunner(host, pipe.recv())
    while True:
        if work := pipe.recv():
            pipe.send(runner.run(work))
        else:
            runner.verify()
            pipe.send(None)
