"""Fits the network's linear layer before any round, by L-BFGS over the sites' summed gradients.

Local steps learn what tells rows apart within a site, and lose much of what lies between skewed
sites. Summed gradients are those of the pooled rows, so this fit is the same whatever the skew.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedstride.common.analysis.questions import Asking, Question, Sums
from fedstride.common.tensors.dtypes import Array
from fedstride.table.network import LINEAR_PRIOR, Network, mean_loss
from fedstride.table.schema import Schema

GRADIENT = "table gradient"
_MOST_WEIGHTS = 20_000  # so that a question and its answer each fit a message
_MOST_INPUTS = 5_000_000  # numbers in the rows that a site takes its gradient from
_MOST_QUESTIONS = 60
_MEMORY = 30
_SETTLED = 1e-5  # the fall in the objective that the next step promises
_ENOUGH = 1e-4  # the share of that fall which a step must bring (Armijo's rule)


def fit_additive(schema: Schema) -> Asking[list[list[float]] | None]:
    """For each output, its weights and then its bias. None if there are too many to send."""
    outputs, inputs = Network(schema).linear.weight.shape
    shape, sent = (outputs, inputs + 1), schema.model_dump(mode="json", exclude_defaults=True)
    if math.prod(shape) > _MOST_WEIGHTS:
        return None

    def objective(point: Array) -> Asking[tuple[float, Array]]:
        weights = point.reshape(shape)
        given = {"schema": sent, "weights": weights.tolist()}
        sums = (yield Question(kind=GRADIENT, given=given)).total
        loss, gradient = float(sums["loss"] / sums["rows"]), sums["gradient"] / sums["rows"]
        if not schema.target.categories:  # the likelihood, at the variance of the errors
            loss, gradient = math.log(loss + 1e-6) / 2, gradient / (loss + 1e-6) / 2
        prior = schema.penalty * LINEAR_PRIOR / int(sums["drawn"])
        penalised = weights * (np.arange(inputs + 1) < inputs)
        return loss + prior * np.square(penalised).sum(), (gradient + 2 * prior * penalised).ravel()

    best = yield from _minimise(objective, np.zeros(math.prod(shape)))
    found: list[list[float]] = best.reshape(shape).tolist()
    return found


class SiteGradients:
    """A site's loss and gradient, from its training rows or from as many as it can keep."""

    def __init__(self, schema: Schema, train: TensorDataset) -> None:
        features, (inputs, labels, _) = Network(schema).features, train.tensors
        drawn = slice(_MOST_INPUTS // features.width)  # the rows are in a random order
        self._schema, self._rows, self._labels = schema, len(train), labels[drawn]
        self._inputs = features(inputs[drawn]).double()

    def at(self, given: Sequence[Sequence[float]]) -> Sums:
        weights = torch.tensor(given, dtype=torch.float64, requires_grad=True)
        outputs = self._inputs @ weights[:, :-1].T + weights[:, -1]
        labels = self._labels.double() if self._labels.is_floating_point() else self._labels
        loss = mean_loss(self._schema, outputs, labels) * self._rows
        return {
            "loss": loss.detach().numpy(),
            "gradient": torch.autograd.grad(loss, weights)[0].numpy(),
            "rows": np.array(self._rows),
            "drawn": np.array(len(labels)),
        }


def _minimise(
    objective: Callable[[Array], Asking[tuple[float, Array]]], point: Array
) -> Asking[Array]:
    value, gradient = yield from objective(point)
    history = deque[tuple[Array, Array]](maxlen=_MEMORY)
    step = -gradient / max(1.0, float(np.linalg.norm(gradient)))
    for _ in range(_MOST_QUESTIONS - 1):
        if -(slope := gradient @ step) < _SETTLED:
            break
        next_value, next_gradient = yield from objective(point + step)
        if next_value > value + _ENOUGH * slope:
            step = step / 4
            continue
        if step @ (change := next_gradient - gradient) > 0:
            history.append((step, change))
        point, value, gradient = point + step, next_value, next_gradient
        step = -_times_inverse_hessian(gradient, history)
    return point


def _times_inverse_hessian(vector: Array, history: Sequence[tuple[Array, Array]]) -> Array:
    """The two loops of L-BFGS (Nocedal 1980), over each step and its change in the gradient."""
    shares = []
    for step, change in reversed(history):
        shares.append(step @ vector / (step @ change))
        vector = vector - shares[-1] * change
    if history:
        step, change = history[-1]
        vector = vector * (step @ change / (change @ change))
    for (step, change), share in zip(history, reversed(shares), strict=True):
        vector = vector + step * (share - change @ vector / (step @ change))
    return vector
