"""Lets a site take the steps that fit into `local.seconds`."""

import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedstride.common.algorithm import LocalRound

_FORM = struct.Struct("<Q")
_FIRST_GUESS = 3  # steps, so that the algorithm looks at the first ones


class StepTimer:
    """`step_seconds` is what a step takes on a simulation's clock; 0 for the real one."""

    def __init__(self, seconds: float, last: Path | None, step_seconds: float = 0) -> None:
        self._seconds, self._step_seconds = seconds, step_seconds
        self.expected: int = _FORM.unpack(last.read_bytes())[0] if last else _FIRST_GUESS
        """The steps of the site's last round."""
        self.taken, self.done = 0, 0.0
        """The steps so far, and the part of the round that they have used."""

    def state(self) -> bytes:
        return _FORM.pack(self.taken)

    def limit[Batch](self, batches: Iterable[Batch], local: LocalRound) -> Iterator[Batch]:
        """Yield at least one, and set each step's share of the round before it is taken."""
        began, step = time.monotonic(), self._step_seconds or self._seconds / self.expected
        for batch in batches:
            used = self._step_seconds * self.taken or time.monotonic() - began
            used, step = (used, used / self.taken) if self.taken else (0, step)
            is_last = used + 1.5 * step > self._seconds
            until = 1.0 if is_last else max(self.done, (used + step) / self._seconds)
            local.step_share = until - self.done
            self.taken += 1
            yield batch
            self.done = until
            if is_last or self._is_over(began):
                break
        local.steps = self.taken

    def _is_over(self, began: float) -> bool:
        return not self._step_seconds and time.monotonic() - began >= self._seconds
