"""Orders simulated sites' answers by when they would come, on a clock of the simulation's own."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedstride.common.errors import FedstrideError
from fedstride.common.storage.blobs import Blob
from fedstride.proto import federation_pb2 as pb
from fedstride.simulator.site_runner import Answer, SiteWork


class Speeds(NamedTuple):
    step_seconds: Sequence[float] = ()
    """What a step takes at each site, or one number for all. Empty if the clock is the real one."""
    round_trip: float = 0
    """What each assignment takes beside its steps."""

    def check(self, sites: int) -> None:
        if len(self.step_seconds) not in (0, 1, sites):
            raise FedstrideError(
                f"--step-seconds takes one number, or one for each of {sites} sites."
            )
        if self.round_trip and not self.step_seconds:
            raise FedstrideError("--round-trip does nothing without --step-seconds.")

    def of(self, index: int) -> float:
        return self.step_seconds[index % len(self.step_seconds)] if self.step_seconds else 0


class VirtualClock:
    def __init__(self, speeds: Speeds) -> None:
        self.now, self._speeds = 0.0, speeds
        self._coming: list[tuple[float, int, SiteWork, Answer]] = []
        self._started: set[tuple[str, bytes]] = set()
        self._order = itertools.count()

    def has_started(self, name: str, assignment: pb.Assignment) -> bool:
        return (name, assignment.round_id.SerializeToString()) in self._started

    def add(self, work: SiteWork, answer: Answer) -> None:
        """With no speeds given, all steps take the same time."""
        steps = pb.UploadPart.FromString(answer.first).update.steps
        seconds = self._speeds.round_trip + steps * (self._speeds.of(work.site.index) or 1)
        answer = answer._replace(seconds=seconds) if self._speeds.step_seconds else answer
        self._started.add(_key(work))
        heapq.heappush(self._coming, (self.now + seconds, next(self._order), work, answer))

    def advance(self, at_most: float) -> tuple[SiteWork, Answer] | None:
        """Move on to the next answer, unless that is more than so many seconds away."""
        if self._coming[0][0] > self.now + at_most:
            self.now += at_most
            return None
        self.now, _, work, answer = heapq.heappop(self._coming)
        self._started.discard(_key(work))
        return work, answer

    def site_state(self) -> Iterator[Blob]:
        """What the answers that are on their way name, and so what the store must keep."""
        for *_, answer in self._coming:
            yield from map(
                Blob.from_proto, pb.UploadPart.FromString(answer.first).update.state.values()
            )


def _key(work: SiteWork) -> tuple[str, bytes]:
    return work.site.name, pb.Assignment.FromString(work.assignment).round_id.SerializeToString()
