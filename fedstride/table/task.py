"""The built-in task for tables, and its network, which carries the columns' description."""

import hashlib
import json
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedstride.common.errors import FedstrideError, requiring_extra
from fedstride.common.site import Site
from fedstride.common.training.task import Task
from fedstride.table.schema import Schema, read_schema

MOST_TEST_ROWS = 10_000  # scoring more in every round would cost more than the training
_PER_DATE = 4  # quantities: the date itself, and the time of year, week and day
_PIECES = 8
_SCHEMA_PREFIX = "columns_"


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

    def outputs(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Logits, or else predictions in the label's own units."""
        outputs, labels = model(batch[0]), batch[1]
        if self.schema.target.categories:
            return outputs, labels
        middle, unit = label_scale(self.schema)
        return outputs[:, 0].double() * unit + middle, labels.double() * unit + middle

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


class Network(nn.Module):
    """A linear model, plus a network that starts at zero and learns what the line leaves over."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.features = _Features(schema)
        outputs = len(schema.target.names) or 1
        self.linear = _from_zero(self.features.width, outputs)
        layers: list[nn.Module] = []
        for before, after in pairwise([self.features.width, *schema.hidden]):
            layers += [nn.Linear(before, after), nn.ReLU()]
        self.deep = nn.Sequential(*layers, _from_zero(after, outputs)) if layers else None
        self.register_parameter(*_schema_tensor(schema))

    def forward(self, inputs: Tensor) -> Tensor:
        wide = self.features(inputs)
        outputs: Tensor = self.linear(wide)
        return outputs + self.deep(wide) if self.deep else outputs

    def prior(self) -> Tensor:
        """Minus the log of a Gaussian prior on the weights, which prefers the line."""
        deep = [layer.weight for layer in self.deep or [] if isinstance(layer, nn.Linear)]
        return 5 * self.linear.weight.square().sum() + 15 * sum(w.square().sum() for w in deep)


class _Features(nn.Module):
    """Widens each batch, and not the whole table, which would take many times the memory.

    A quantity gives itself, whether it is missing, and a ramp over each piece of its range, so
    that even one layer can bend. A category is one-hot, and all zeros if missing.
    """

    starts: Tensor
    offsets: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        columns = schema.features.values()
        sizes = [len(column.names) for column in columns if column.categories]
        self._quantities = sum(_PER_DATE if each.dates else bool(each.range) for each in columns)
        self._categories = sum(sizes)
        self.width = self._quantities * (2 + _PIECES) + self._categories
        starts = torch.linspace(-1, 1, _PIECES + 1)[:-1]
        self.register_buffer("starts", starts, persistent=False)
        self.register_buffer("offsets", torch.tensor([0, *accumulate(sizes)])[:-1], False)

    def forward(self, inputs: Tensor) -> Tensor:
        split = self._quantities
        is_gap, known = inputs.isnan(), inputs.nan_to_num(0.0)
        quantities = known[:, :split]
        ramps = ((quantities.unsqueeze(2) - self.starts) * (_PIECES / 2)).clamp(0, 1)
        ramps = (ramps - (self.starts < 0).float()).flatten(1) / 4  # all zero at the middle
        hot = inputs.new_zeros(len(inputs), self._categories)
        hot = hot.scatter(1, known[:, split:].long() + self.offsets, (~is_gap[:, split:]).float())
        return torch.cat([2 * quantities, is_gap[:, :split].float(), ramps, hot], dim=1)


def _from_zero(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _schema_tensor(schema: Schema) -> tuple[str, nn.Parameter]:
    """The schema as a frozen tensor, so that the model's file is all that predicting needs.

    Its digest is in its name, so a run refuses to resume once the columns have been edited.
    """
    fields = {"label", "columns", "header", "hidden"}
    text = json.dumps(schema.model_dump(mode="json", include=fields), sort_keys=True).encode()
    tensor = torch.frombuffer(bytearray(text), dtype=torch.uint8).clone()
    name = _SCHEMA_PREFIX + hashlib.sha256(text).hexdigest()[:8]
    return name, nn.Parameter(tensor, requires_grad=False)


def stored_schema(tensors: Mapping[str, Tensor]) -> Schema | None:
    for name, tensor in tensors.items():
        if name.startswith(_SCHEMA_PREFIX) and tensor.dtype == torch.uint8:
            return read_schema(json.loads(tensor.numpy().tobytes()))
    return None


def label_scale(schema: Schema) -> tuple[float, float]:
    """A regression's label is middle + unit * output."""
    low, high = schema.target.range or (0, 0)
    return (low + high) / 2, (high - low) / 4
