"""A site's class counts, which are made on the device of the outputs."""

import numpy as np
import torch
from torch import Tensor

from fedstride.common.errors import SharedError
from fedstride.common.scoring.grid import Grid
from fedstride.common.scoring.probabilities import Probabilities
from fedstride.common.scoring.tally import MAX_CONFUSION_CLASSES, Kind
from fedstride.common.tensors.dtypes import Array

_SKIPPED = -100  # as in cross entropy
_LARGEST = 1e37  # stands for an infinite logit, and leaves room for differences


class ClassCounts:
    """Takes blocks of float32 logits that have a row for each class or label."""

    def __init__(self, kind: Kind, columns: int, grid: Grid | None) -> None:
        self._kind = kind
        self._flags = dict.fromkeys(("not_finite", "logits", "thresholded"), 0)
        self._totals = np.zeros((4, columns), np.int64)  # hits, predictions, targets, rows
        has_confusion = kind == "classes" and columns <= MAX_CONFUSION_CLASSES
        self._confusion = np.zeros((columns, columns), np.int64) if has_confusion else None
        self._probabilities = Probabilities(grid) if grid else None

    def add(self, logits: Tensor, targets: Tensor) -> None:
        """`targets` has the shape of `logits`, or is one row of class numbers."""
        exclusive = len(targets) != len(logits)
        if targets.dtype in (torch.uint16, torch.uint32, torch.uint64):
            targets = targets.long()  # torch can do little else with these
        known = _known(targets, len(logits) if exclusive else 2)
        if known is not None and len(targets) == 1:
            logits, targets, known = logits[:, known[0]], targets[:, known[0]], None
        logits = logits if known is None else logits.masked_fill(~known, 0)
        if not logits.numel():
            return
        low, high = (float(end) for end in torch.aminmax(logits))
        if np.isnan(low):
            self._flags["not_finite"] = 1
            return
        if low < -_LARGEST or high > _LARGEST:
            logits = logits.clamp(-_LARGEST, _LARGEST)
        if low < 0 or high > 1 or (exclusive and (logits.sum(0) - 1).abs().max() > 0.02):
            self._flags["logits"] = 1
        if self._kind == "classes":
            self._add_classes(logits, targets[0].long())
        elif exclusive:
            self._add_labels(logits[1:] - logits[:1], targets == 1, known)
        else:
            self._flags["thresholded"] = 1
            self._add_labels(logits, targets == 1, known)

    def _add_labels(self, logits: Tensor, truth: Tensor, known: Tensor | None) -> None:
        predicted = logits > 0
        self._totals[:3] += _host(torch.stack([predicted & truth, predicted, truth]).sum(2))
        self._totals[3] += logits.shape[1] if known is None else _host(known.sum(1))
        if self._probabilities:
            mask = None if known is None else _host(known)
            self._probabilities.add_labels(_host(logits), _host(truth), mask)

    def _add_classes(self, logits: Tensor, labels: Tensor) -> None:
        classes = len(logits)
        predicted = _argmax(logits)
        if self._confusion is None:
            for row, values in enumerate((labels[labels == predicted], predicted, labels)):
                self._totals[row] += _host(torch.bincount(values, minlength=classes))
        else:
            cells = torch.bincount(predicted.add(labels, alpha=classes), minlength=classes**2)
            confusion = _host(cells).reshape(classes, classes)
            self._confusion += confusion
            self._totals[:3] += confusion.diagonal(), confusion.sum(0), confusion.sum(1)
        self._totals[3] += len(labels)
        if self._probabilities:
            self._probabilities.add_classes(_host(logits), _host(labels), _host(predicted))

    def parts(self) -> dict[str, Array | int]:
        hits, predictions, targets, rows = self._totals
        counts = [hits, predictions - hits, targets - hits, rows - predictions - targets + hits]
        parts: dict[str, Array | int] = {**self._flags, "counts": np.stack(counts, 1)}
        if self._confusion is not None:
            parts["confusion"] = self._confusion
        return parts | (self._probabilities.parts() if self._probabilities else {})


def _known(targets: Tensor, classes: int) -> Tensor | None:
    """Which targets are not skipped, or None if none is. Refuses any that is not a class."""
    if not targets.is_floating_point():
        low, high = torch.aminmax(targets)
        if int(low) >= 0 and int(high) < classes:
            return None
    targets = targets.float()
    known = targets.clamp(0, classes - 1).floor_() == targets
    if known.all():
        return None
    if not (known | targets.isnan() | (targets == _SKIPPED)).all():
        raise SharedError(
            f"The outputs allow only whole targets from 0 to {classes - 1}, and some target is "
            f"not one. Number the classes from 0, and mark a target to skip as {_SKIPPED} or NaN."
        )
    return known


def _argmax(logits: Tensor) -> Tensor:
    """The first row with the largest logit. On a CPU, torch's own is up to four times slower."""
    countdown = torch.arange(len(logits), 0, -1, dtype=logits.dtype, device=logits.device)
    largest = torch.eq(logits, logits.amax(0), out=torch.empty_like(logits))
    return (len(logits) - largest.mul_(countdown[:, None]).amax(0)).long()


def _host(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()
