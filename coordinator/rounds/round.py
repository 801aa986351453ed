"""The life of one round. No I/O: events and the time go in, a decision and its reason come out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from fedstride.common.job.schema import Workers
from fedstride.common.logs import listing, log
from fedstride.common.privacy.masks import Mask
from fedstride.common.tensors.deltas import Lengths
from fedstride.coordinator.rounds.requests import Asked, OwnTraining, Request
from fedstride.coordinator.rounds.roster import Roster
from fedstride.proto import federation_pb2 as pb


@dataclass(frozen=True)
class Wait:
    reason: str


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class Halt:
    reason: str


@dataclass(frozen=True)
class Retry:
    reason: str


type Decision = Wait | Close | Halt


class Seat(NamedTuple):
    attempt: int
    since: float


class Draw(NamedTuple):
    """Seats that are settled outside the round, and that nobody else may take."""

    names: Sequence[str]
    quorum: int


class _Review(NamedTuple):
    """What tells whether the seats must be looked at again."""

    changes: int
    """The roster's."""
    heard: float
    seated: float
    """The earliest times at which an expected worker was last heard, and took its seat."""


class Round:
    """Seats workers and collects their answers. With a `request`, no global is trained."""

    def __init__(
        self,
        number: int,
        rules: Workers,
        seed: int,
        roster: Roster,
        *,
        request: Request | None = None,
        needs_quorum: bool = True,
        draw: Draw | None = None,
        find_outliers: Callable[[Round], dict[str, str]] | None = None,
        attempt: int = 0,
    ) -> None:
        self.number, self.request, self.trains = number, request, request is None
        self._needs_quorum, self._find_outliers = needs_quorum, find_outliers
        self.is_own = isinstance(request, OwnTraining)
        self._wanted = "updates" if self.trains else "models" if self.is_own else "scores"
        self.seats: dict[str, Seat] = {}
        self.given: dict[str, pb.Assignment] = {}
        """In asynchronous rounds, each site's own assignment."""
        self.accepted: dict[str, pb.Update] = {}
        self.rejected: dict[str, str] = {}
        self.reports: dict[str, pb.Update] = {}
        """The accepted updates, and those rejected for their tensors alone."""
        self.seconds: dict[str, float] = {}
        """How long each accepted update took to come."""
        self.moves: dict[str, Lengths] = {}
        """How far each accepted update moved, unless masks hide that."""
        self.closed = False
        self.bytes_up = self.bytes_down = 0
        self._rules, self._seed, self._roster = rules, seed, roster
        self.attempt, self._draw = attempt, draw
        self.residue: Sequence[Mask] = ()
        """Under secure aggregation, the masks that cancel those left in the sum."""
        everyone = max(len(roster.members), rules.quorum or 1)
        self._size = rules.per_round if self.trains and rules.per_round else everyone
        # Scores that stand beside the result are worth a longer wait than a round's update, and a
        # site's own training takes as long as many rounds.
        deadline = math.inf if rules.deadline is None or self.is_own else rules.deadline
        self._deadline = deadline if self.trains else deadline + rules.lease
        self._expected: dict[str, None] = {}
        """Those who are waited for, in the order of their seats."""
        self._review: _Review | None = None
        self._ranked: list[str] | None = None

    def __str__(self) -> str:
        if self.trains:
            return f"round {self.number}"
        if isinstance(self.request, Asked):
            return "the analysis"
        work = "sites' own training" if self.is_own else "scoring"
        return f"the {work} after round {self.number - 1}"

    @property
    def quorum(self) -> int:
        if self._draw:
            return self._draw.quorum
        quorum = self._rules.quorum or (self._rules.per_round or len(self.seats)) // 2 + 1
        if self.trains:
            return quorum
        return min(quorum, len(self.seats)) if self._needs_quorum else 0

    @property
    def unanswered(self) -> list[str]:
        return [name for name in self.seats if self._is_open(name)]

    def wants(self, name: str) -> bool:
        return not self.closed and name in self.seats and self._is_open(name)

    def accept(self, name: str, update: pb.Update, move: Lengths | None = None) -> None:
        assert self.wants(name)
        self.accepted[name] = self.reports[name] = update
        self._expected.pop(name, None)
        if move:
            self.moves[name] = move

    def reject(self, name: str, reason: str, report: pb.Update | None = None) -> None:
        assert self.wants(name)
        self.rejected[name] = reason
        self._expected.pop(name, None)
        log.warning("%s rejected the update of %s: %s", self, name, reason)
        if report is not None:
            self.reports[name] = report

    def advance(self, now: float) -> Decision:
        """Seat whoever is needed, then decide. An answer alone costs no look at the other seats."""
        if self._needs_review(now):
            self._fill_seats(now)
        for name in sorted(self._roster.declined.keys() & self.seats.keys()):
            if self._is_open(name):
                self.reject(name, self._roster.declined[name])
        short = self.quorum - len(self.accepted) - len(self._expected)
        if short > 0 and self._may_replace():
            alive = (name for name in self._reserves() if not self._roster.absence(name, now))
            if replacements := list(islice(alive, short)):
                self._seat(replacements, now)
                self._find_expected(now)

        if self._expected:
            return Wait(f"{self} is waiting for {self._wanted} from {listing(self._expected)}")
        if outliers := self._find_outliers(self) if self._find_outliers else {}:
            for name, reason in sorted(outliers.items()):
                self.reject(name, reason, self.accepted.pop(name))
            return self.advance(now)
        has_quorum = len(self.accepted) >= self.quorum
        decision = self._close(now) if has_quorum else self._without_quorum(now)
        self.closed = not isinstance(decision, Wait)
        return decision

    def excuse(self, name: str, now: float) -> str | None:
        """Why the round would close without this seated worker."""
        is_late = now - self.seats[name].since > self._deadline
        return self._roster.absence(name, now) or ("past the deadline" if is_late else None)

    def _is_open(self, name: str) -> bool:
        return name not in self.accepted and name not in self.rejected

    def _needs_review(self, now: float) -> bool:
        """Whether the roster has changed, or a lease or a deadline may have run out."""
        if not (last := self._review) or last.changes != self._roster.changes:
            return True
        return now - last.heard > self._roster.lease or now - last.seated > self._deadline

    def _fill_seats(self, now: float) -> None:
        self._unseat_revoked()
        self._ranked = None
        if self._draw:
            members = [name for name in self._draw.names if name in self._roster.members]
            self._seat([name for name in members if name not in self.seats], now)
        elif (vacant := self._size - len(self.seats)) > 0:
            self._seat(self._reserves()[:vacant], now)
        self._find_expected(now)

    def _find_expected(self, now: float) -> None:
        self._expected = {name: None for name in self.unanswered if not self.excuse(name, now)}
        seated = min((self.seats[name].since for name in self._expected), default=math.inf)
        heard = self._roster.last_heard(self._expected)
        self._review = _Review(self._roster.changes, heard, seated)

    def _may_replace(self) -> bool:
        # When every chosen update is needed, the result must not depend on who was up.
        is_open_to_all = self._rules.quorum is None and self._rules.per_round is None
        return not self._draw and (is_open_to_all or self.quorum < self._size)

    def _reserves(self) -> list[str]:
        """The members without a seat, in the order of the draw."""
        if self._ranked is None:
            others = (name for name in self._roster.members if name not in self.seats)
            self._ranked = self._roster.ranked(others, self._seed, self.number)
        return self._ranked

    def _seat(self, names: list[str], now: float) -> None:
        if names:
            self.attempt += 1
            self.seats.update(dict.fromkeys(names, Seat(self.attempt, now)))
            self._ranked = self._ranked and [x for x in self._ranked if x not in self.seats]

    def _unseat_revoked(self) -> None:
        for name in self.seats.keys() - self._roster.members.keys():
            del self.seats[name]
            for answers in (self.accepted, self.rejected, self.reports):
                answers.pop(name, None)

    def _close(self, now: float) -> Wait | Close:
        if self._draw and not self._draw.quorum:  # or an outage would spend the budget on noise
            absent = [name for name in self._roster.members if self._roster.absence(name, now)]
            if 2 * len(absent) >= len(self._roster.members):
                needs = f"round {self.number} needs over half of the workers up"
                return Wait(f"{needs}, and is waiting for {listing(absent)}")
        return Close()

    def _without_quorum(self, now: float) -> Wait | Halt:
        def why(name: str) -> str | None:
            return self.excuse(name, now) if name in self.seats else self._roster.absence(name, now)

        possible = self.unanswered
        if self._may_replace():
            possible += [name for name in self._reserves() if name not in self._roster.declined]
        has = f"{self} has {len(self.accepted)} of the {self.quorum} {self._wanted} it needs"
        if len(self.accepted) + len(possible) >= self.quorum:
            return Wait(f"{has}, and is waiting for {listing(possible, why=why)}")
        if self._draw and not self.rejected:
            return Halt(f"{has}: a worker in its secure sum was revoked, so roll it back")
        if not self.rejected:
            return Wait(f"{has}, and is waiting for more workers to be invited and join")
        refusals = [f"{name} ({reason})" for name, reason in sorted(self.rejected.items())]
        return Halt(f"{has} and can never get the rest. Rejected: {listing(refusals, most=3)}")
