"""The built-in task for tables."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedstride.common.errors import FedstrideError, requiring_extra
from fedstride.common.site import Site
from fedstride.common.training.task import Task
from fedstride.table.model import Network, label_scale
from fedstride.table.schema import read_schema

MOST_TEST_ROWS = 10_000  # scoring more in every round would cost more than the training


class Table(Task):
    """Its options are those of `Schema`. The coordinator needs none of the table libraries."""

    def __init__(self, **options: Any) -> None:
        self.schema = read_schema(options)
        self._latest: tuple[Site, TensorDataset, TensorDataset] | None = None

    def model(self) -> nn.Module:
        return Network(self.schema)

    def train_data(self, site: Site) -> TensorDataset:
        return self._split(site)[0]

    def test_data(self, site: Site) -> TensorDataset | None:
        return self._split(site)[1] if self.schema.test_share else None

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The prior weighs as one over the federation's rows, so no table needs its own tuning."""
        inputs, labels, row_share = batch
        loss = self._loss(model(inputs), labels)
        noise = 1.0 if self.schema.target.categories else 2 * loss.detach()  # the error's variance
        penalty: Tensor = self.schema.penalty * row_share[0] * noise * cast(Network, model).prior()
        return loss + (penalty - penalty.detach())  # it steers, but stays out of the reported loss

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor | float]:
        inputs, labels = batch
        outputs = model(inputs)
        loss = self._loss(outputs, labels)
        if self.schema.target.categories:
            return {
                "loss": loss,
                "accuracy": int((outputs.argmax(1) == labels).sum()) / len(labels),
            }
        errors, unit = outputs[:, 0] - labels, label_scale(self.schema)[1]
        mae, mse = float(errors.abs().mean()) * unit, float(errors.square().mean()) * unit**2
        return {"loss": loss, "mae": mae, "mse": mse}

    def _loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.schema.target.categories:
            return nn.functional.cross_entropy(outputs, labels)
        # Squared error up to the width of the range; beyond that, a typo's pull stops growing.
        return nn.functional.huber_loss(outputs[:, 0], labels, delta=4)

    def _split(self, site: Site) -> tuple[TensorDataset, TensorDataset]:
        if not self._latest or self._latest[0] != site:
            inputs, labels = self._read(site)
            # The data's seed comes from the job's and the site, so a restart holds out the same.
            generator = torch.Generator().manual_seed(torch.initial_seed())
            order = torch.randperm(len(labels), generator=generator)
            held = min(round(self.schema.test_share * len(labels)), MOST_TEST_ROWS, len(labels) - 1)
            test, train = order[:held], order[held:]
            # Weighted as the sites are, these average to one over the number of all their rows.
            row_share = torch.full([len(train)], 1 / (len(train) * site.count))
            self._latest = (
                site,
                TensorDataset(inputs[train], labels[train], row_share),
                TensorDataset(inputs[test], labels[test]),
            )
        return self._latest[1:]

    def _read(self, site: Site) -> tuple[Tensor, Tensor]:
        if site.data is None:
            raise FedstrideError(
                "The table task needs this site's file. Give the worker --data FILE, or list "
                "workers.data in the job."
            )
        with requiring_extra("table"):
            from fedstride.table.examples import read_examples

            inputs, labels = map(torch.from_numpy, read_examples(site.data, self.schema))
        if self.schema.target.categories:
            return inputs, labels.long()
        middle, unit = label_scale(self.schema)
        return inputs, ((labels - middle) / unit).float()
