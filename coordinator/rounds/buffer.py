"""The one open round of an asynchronous run, in which each site has an assignment of its own.

No I/O. An answer stays in `accepted` or `rejected` until the run takes it.
"""

from fedstride.common.job.schema import Workers
from fedstride.common.logs import listing, log
from fedstride.common.tensors.deltas import Lengths
from fedstride.coordinator.rounds.roster import Roster
from fedstride.coordinator.rounds.round import Round, Seat
from fedstride.proto import federation_pb2 as pb


class OpenRound(Round):
    def __init__(self, number: int, rules: Workers, roster: Roster) -> None:
        super().__init__(number, rules, 0, roster)

    @property
    def unanswered(self) -> list[str]:
        return [name for name in self.given if self.wants(name)]

    def wants(self, name: str) -> bool:
        is_answered = name in self.accepted or name in self.rejected
        return not self.closed and name in self.given and not is_answered

    def give(self, name: str, assignment: pb.Assignment, now: float) -> None:
        self.given[name], self.seats[name] = assignment, Seat(assignment.round_id.attempt, now)
        self.accepted.pop(name, None)
        self.rejected.pop(name, None)

    def release(self, name: str) -> None:
        for held in (self.given, self.seats, self.accepted, self.rejected):
            held.pop(name, None)

    def accept(self, name: str, update: pb.Update, move: Lengths | None = None) -> None:
        self.accepted[name] = self.reports[name] = update
        if move:
            self.moves[name] = move

    def reject(self, name: str, reason: str, report: pb.Update | None = None) -> None:
        self.rejected[name] = reason
        log.warning("%s rejected the update of %s: %s", self, name, reason)

    def waiting(self, held: int, size: int, now: float) -> str:
        names = [
            f"{name} ({why})" if (why := self.excuse(name, now)) else name
            for name in self.unanswered
        ]
        return f"{self} has {held} of its {size} updates, and any of {listing(names)} may be next"
