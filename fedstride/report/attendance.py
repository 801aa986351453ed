"""Who took part, who was slow and what was refused, in memory that does not grow with rounds."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from statistics import median_low

from fedstride.coordinator.run.metrics import Line

MOST_COLUMNS = 80
MOST_SITES = 20
MOST_REASONS = 10

# Slow is over twice as long as the round's median site, and by more than a scheduler's jitter.
_SLOW_FACTOR = 2
_SLOW_MARGIN = 0.1  # seconds


class Mark(IntEnum):
    """What became of a site in a round. A column that spans several rounds shows the worst."""

    UNCHOSEN = 0
    COUNTED = 1
    SLOW = 2
    MISSING = 3
    REFUSED = 4


@dataclass(slots=True)
class SiteRecord:
    strip: bytearray
    tally: list[int] = field(default_factory=lambda: [0] * len(Mark))
    """How many rounds had each mark. A slow round may have counted too."""
    seconds: float = 0
    answers: int = 0

    def stretches(self) -> Iterator[tuple[str, int]]:
        """The strip, as each mark's name and how many columns in a row have it."""
        for mark, columns in itertools.groupby(self.strip):
            yield Mark(mark).name.lower(), len(list(columns))


@dataclass(slots=True)
class Refusal:
    first: int
    last: int = 0
    sites: Counter[str] = field(default_factory=Counter)


class Attendance:
    def __init__(self, rounds: int, invited: Iterable[str]) -> None:
        self.rounds, self.columns = rounds, min(rounds, MOST_COLUMNS)
        self.sites: dict[str, SiteRecord] = defaultdict(lambda: SiteRecord(bytearray(self.columns)))
        self.refusals: dict[str, Refusal] = {}
        self._mark(invited, 0, Mark.UNCHOSEN)

    def add_round(self, line: Line) -> None:
        self._mark(line.workers, line.round, Mark.COUNTED)
        self._mark(line.missing, line.round, Mark.MISSING)
        self._mark(line.rejected, line.round, Mark.REFUSED)
        for name, reason in line.rejected.items():
            refusal = self.refusals.setdefault(reason, Refusal(line.round))
            refusal.last = line.round
            refusal.sites[name] += 1

    def add_times(self, number: int, seconds: dict[str, float]) -> None:
        for name, taken in seconds.items():
            record = self.sites[name]
            record.seconds += taken
            record.answers += 1
        usual = median_low(seconds.values() or [0])
        limit = max(_SLOW_FACTOR * usual, usual + _SLOW_MARGIN)
        self._mark((name for name, taken in seconds.items() if taken > limit), number, Mark.SLOW)

    def totals(self) -> list[int]:
        return [sum(record.tally[mark] for record in self.sites.values()) for mark in Mark]

    def took_part(self) -> int:
        return sum(record.tally[Mark.COUNTED] > 0 for record in self.sites.values())

    def notable(self) -> list[tuple[str, SiteRecord]]:
        """The sites with the most trouble, and then in the order in which they were first seen."""
        return heapq.nlargest(
            MOST_SITES, self.sites.items(), key=lambda item: sum(item[1].tally[Mark.SLOW :])
        )

    def commonest_refusals(self) -> list[tuple[str, Refusal]]:
        return heapq.nlargest(
            MOST_REASONS, self.refusals.items(), key=lambda item: item[1].sites.total()
        )

    def _mark(self, names: Iterable[str], number: int, mark: Mark) -> None:
        column = (number - 1) * self.columns // (self.rounds or 1)
        for name in names:
            record = self.sites[name]
            record.tally[mark] += 1
            if mark and record.strip[column] < mark:
                record.strip[column] = mark
