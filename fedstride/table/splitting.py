"""A site's rows as tensors: those that it trains on, and those that it holds out."""

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fedstride.table.examples import encode, labelled
from fedstride.table.identifiers import person_numbers
from fedstride.table.network import label_scale
from fedstride.table.reading.rows import Rows
from fedstride.table.schema import MOST_TEST_ROWS, Schema


def split(
    rows: Rows, schema: Schema, id_column: str | None, sites: int, seed: int
) -> tuple[TensorDataset, TensorDataset]:
    """With an id column, all of a person's rows are on the same side."""
    rows, values = labelled(rows, schema)
    inputs, labels = torch.from_numpy(encode(rows, schema)), torch.from_numpy(values)
    middle, unit = label_scale(schema)
    labels = labels.long() if schema.target.categories else ((labels - middle) / unit).float()
    persons = torch.arange(len(rows))
    if id_column:
        persons = torch.from_numpy(person_numbers(rows.column(id_column)))
    test, train = _held_out(persons, schema.test_share, seed)
    # Weighted as the sites are, these average to one over the number of all their rows.
    row_share = torch.full([len(train)], 1 / (len(train) * sites))
    return (
        TensorDataset(inputs[train], labels[train], row_share),
        TensorDataset(inputs[test], labels[test]),
    )


def _held_out(persons: Tensor, share: float, seed: int) -> tuple[Tensor, Tensor]:
    """The rows of a random share of the persons, and the other rows."""
    generator = torch.Generator().manual_seed(seed)
    count = int(persons.max()) + 1
    places = torch.randperm(count, generator=generator).argsort()[persons]
    most = max(1, MOST_TEST_ROWS * count // len(persons))
    held = int((places < min(round(share * count), most, count - 1)).sum())
    order = places.argsort(stable=True)
    return order[:held], order[held:]
