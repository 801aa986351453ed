"""Turns a task's Dataset or DataLoader into batches on the device."""

import copy
import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, TensorDataset

from fedstride.common.errors import FedstrideError
from fedstride.common.training.devices import to_device
from fedstride.common.training.task import Counted, Data

_SHUFFLING = (
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)


class Batches:
    """Each iteration is one epoch, whose order depends only on torch's global generator.

    With `no_lone_example`, a last batch of one joins the batch before, as BatchNorm needs.
    """

    def __init__(
        self,
        data: Data,
        batch_size: int,
        device: torch.device,
        *,
        shuffle: bool = False,
        no_lone_example: bool = False,
    ) -> None:
        dataset = data.dataset if isinstance(data, DataLoader) else data
        if not isinstance(dataset, Sized):
            raise FedstrideError(
                f"The task's data must be a Dataset with __len__, or a DataLoader over one, since "
                f"sites are weighted by their size. This {type(dataset).__name__} has no length."
            )
        self._device = device
        self._batches: _Rows | DataLoader[Any]
        self.examples = len(dataset)
        self.is_shuffled = False
        if isinstance(data, DataLoader):
            self.examples = _examples_drawn(data)
            self.is_shuffled = isinstance(_sampler(data), _SHUFFLING)
            data = _forking(data)
            self._batches = _counting(_without_lone_example(data) if no_lone_example else data)
        elif isinstance(data, IterableDataset):
            self._batches = _counting(DataLoader(data, batch_size))
        else:
            self.is_shuffled = shuffle
            order = _Order(self.examples, batch_size, shuffle, no_lone_example)
            rows = _Rows.of(data, order)
            self._batches = rows or _counting(DataLoader(data, batch_sampler=order))
        sampler = getattr(self._batches, "batch_sampler", None)
        self._draws = sampler if isinstance(sampler, _Draws) else None
        self.can_skip = self._draws is not None
        """Whether batches can be passed over without being read."""

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in self.counted())

    def counted(self, skip: int = 0) -> Iterator[Counted]:
        """An epoch, without its first `skip` batches."""
        batches: Iterator[Counted]
        if (draws := self._draws) is not None:
            draws.skip = skip
            batches = ((batch, draws.sizes.popleft()) for batch in self._batches)
        else:
            batches = itertools.islice(self._batches, skip, None)
        if self._device.type == "cpu":
            return batches
        return ((_move(batch, self._device), count) for batch, count in batches)

    def spread(self, count: int) -> Iterator[Counted]:
        """So many batches from all over an epoch, since data that is not shuffled may be sorted."""
        reach = 100_000 if self.can_skip else 200  # batches, since passing over them takes time
        gap = 1 if self.is_shuffled else max(1, min(len(self), reach) // count)
        if self.can_skip and gap > 1:
            return (next(self.counted(index * gap)) for index in range(count))
        return itertools.islice(self.counted(), 0, count * gap, gap)

    def forget(self) -> None:
        """Drop what a DataLoader carries between epochs, which a restart would lose too."""
        if isinstance(loader := self._batches, DataLoader):
            loader._iterator = None  # persistent processes hold generators of their own
            for owner in (loader, _sampler(loader)):
                if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                    generator.manual_seed(int(torch.randint(2**62, ())))


class _Draws:
    """A batch sampler that notes the size of each batch that it draws."""

    def __init__(self, batches: Iterable[list[int]]) -> None:
        self._batches, self.sampler = batches, getattr(batches, "sampler", None)
        self.sizes: deque[int] = deque()
        self.skip = 0

    def __len__(self) -> int:
        return len(cast(Sized, self._batches))

    def __iter__(self) -> Iterator[list[int]]:
        self.sizes.clear()
        return map(self._note, itertools.islice(self._batches, self.skip, None))

    def _note(self, indices: list[int]) -> list[int]:
        self.sizes.append(len(indices))
        return indices


def _forking(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader whose processes are forked, unless it names its own way to start them.

    Python's default on Linux is a fork server, which needs data that can be pickled, and imports
    torch again for each process in each epoch.
    """
    is_default = loader.num_workers and loader.multiprocessing_context is None
    if is_default and multiprocessing.get_start_method() == "forkserver":
        loader = copy.copy(loader)
        loader.multiprocessing_context = "fork"
    return loader


def _counting(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy that counts each batch's examples, whatever its collate_fn makes of them."""
    loader, batches = copy.copy(loader), loader.batch_sampler
    if batches is None or isinstance(loader.dataset, IterableDataset):
        count = _leading_length if batches is None else len
        loader.collate_fn = partial(_collate_counted, loader.collate_fn, count)
    else:
        vars(loader)["batch_sampler"] = _Draws(batches)  # DataLoader forbids plain assignment
    return loader


def _collate_counted(
    collate: Callable[[Any], Any], count: Callable[[Any], int], items: Any
) -> Counted:
    examples = count(items) or 1
    return collate(items), examples


def _leading_length(batch: Any) -> int:
    """The size of a batch that the dataset has made itself, so that no loader can count it."""
    if hasattr(batch, "shape"):
        return batch.shape[0] if batch.shape else 0
    if isinstance(batch, (tuple, list)):
        return next(filter(None, map(_leading_length, batch)), 0)
    return _leading_length(list(batch.values())) if isinstance(batch, Mapping) else 0


class _Order:
    """The indices of each batch of an epoch."""

    def __init__(self, examples: int, batch_size: int, shuffle: bool, no_lone: bool) -> None:
        self._examples, self._shuffle = examples, shuffle
        full, rest = divmod(examples, batch_size)
        self._sizes = [batch_size] * full + ([rest] if rest else [])
        if no_lone and full and rest == 1:
            self._sizes[-2:] = [batch_size + 1]

    def __len__(self) -> int:
        return len(self._sizes)

    def tensors(self) -> Iterable[Tensor]:
        order = torch.randperm(self._examples) if self._shuffle else torch.arange(self._examples)
        return order.split(self._sizes) if self._sizes else ()

    def __iter__(self) -> Iterator[list[int]]:
        return (indices.tolist() for indices in self.tensors())


class _Rows:
    """Batches of a TensorDataset by one lookup each, not one for each example."""

    def __init__(self, columns: tuple[Tensor, ...], rows: Tensor | None, order: _Order) -> None:
        self._columns, self._rows, self._order = columns, rows, order

    @classmethod
    def of(cls, dataset: Any, order: _Order) -> _Rows | None:
        rows = None
        if type(dataset) is Subset:
            dataset, rows = dataset.dataset, torch.as_tensor(dataset.indices, dtype=torch.long)
            rows = torch.where(rows < 0, rows + len(dataset), rows)
        return cls(dataset.tensors, rows, order) if type(dataset) is TensorDataset else None

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Counted]:
        for indices in self._order.tensors():
            rows = indices if self._rows is None else self._rows[indices]
            batch = [column.index_select(0, rows.to(column.device)) for column in self._columns]
            yield batch, len(rows)


class _JoinLast:
    """A batch sampler whose last batch joins the one before."""

    def __init__(self, batches: BatchSampler) -> None:
        self._batches = batches
        self.sampler = batches.sampler

    def __len__(self) -> int:
        return len(self._batches) - 1

    def __iter__(self) -> Iterator[list[int]]:
        *earlier, before, last = self._batches
        return iter([*earlier, before + last])


def _without_lone_example(loader: DataLoader[Any]) -> DataLoader[Any]:
    batches = loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset) or type(batches) is not BatchSampler:
        return loader
    drawn = len(cast(Sized, batches.sampler))
    if batches.drop_last or drawn == 1 or drawn % batches.batch_size != 1:
        return loader
    loader = copy.copy(loader)
    vars(loader)["batch_sampler"] = _JoinLast(batches)
    return loader


def _sampler(loader: DataLoader[Any]) -> object:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _examples_drawn(loader: DataLoader[Any]) -> int:
    """A sampler may draw a site's share from a larger dataset."""
    examples, batches = len(cast(Sized, loader.dataset)), loader.batch_sampler
    if batches is None or isinstance(loader.dataset, IterableDataset):
        return examples
    return min(examples, count_drawn(getattr(batches, "sampler", None), batches))


def count_drawn(sampler: object, batches: Any) -> int:
    """The examples of an epoch: the sampler's length, or else the sum of the batch sampler's."""
    if isinstance(sampler, Sized):
        return len(sampler)
    return sum(map(len, itertools.islice(batches, len(batches))))


def _move(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return to_device(batch, device)
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _move(value, device) for key, value in batch.items()}
    if isinstance(batch, (tuple, list)):
        return getattr(batch, "_make", type(batch))([_move(part, device) for part in batch])
    return batch
