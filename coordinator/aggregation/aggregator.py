"""What an aggregator is, and the default one. Each makes one model from a round's updates."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedstride.common.job.schema import Job
from fedstride.common.privacy.masks import Mask
from fedstride.common.storage.blobs import CHUNK, Bytes
from fedstride.common.tensors.deltas import weighted_mean
from fedstride.common.tensors.dtypes import Array, is_floating, narrow
from fedstride.common.tensors.packing import Packing, Span
from fedstride.common.tensors.sums import Sums


class Contribution(NamedTuple):
    """A spooled update, and its part of the mean."""

    path: Path
    share: float


class Origin(NamedTuple):
    start: Path
    has_current_arrays: bool
    """Whether it was given the algorithm's present arrays, so that its sums fit the others'."""


class Updates(NamedTuple):
    packing: Packing
    start: Path
    """The global that they were trained from."""
    contributions: Sequence[Contribution]
    """In the order of their sites, so that sums are the same in every run."""
    residue: Sequence[Mask] = ()
    """Under secure aggregation, the masks that cancel those left in their sum."""
    origins: Sequence[Origin] = ()
    """In asynchronous rounds, what each was trained from."""


class Aggregator(ABC):
    """Built anew for each round. What it needs of a job is declared in `common.job.conflicts`."""

    shows_updates = False
    """Whether the algorithm may read the single updates too."""

    def __init__(self, job: Job, updates: Updates) -> None:
        self.job, self.packing, self.start = job, updates.packing, updates.start
        self.contributions = updates.contributions
        self.paths = [each.path for each in updates.contributions]

    @abstractmethod
    def block(self, span: Span) -> Bytes:
        """The aggregate's bytes for this span, of at most 1 MiB. Threads call it at once."""

    def add_sums(self, sums: Sums) -> Array:
        """The updates' named sums, flat, each times its share."""
        parts = (share * self.sums_in(path, sums) for path, share in self.contributions)
        return np.asarray(sum(parts))

    def sums_in(self, path: Path, sums: Sums) -> Array:
        """One update's named sums, flat."""
        place = Span("uint8", "buffer", self.packing.size, self.packing.size + sums.size)
        return sums.values(place.read(path))

    def blocks(self) -> Iterator[Bytes]:
        """Each block in turn, made on threads that stay only a few ahead of the reader."""
        if self.packing.size <= CHUNK:
            yield from map(self.block, self.packing.blocks)
            return
        threads = min(os.cpu_count() or 1, 4)
        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[Bytes]] = deque()
            for span in self.packing.blocks:
                pending.append(pool.submit(self.block, span))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)


class Mean(Aggregator):
    """The weighted mean of floating tensors, and the maximum of the others."""

    shows_updates = True

    def block(self, span: Span) -> Bytes:
        if is_floating(span.dtype):
            return weighted_mean(span, self.start, self.contributions)
        return narrow(reduce(np.maximum, map(span.values, self.paths)), span.dtype)
