"""Finds what is wrong with an update, before it can touch the sum."""

from pathlib import Path

import numpy as np

from fedstride.common import limits
from fedstride.common.blobs import DIGEST, Bytes
from fedstride.common.manifest import Manifest
from fedstride.common.numbers import is_floating, widen
from fedstride.common.packing import Packing, Span
from fedstride.proto import federation_pb2 as pb


def report_defect(update: pb.Update, manifest: Manifest) -> str | None:
    """What can be told before any tensor is sent."""
    if update.defect:
        return update.defect[: limits.REASON_LENGTH]
    if update.manifest_digest != manifest.digest:
        return "its tensors' names, shapes or dtypes are not the model's"
    for carried in ("residual", "memory"):
        if update.HasField(carried) and not DIGEST.fullmatch(getattr(update, carried).digest):
            return f"its {carried} has no digest"
    if (examples := max(update.examples, update.test_examples)) > limits.EXAMPLES:
        return f"it claims {examples} examples; the limit is {limits.EXAMPLES}"
    if len(update.test) > limits.METRICS:
        return f"it has {len(update.test)} metrics; the limit is {limits.METRICS}"
    if any(len(name) > limits.METRIC_NAME_LENGTH for name in update.test):
        return f"it has a metric whose name is over {limits.METRIC_NAME_LENGTH} characters"
    return None


class Inspection:
    """Follows an update's chunks, for a NaN or an infinity that the global does not hold."""

    def __init__(self, packing: Packing, start: Path) -> None:
        self._offset = 0
        self.defect: str | None = None
        self._packing, self._start = packing, start

    def add(self, chunk: Bytes) -> None:
        offset, self._offset = self._offset, self._offset + len(chunk)
        for span in self._packing.spans_within(offset, self._offset):
            if is_floating(span.dtype) and not self.defect:
                piece = memoryview(chunk)[span.start - offset : span.stop - offset]
                self.defect = self._new_infinity(span, piece)

    def _new_infinity(self, span: Span, piece: Bytes) -> str | None:
        values = widen(piece, span.dtype)
        finite = np.isfinite(values)
        if finite.all():
            return None
        with self._start.open("rb") as file:
            file.seek(span.start)
            held = widen(file.read(len(piece)), span.dtype)
        allowed = finite | (values == held) | (np.isnan(values) & np.isnan(held))
        if allowed.all():
            return None
        first = int(allowed.argmin())
        name = self._packing.name_at(span, first)
        return f"tensor {name} holds {'NaN' if np.isnan(values[first]) else 'an infinity'}"
