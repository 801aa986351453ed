"""Who belongs to the run, and who is alive. No I/O: the caller hands in the time."""

from collections.abc import Iterable

from fedstride.common.seeds import derive


class Roster:
    def __init__(self, lease: float) -> None:
        self.lease = lease
        self.members: dict[str, int] = {}
        """Each member's site index. One that is down is still a member, and is still chosen."""
        self.invited: list[str] = []
        self.connected: set[str] = set()
        self.dismissed: set[str] = set()
        """Who knows that the run has ended."""
        self._heard: dict[str, float] = {}
        self._left: dict[str, str] = {}

    def join(self, name: str, index: int, now: float) -> None:
        self.members[name] = index
        self.hear(name, now)

    def hear(self, name: str, now: float) -> None:
        self._heard[name] = now
        self._left.pop(name, None)

    def renew_leases(self, now: float, delay: float) -> None:
        """Start a new lease, after the `delay`, for each worker that is alive."""
        for name in self._heard:
            if not self.absence(name, now):
                self._heard[name] = now + delay

    def leave(self, name: str, reason: str) -> None:
        self._left[name] = reason

    def remove(self, name: str) -> None:
        self.members.pop(name, None)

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
