"""The table task's network, which carries the columns' description among its tensors."""

import hashlib
import json
from collections.abc import Mapping
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from fedstride.table.schema import Schema, read_schema

STORED = {"label", "columns", "header", "hidden"}
LINEAR_PRIOR = 5  # times the squared weights
_PER_DATE = 4  # quantities: the date itself, and the time of year, week and day
_PIECES = 8
_SCHEMA_PREFIX = "columns_"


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
        self._deep_prior = 15.0
        self.register_parameter(*schema_tensor(schema))

    def forward(self, inputs: Tensor) -> Tensor:
        wide = self.features(inputs)
        outputs: Tensor = self.linear(wide)
        return outputs + self.deep(wide) if self.deep else outputs

    def start_from(self, weights: list[list[float]], rows: int) -> None:
        """Sets the linear layer, and leaves the rounds only the hidden layers to train.

        With little left to explain, those need a light prior to grow at all, and on a small
        table a heavy one not to learn noise.
        """
        self._deep_prior = max(4, 12_000 / rows)
        given = torch.tensor(weights)
        self.linear.load_state_dict({"weight": given[:, :-1], "bias": given[:, -1]})
        self.linear.requires_grad_(not self.deep)

    def prior(self) -> Tensor:
        """Minus the log of a Gaussian prior on the weights, which prefers the line."""
        deep = [layer.weight for layer in self.deep or [] if isinstance(layer, nn.Linear)]
        linear = LINEAR_PRIOR * self.linear.weight.square().sum()
        return linear + self._deep_prior * sum(weight.square().sum() for weight in deep)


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


def mean_loss(schema: Schema, outputs: Tensor, labels: Tensor) -> Tensor:
    if schema.target.categories:
        return nn.functional.cross_entropy(outputs, labels)
    # Squared error up to the width of the range; beyond that, a typo's pull stops growing.
    return nn.functional.huber_loss(outputs[:, 0], labels, delta=4)


def _from_zero(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def schema_tensor(schema: Schema) -> tuple[str, nn.Parameter]:
    """The schema as a frozen tensor, so that the model's file is all that predicting needs.

    Its digest is in its name, so a run refuses to resume once the columns have been edited.
    """
    text = json.dumps(schema.model_dump(mode="json", include=STORED), sort_keys=True).encode()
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
