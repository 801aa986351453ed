"""Tells a run that has blown up from one that is merely noisy."""

import math
import statistics
from collections.abc import Iterable

FACTOR = 1000


class Watch:
    """Compares each kind of loss with the untrained model's, which it keeps in `first_losses`."""

    def __init__(self, first_losses: dict[str, float]) -> None:
        self._first = first_losses

    def calibrate(self, kind: str, losses: Iterable[float]) -> None:
        if finite := [abs(loss) for loss in losses if math.isfinite(loss)]:
            self._first.setdefault(kind, max(finite))

    def alarm(self, kind: str, losses: Iterable[float]) -> str | None:
        """Judges the median site, so that one bad site cannot stop the run."""
        ranked = [math.inf if math.isnan(loss) else loss for loss in losses]
        if kind not in self._first or not ranked:
            return None
        loss, first = statistics.median_low(ranked), self._first[kind]
        if loss <= FACTOR * max(first, 1.0):
            return None
        now = f"{loss:.3g}" if math.isfinite(loss) else "no longer finite"
        return f"the {kind} loss started at {first:.3g} and is {now}"
