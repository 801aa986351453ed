"""A site's place in unshuffled data, so that each round goes on where the last stopped."""

import itertools
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedstride.common.errors import FedstrideError
from fedstride.common.seeds import derive
from fedstride.common.training.batches import Batches
from fedstride.common.training.task import Counted

_FORM = struct.Struct("<QQ")


class Cursor:
    """A stream stays open between rounds, and is read again up to its place after a restart.

    It draws from generators of its own, so that it gives the same batches either way.
    """

    def __init__(self, batches: Batches, seed: int) -> None:
        self._batches, self._seed = batches, seed
        self._epoch = self._taken = 0
        self._open: Iterator[Counted] | None = None

    def position(self) -> bytes:
        return _FORM.pack(self._epoch, self._taken)

    def resume(self, position: Path | None, group: int) -> Iterator[list[Counted]]:
        """Groups of batches without end, from a position that was saved, or else from the first."""
        place = _FORM.unpack(position.read_bytes()) if position else (0, 0)
        if self._batches.can_skip or place != (self._epoch, self._taken):
            self._open = None
        self._epoch, self._taken = place
        while True:
            self._open = self._open or self._reopen()
            for batches in grouped(self._open, group):
                self._taken += len(batches)
                yield batches
            if not self._taken:
                raise no_batch()
            self._open, self._epoch, self._taken = None, self._epoch + 1, 0

    def _reopen(self) -> Iterator[Counted]:
        return self._batches.counted(self._taken) if self._batches.can_skip else self._stream()

    def _stream(self) -> Iterator[Counted]:
        generators = Generators(derive(self._seed, self._epoch))
        with generators.in_use():
            self._batches.forget()
            batches = self._batches.counted(self._taken)
        while True:
            with generators.in_use():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch


def grouped(epoch: Iterator[Counted], size: int) -> Iterator[list[Counted]]:
    """An epoch's batches in lists of `size`. The last may be shorter, as a last batch may."""
    while batches := list(itertools.islice(epoch, size)):
        yield batches


def no_batch() -> FedstrideError:
    return FedstrideError("The task's training data has a length, but gave no batch.")


class Generators:
    """Another state for each of Python's, numpy's and torch's global generators."""

    def __init__(self, seed: int) -> None:
        self._states: tuple[Any, Any, torch.Tensor] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed % 2**32).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        python, numpy, own = self._states
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)
