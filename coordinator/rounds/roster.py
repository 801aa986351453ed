"""Who belongs to the run, and who is alive. No I/O: the caller hands in the time."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fedstride.common.seeds import derive


class Progress(NamedTuple):
    """How far a worker is with its assignment, and since when."""

    step: int
    batches: int
    since: float

    def stalled(self, now: float, lease: float) -> float:
        """The seconds for which it has not moved, once those are more than a lease."""
        return now - self.since if now - self.since > lease else 0


class Roster:
    def __init__(self, lease: float) -> None:
        self.lease = lease
        self.members: dict[str, int] = {}
        """Each member's site index. One that is down is still a member, and is still chosen."""
        self.invited: list[str] = []
        self.connected: set[str] = set()
        self.dismissed: set[str] = set()
        """Who knows that the run has ended."""
        self.declined: dict[str, str] = {}
        """Why each has given the job up. It is alive, and is not waited for."""
        self.failures: dict[str, tuple[str, str]] = {}
        """The reason and any traceback of each one's last failure, even if it is back."""
        self.waiting: dict[str, str] = {}
        """Why each is not ready, where that is up to its owner."""
        self.askers: set[str] = set()
        """Those whose owners approve each job, and who may therefore fetch its source."""
        self.code: dict[str, str] = {}
        """The digest of what each runs, if that is not the job's; empty if it does not say."""
        self.progress: dict[str, Progress] = {}
        self.changes = 0
        """Grows when a worker joins, leaves, comes back or is removed."""
        self._heard: dict[str, float] = {}
        self._left: dict[str, str] = {}

    def join(self, name: str, index: int, now: float) -> None:
        self.members[name] = index
        self.changes += 1
        self.hear(name, now)

    def hear(self, name: str, now: float) -> None:
        self.changes += bool(self.absence(name, now))
        self._heard[name] = now
        self._left.pop(name, None)

    def note_progress(self, name: str, step: int, batches: int, now: float) -> None:
        if self.progress.get(name, ())[:2] != (step, batches):
            self.progress[name] = Progress(step, batches, now)

    def renew_leases(self, now: float, delay: float) -> None:
        """Start a new lease, after the `delay`, for each worker that is alive."""
        for name in self._heard:
            if not self.absence(name, now):
                self._heard[name] = now + delay

    def leave(self, name: str, reason: str) -> None:
        self._left[name] = reason
        self.changes += 1

    def remove(self, name: str) -> None:
        self.members.pop(name, None)
        self.changes += 1

    def last_heard(self, names: Iterable[str]) -> float:
        """When the one that has been silent for longest was heard."""
        return min((self._heard[name] for name in names), default=math.inf)

    def absence(self, name: str, now: float) -> str | None:
        """Why the worker is not waited for, or None if it is alive."""
        if name in self._left:
            return f"left: {self._left[name]}"
        if name not in self._heard:
            return "not connected"
        if now - self._heard[name] > self.lease:
            return f"silent for over {self.lease:g} s"
        return None

    def ranked(self, names: Iterable[str], seed: int, number: int) -> list[str]:
        """The order of the draw for a round. A member's rank does not depend on the others."""
        return sorted(names, key=lambda name: derive(seed, "draw", number, self.members[name]))
