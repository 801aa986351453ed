"""A site's log-likelihood, gradient and information (minus the Hessian) at given coefficients."""

from dataclasses import dataclass

import numpy as np
import torch

from fedstride.common.analysis.questions import Sums
from fedstride.common.tensors.dtypes import Array
from fedstride.table.exact.design import Design

_MOST_LOG_RATE = 45  # so that a step that overshoots gives finite sums, and is then halved
_LEAST_LOG_RISK = -600  # below the highest, so that no risk set's sum is 0


@dataclass(frozen=True)
class Cases:
    """Rows with no gap. For Cox regression, the latest time comes first."""

    labels: Array
    values: list[Array]
    times: Array
    persons: Array

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array) -> Cases:
        values = [each[rows] for each in self.values]
        return Cases(self.labels[rows], values, self.times[rows], self.persons[rows])


def derivatives(design: Design, cases: Cases, coefficients: Array) -> Sums:
    """The information is symmetric, so only its upper triangle is given."""
    eta = design.linear_predictor(cases.values, coefficients)
    method = _cox if design.family == "cox" else _generalised_linear
    log_likelihood, gradient, information = method(design, cases, eta)
    return {
        "log_likelihood": np.array(log_likelihood),
        "gradient": gradient,
        "information": information[np.triu_indices(len(gradient))],
    }


def _generalised_linear(design: Design, cases: Cases, eta: Array) -> tuple[float, Array, Array]:
    """The log-likelihood lacks its constant. A linear model's is minus half the sum of squares."""
    y = (cases.labels - design.label.centre) / design.label.scale
    if design.family == "linear":
        residuals, weights = y - eta, np.ones(len(y))
        logs = -(residuals**2) / 2
    elif design.family == "logistic":
        signs = 2 * y - 1
        logs = -np.logaddexp(0, -signs * eta)
        wrong = -np.expm1(logs)  # the probability of the other class
        residuals, weights = signs * wrong, wrong * np.exp(logs)
    else:
        weights = np.exp(eta := np.minimum(eta, _MOST_LOG_RATE))
        residuals, logs = y - weights, y * eta - weights
    gradient, information = _zeros(design)
    for rows, x in design.blocks(cases.values):
        gradient += np.einsum("i,ij", residuals[rows], x)
        information += _cross_products(x, weights[rows])
    return float(logs.sum()), gradient, information


def _cox(design: Design, cases: Cases, eta: Array) -> tuple[float, Array, Array]:
    """Breslow's partial likelihood, with the site as its own stratum.

    The latest time comes first, so a sum over those at risk is a running sum, which is read at
    the last row of each time.
    """
    events, risks = cases.labels, np.exp(eta := np.maximum(eta - eta.max(), _LEAST_LOG_RISK))
    last = np.searchsorted(-cases.times, -cases.times, "right") - 1
    tied, at_risk = np.bincount(last, events), risks.cumsum()
    expected = risks * (tied / at_risk)[::-1].cumsum()[::-1]  # each row's cumulative hazard
    gradient, information = _zeros(design)
    carried = np.zeros(len(gradient))
    for rows, x in design.blocks(cases.values):
        running = (x * risks[rows, None]).cumsum(0) + carried
        carried, ends = running[-1], tied[rows] > 0
        means = running[ends] / at_risk[rows][ends, None]
        gradient += np.einsum("i,ij", events[rows] - expected[rows], x)
        information += _cross_products(x, expected[rows]) - _cross_products(means, tied[rows][ends])
    return float((events * eta - tied * np.log(at_risk)).sum()), gradient, information


def _cross_products(x: Array, weights: Array) -> Array:
    """By torch, which keeps to the worker's --threads. NumPy's own threads stall on a busy host."""
    return (torch.from_numpy(x.T * weights) @ torch.from_numpy(x)).numpy()


def _zeros(design: Design) -> tuple[Array, Array]:
    size = len(design.terms)
    return np.zeros(size), np.zeros((size, size))
