"""A site's rows as tensors: those that it trains on, and those that it holds out."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fedstride.table.examples import encode, read_labelled
from fedstride.table.identifiers import person_numbers
from fedstride.table.network import label_scale
from fedstride.table.schema import MOST_TEST_ROWS, Schema


def split(
    path: Path, schema: Schema, id_column: str | None, sites: int
) -> tuple[TensorDataset, TensorDataset]:
    """With an id column, all of a person's rows are on the same side."""
    rows, values = read_labelled(path, schema)
    inputs, labels = torch.from_numpy(encode(rows, schema)), torch.from_numpy(values)
    middle, unit = label_scale(schema)
    labels = labels.long() if schema.target.categories else ((labels - middle) / unit).float()
    persons = torch.arange(len(rows))
    if id_column:
        persons = torch.from_numpy(person_numbers(rows.column(id_column)))
    test, train = _held_out(persons, schema.test_share)
    # Weighted as the sites are, these average to one over the number of all their rows.
    row_share = torch.full([len(train)], 1 / (len(train) * sites))
    return (
        TensorDataset(inputs[train], labels[train], row_share),
        TensorDataset(inputs[test], labels[test]),
    )


def _held_out(persons: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The rows of a random share of the persons, and the other rows."""
    # The data's seed comes from the job's and the site, so a restart holds out the same.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    count = int(persons.max()) + 1
    places = torch.randperm(count, generator=generator).argsort()[persons]
    most = max(1, MOST_TEST_ROWS * count // len(persons))
    held = int((places < min(round(share * count), most, count - 1)).sum())
    order = places.argsort(stable=True)
    return order[:held], order[held:]
