"""Counts the examples in a trainer's loader, through Accelerate's and Lightning's wrappers."""

from collections.abc import Sized
from typing import Any

from torch import distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from fedstride.common.training.batches import count_drawn


def length(data: Any) -> int | None:
    """The length, or None for a stream, whose loader has a `__len__` that raises."""
    try:
        return len(data)
    except TypeError:
        return None


def examples_drawn(loader: Any) -> int | None:
    """What all the ranks of this site draw in an epoch, but no more than there are to draw from."""
    dataset = getattr(loader, "dataset", None)
    if (held := length(dataset)) is None or isinstance(dataset, IterableDataset):
        return held
    batches, shards = _batch_sampler(loader)
    sampler = getattr(batches, "sampler", None) if batches is not None else loader.sampler
    if isinstance(sampler, DistributedSampler):  # it pads the ranks' shares to one length
        held = min(held, length(sampler.dataset) or 0)
    drawn = count_drawn(sampler, batches) if isinstance(sampler, Sized) or length(batches) else held
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return min(held, drawn * ranks // shards)


def batch_size(loader: Any, index: int) -> int | None:
    """The examples in that batch of an epoch; None if only the batch itself can tell."""
    batches, shards = _batch_sampler(loader)
    if type(batches) is not BatchSampler or not (drawn := length(batches.sampler)):
        return None
    size = batches.batch_size  # Accelerate fills a shard's last batch
    return size if shards > 1 else min(size, drawn - index % len(batches) * size)


def _batch_sampler(loader: Any) -> tuple[Any, int]:
    """The one that was made for the loader, and among how many ranks Accelerate deals it out."""
    batches = getattr(loader, "batch_sampler", None)
    if batches is None and isinstance(getattr(loader, "sampler", None), BatchSampler):
        batches = loader.sampler
    return getattr(batches, "batch_sampler", batches), getattr(batches, "num_processes", 1)
