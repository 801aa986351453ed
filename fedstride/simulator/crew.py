"""Shares a round's sites among players."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait

from fedstride import processes
from fedstride.simulator.player import Answer, Cast, Part, Player


class Crew(ABC):
    size: int

    @abstractmethod
    def engage(self, welcome: bytes) -> None: ...

    @abstractmethod
    def send(self, player: int, part: Part) -> None: ...

    @abstractmethod
    def receive(self) -> tuple[int, Answer]:
        """The next answer of any player."""

    def play(self, parts: Sequence[Part]) -> Iterator[tuple[Part, Answer]]:
        """A site goes to the same player each time, which has its data, unless another is idle."""
        queues: list[deque[Part]] = [deque() for _ in range(self.size)]
        for part in parts:
            queues[part.site.index % self.size].append(part)
        busy: dict[int, Part] = {}

        def occupy(player: int) -> None:
            if queue := queues[player] or max(queues, key=len):
                busy[player] = queue.popleft() if queue is queues[player] else queue.pop()
                self.send(player, busy[player])

        for player in sorted(range(self.size), key=lambda each: not queues[each]):
            occupy(player)
        while busy:
            player, answer = self.receive()
            part = busy.pop(player)
            occupy(player)
            yield part, answer


class Solo(Crew):
    """One player, in this process."""

    size = 1

    def __init__(self, cast: Cast) -> None:
        self._cast = cast

    def engage(self, welcome: bytes) -> None:
        self._player = Player(self._cast, 0, welcome)

    def send(self, player: int, part: Part) -> None:
        self._answer = self._player.play(part)

    def receive(self) -> tuple[int, Answer]:
        return 0, self._answer


class LocalCrew(Crew):
    """A process for each player. Make it before this process computes anything."""

    def __init__(self, cast: Cast, size: int) -> None:
        self.size, self._pipes, self._processes = size, [], []
        for turn in range(size):
            ours, theirs = processes.CONTEXT.Pipe()
            body = partial(_serve, cast, turn, theirs)
            self._processes.append(processes.start(f"process {turn}", logging.WARNING, body))
            self._pipes.append(ours)
            theirs.close()

    def engage(self, welcome: bytes) -> None:
        for player in range(self.size):
            self._tell(player, welcome)

    def send(self, player: int, part: Part) -> None:
        self._tell(player, part)

    def receive(self) -> tuple[int, Answer]:
        # With a timeout: the DataLoader processes of a killed player hold its pipe open.
        while not (ready := wait(self._pipes, timeout=1)):
            for process in self._processes:
                if not process.is_alive():
                    processes.follow_failure(process)
        player = self._pipes.index(ready[0])  # type: ignore[arg-type]
        with self._following(player):
            return player, self._pipes[player].recv()

    def _tell(self, player: int, message: object) -> None:
        with self._following(player):
            self._pipes[player].send(message)

    @contextmanager
    def _following(self, player: int) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self._processes[player].join()
            processes.follow_failure(self._processes[player])


def _serve(cast: Cast, turn: int, pipe: Connection) -> None:
    player = Player(cast, turn, pipe.recv())
    while True:
        pipe.send(player.play(pipe.recv()))
