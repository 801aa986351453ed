"""The mean of masked updates, a block at a time."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedstride.common import masks
from fedstride.common.blobs import Bytes
from fedstride.common.errors import Halted
from fedstride.common.fixed_point import FixedPoint
from fedstride.common.moves import shares
from fedstride.common.numbers import Array
from fedstride.common.packing import Span
from fedstride.coordinator.aggregate import moved
from fedstride.coordinator.round import Round


class MaskedMean:
    def __init__(
        self, fixed: FixedPoint, round_: Round, paths: Mapping[str, Path], start: Path
    ) -> None:
        if len(paths) < 2:
            raise Halted(
                f"only one site of round {round_.number} has examples, so the secure sum would be "
                "its update",
                "Check the sites' data, or choose more workers for each round.",
            )
        self._fixed, self._paths, self._start = fixed, list(paths.values()), start
        self._residue = round_.residue
        # The dropouts had their shares too.
        peers = round_.reports.keys() - round_.rejected.keys()
        examples = {name: round_.reports[name].examples for name in peers}
        by_name = shares(examples)
        self._share = math.fsum(by_name[name] for name in paths)

    def block(self, span: Span) -> Bytes:
        return moved(span, self._start, self._move(span))

    def total(self, span: Span) -> Array:
        """The sum of the moves, where all weigh alike."""
        return np.multiply(self._move(span), len(self._paths), dtype="f8")

    def _move(self, span: Span) -> Array:
        words = self._fixed.words[span]
        total = words.values(self._paths[0]).copy()
        for path in self._paths[1:]:
            total += words.values(path)
        masks.apply(self._residue, words.start, total)
        return self._fixed.decode(span, total, self._share)
