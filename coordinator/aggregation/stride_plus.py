"""The coordinator's half of `stride-plus`: it passes the sketch on, and sets the momentum."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedstride.common.algorithm import Algorithm, Block, GlobalRound
from fedstride.common.logs import log
from fedstride.common.sketches import SKETCH, room_for_sketches
from fedstride.common.tensors.dtypes import Array
from fedstride.coordinator.aggregation.projection import WIDTH, Projection, cosines, lengths


class Sketching(Algorithm):
    """Asks the sites for sketches of their layers' inputs, and sends the mean back."""

    coarse_sums = (SKETCH,)
    precondition = True

    def declare_sums(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Sequence[int]]:
        size = room_for_sketches(shapes.values(), self.update_bytes)
        return {SKETCH: [size]} if size and self.precondition else {}

    def conclude(self, closing: GlobalRound) -> None:
        sketch = closing.sums.get(SKETCH, np.zeros(0))
        self.arrays = {SKETCH: sketch.astype(np.float16)} if sketch.any() else {}


class StridePlus(Sketching):
    """Ramps the momentum up, and restarts it more slowly whenever it stops helping.

    A move leads from one round's mean to the next. Workers with old anchors cannot supply all of
    the momentum, so the global is `ahead` of the mean by the rest.
    """

    looks_ahead = True
    averages = True
    first_ramp: float = 4
    """Rounds until the momentum is 1/2. The first moves are large, and soon out of date."""
    slowing, longest_ramp = 4, 256
    """What each restart multiplies the ramp by, and its limit."""
    remembered = 24
    """How many earlier moves each is compared with."""
    reversal = -0.2
    """The globals oscillate if a move's cosine with an earlier one is below this."""
    growth = 1.5
    """They blow up if a move overshoots, and is this many times the longest earlier one."""
    rise = 0.4
    """The most that the alignment gains in a round, so that no one odd move lifts the pace far."""
    least_backoff = 0.3
    """While the moves overshoot, the pace is multiplied by ever less, down to this."""

    def __init__(self, momentum: float, precondition: bool) -> None:
        self.momentum, self.precondition = momentum, precondition

    def prepare(self, closing: GlobalRound) -> None:
        self._age = self.numbers.get("age", 0.0)  # rounds since the start, or the last restart
        self._ramp = self.numbers.get("ramp", self.first_ramp)
        absent = 0 if self.may_see_buffers else 1 - closing.turnout  # no buffer is extrapolated
        self._ahead = self._momentum_at(self._age + 1) * absent
        self._move = Projection()
        if self._ahead or self.numbers.get("ahead"):
            self.keeps = ("lead",)  # the global, minus the mean that it was made from

    def combine(self, block: Block) -> Array:
        move = block.mean - block.start
        if not self.keeps:
            self._move.add(move)
            return block.mean
        move += block.kept["lead"]
        self._move.add(move)
        block.kept["lead"] = self._ahead * move
        return block.mean + block.kept["lead"]

    def conclude(self, closing: GlobalRound) -> None:
        move = self._move.totals
        if closing.part < 1:  # asynchronous rounds add up, until there is an update for each site
            kept, sketch = self.kept_arrays, closing.sums.get(SKETCH, np.zeros(0))
            move, sketch = move + kept.get("move", 0), sketch + kept.get("sketch", 0)
            if (part := self.numbers.get("part", 0.0) + closing.part) < 1:
                self.kept_arrays |= {"move": move, "sketch": sketch}
                self.numbers["part"] = part
                return
            # A sketch holds its own weight, so any scale within float16's range will do.
            closing = replace(closing, sums={SKETCH: sketch / np.abs(sketch).max(initial=1e-30)})
        super().conclude(closing)
        earlier = self.kept_arrays.get("moves", np.zeros((1, WIDTH)))  # the latest first
        # What the gradients added to the momentum. While it points on, the steps are too short.
        applied = self.numbers.get("momentum", 0.0) + self.numbers.get("ahead", 0.0)
        alignment = float(cosines(move - applied * earlier[0], earlier[:1])[0])
        alignment = min(alignment, self.numbers.get("alignment", 0.0) + self.rise)
        backoff = self.numbers.get("backoff", 1.0) * math.exp(alignment)
        self._age += 1
        if self._needs_restart(move, earlier, alignment):
            if self.momentum and self._ramp < self.longest_ramp:
                log.info("round %d: the run oscillates, so the momentum restarts", closing.number)
            self._ramp = min(self._ramp * self.slowing, self.longest_ramp)
            self._age, earlier = 0, earlier[:0]
        self.kept_arrays = {"moves": np.vstack([move, earlier])[: self.remembered]}
        self.numbers = {
            "age": self._age,
            "ramp": self._ramp,
            "ahead": self._ahead,
            "momentum": max(0.0, self._momentum_at(self._age) - self._ahead),
            "alignment": alignment,
            "backoff": min(1.0, max(self.least_backoff, backoff)),
        }

    def _needs_restart(self, move: Array, earlier: Array, alignment: float) -> bool:
        has_grown = len(earlier) > 2 and lengths(move) > self.growth * lengths(earlier).max()
        return bool((has_grown and alignment < 0) or cosines(move, earlier).min() < self.reversal)

    def _momentum_at(self, age: float) -> float:
        return min(self.momentum, age / (age + self._ramp))
