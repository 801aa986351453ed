"""A site's tally of its model's outputs and their targets, made in constant memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedstride.common.errors import SharedError, users_code
from fedstride.common.scoring.grid import Grid
from fedstride.common.scoring.names import PROBABILITY, RANKING, REGRESSION, any_of
from fedstride.common.scoring.regression import Moments
from fedstride.common.scoring.tally import Kind, Layout, Tally, describe, read_layout
from fedstride.common.training.counting import ClassCounts
from fedstride.common.training.own_metrics import check_own, own_parts, own_scores

__all__ = ["Tallier", "own_scores"]

_BLOCK = 2**17  # outputs that are tallied at once: enough to vectorise, and within the cache
_DEVICE_BLOCK = 2**24
_MOST_WAITING = 1024  # batches


class Tallier:
    """Tallies batches for the checked score `names`, on `grid`, and for `own` torchmetrics."""

    def __init__(self, names: Sequence[str], grid: bytes, own: Mapping[str, Any] = {}) -> None:
        check_own(own)
        for metric in own.values():
            metric.reset()
        self._names, self._grid, self._own = names, grid, own
        self._regression = any_of(names, REGRESSION)
        self._layout = Layout(kind="own")
        self._sums: ClassCounts | Moments | None = None
        self._examples = 0
        self._many_rows = False
        # Small batches wait to be joined, for as long as their shapes and types stay the same.
        self._form: object = None
        self._outputs: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._room = 0
        self._widths = (1, 1)

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        """Takes a batch. The cause of an error may be an earlier batch that was waiting."""
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            raise SharedError(
                "Scores need outputs and targets as tensors, and they are a "
                f"{type(outputs).__name__} and a {type(targets).__name__}."
            )
        if outputs.requires_grad or targets.requires_grad:
            outputs, targets = outputs.detach(), targets.detach()
        if self._own:
            with users_code():
                for metric in self._own.values():
                    if not self._examples:
                        metric.to(outputs.device)
                    metric.update(outputs, targets.to(outputs.device))
        if not (outputs.ndim and targets.ndim):
            outputs, targets = torch.atleast_1d(outputs, targets)
        if not self._names:
            self._examples += len(targets)
            return
        form = (outputs.shape, targets.shape, outputs.dtype, targets.dtype)
        if form != self._form:
            if not outputs.numel() and not targets.numel():
                return
            self._flush()
            self._prepare(outputs, targets)
            self._form = form
        self._examples += form[0][0]
        if self._room < 2:
            self._tally(outputs, targets)
            return
        self._outputs.append(outputs.clone())  # the model or the loader may reuse its memory
        self._targets.append(targets.clone())
        if len(self._outputs) >= self._room:
            self._flush()

    def result(self) -> Tally | None:
        """The tally so far, or None if there was no example."""
        self._flush()
        if not self._examples:
            return None
        states, parts = own_parts(self._own)
        layout = self._layout.model_copy(update={"states": states})
        _check_size(layout)
        parts |= {"examples": self._examples, "many_rows": self._many_rows, "not_finite": 0}
        return Tally.of(layout, parts | (self._sums.parts() if self._sums else {}))

    def _prepare(self, outputs: Tensor, targets: Tensor) -> None:
        """Checks a batch of a new shape, and makes the sums if it is the first."""
        kind, width, target_width = _kind(outputs, targets, self._regression)
        layout = Layout(kind=kind, columns=1 if kind == "binary" else width)
        _check_size(layout)
        if self._sums is None:
            grid = None
            if any_of(self._names, RANKING + PROBABILITY):
                try:
                    grid = Grid.read(self._grid, layout.columns)
                except ValueError as error:
                    raise SharedError(
                        f"Outputs of shape {list(outputs.shape)} cannot be ranked: {error}."
                    ) from None
                layout = layout.model_copy(update={"bins": grid.bins, "grid": grid.checksum})
            self._layout = layout
            columns = layout.columns
            self._sums = Moments(columns) if self._regression else ClassCounts(kind, columns, grid)
        elif (kind, layout.columns) != (self._layout.kind, self._layout.columns):
            raise SharedError(
                f"One batch has {describe(self._layout.encode())} and another has "
                f"{describe(layout.encode())}. Put the classes or outputs on axis 1."
            )
        self._widths = (width, target_width)
        self._many_rows |= outputs.numel() > len(outputs) * width
        self._room = min(_BLOCK // outputs.numel(), _MOST_WAITING)

    def _flush(self) -> None:
        if self._outputs:
            outputs, targets = torch.cat(self._outputs), torch.cat(self._targets)
            self._outputs, self._targets = [], []
            self._tally(outputs, targets)

    def _tally(self, outputs: Tensor, targets: Tensor) -> None:
        outputs = outputs.reshape(len(outputs), self._widths[0], -1)
        targets = targets.reshape(len(outputs), self._widths[1], -1)
        for block, truth in _blocks(outputs, targets):
            if isinstance(self._sums, Moments):
                self._sums.add(block.cpu().double().numpy(), truth.cpu().double().numpy())
            elif self._sums:
                self._sums.add(block.float(), truth.to(block.device))


def _kind(outputs: Tensor, targets: Tensor, regression: bool) -> tuple[Kind, int, int]:
    """The kind that the shapes stand for, and the columns of the outputs and of the targets."""
    shape, wanted = list(outputs.shape), list(targets.shape)
    if not regression and not outputs.is_floating_point():
        raise SharedError(f"Class scores need logits, and the outputs are of type {outputs.dtype}.")
    width = shape[1] if len(shape) > 1 else 1
    without_columns = shape[:1] + shape[2:]
    if outputs.numel():
        if shape == wanted and width > 1:
            return "regression" if regression else "labels", width, width
        if wanted in (without_columns, [shape[0], 1, *shape[2:]]):
            if not regression:
                return "classes" if width > 2 else "binary", width, 1
            if width == 1:
                return "regression", 1, 1
        if shape == wanted[:1] + wanted[2:] and math.prod(shape) == math.prod(wanted):
            return "regression" if regression else "binary", 1, 1
    accepted = (
        "Regression scores take equal shapes, with any columns on axis 1."
        if regression
        else "Class scores take logits [N, classes, ...] with class numbers [N, ...], "
        "or logits [N, labels, ...] with zeros and ones of the same shape."
    )
    raise SharedError(f"Outputs of shape {shape} do not fit targets of shape {wanted}. {accepted}")


def _blocks(outputs: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Tensors of [examples, columns, positions] in bounded blocks of [columns, rows]."""
    examples, columns, positions = outputs.shape
    rows = max((_BLOCK if outputs.is_cpu else _DEVICE_BLOCK) // columns, 1)
    step = max(rows // positions, 1)
    for first in range(0, examples, step):
        for start in range(0, positions, rows):
            block, truth = (
                whole[first : first + step, :, start : start + rows].transpose(0, 1).flatten(1)
                for whole in (outputs, targets)
            )
            yield _contiguous(block), _contiguous(truth)


def _contiguous(block: Tensor) -> Tensor:
    if block.is_cpu and block.dtype == torch.float32:  # NumPy transposes narrow blocks faster
        return torch.from_numpy(np.ascontiguousarray(block.numpy()))
    return block.contiguous()


def _check_size(layout: Layout) -> None:
    try:
        read_layout(layout.encode())
    except ValueError as error:
        raise SharedError(
            f"The scores cannot be pooled, because {error}. Check that axis 1 of the outputs, of "
            f"size {layout.columns}, holds the classes, and that torchmetrics states are small."
        ) from None
