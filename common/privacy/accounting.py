"""How much privacy has been spent, by the accountants of Google's dp-accounting.

Neighbouring datasets differ by adding or removing one example, or one site.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel

from fedstride.common.errors import requiring_extra
from fedstride.common.job.schema import Guarantee

if TYPE_CHECKING:  # `status` reads ledgers, and must not wait for numpy
    from fedstride.common.tensors.dtypes import Array

SPENT = "another round would exceed its privacy budget"
# Whole ones above 2 only: the others take a slow series, which fails to converge at small noise.
_ORDERS = (*range(2, 65), 80, 96, 128, 192, 256, 384, 512, 1024)
_ROUNDING = 1e-15  # bounds the error that one use adds to a probability or a divergence
_LEAST_NOISE = 0.01


class Mechanism(NamedTuple):
    """Gaussian noise on a sum over a Poisson sample."""

    noise: float
    """Its standard deviation, in units of the clip."""
    rate: float
    """The chance of being in the sample; 1 unless the draw is secret."""


_Uses = tuple[tuple[Mechanism, int], ...]


class Ledger(BaseModel):
    uses: list[tuple[Mechanism, int]] = []

    def plus(self, mechanism: Mechanism, times: int) -> Ledger:
        uses = dict(self.uses)
        return Ledger(uses=list((uses | {mechanism: uses.get(mechanism, 0) + times}).items()))

    def epsilon(self, delta: float) -> float:
        return _epsilon(tuple(self.uses), delta) if self.uses else 0.0

    def is_within(self, guarantee: Guarantee) -> bool:
        return self.epsilon(guarantee.delta) <= guarantee.epsilon


@cache
def calibrate(guarantee: Guarantee, rate: float, times: int) -> Mechanism:
    """The least noise, to a thousandth, with which so many uses keep the guarantee."""
    with requiring_extra("privacy"):
        from scipy.optimize import brentq

    def excess(exponent: float) -> float:
        spent = _epsilon(((Mechanism(2**exponent, rate), times),), guarantee.delta)
        return math.log(max(spent / guarantee.epsilon, 1e-9))

    high = 0.0
    while excess(high) > 0:
        high += 2
    while excess(high - 1) <= 0:
        if 2 ** (high := high - 1) < _LEAST_NOISE:  # a delta so large that sampling alone meets it
            return Mechanism(2**high, rate)
    exponent = brentq(excess, high - 1, high, xtol=5e-4)
    while excess(exponent) > 0:
        exponent += 5e-4
    return Mechanism(2**exponent, rate)


@lru_cache(maxsize=4096)
def _epsilon(uses: _Uses, delta: float) -> float:
    """Epsilon by the privacy loss distribution (PLD), or else by Renyi divergence."""
    with requiring_extra("privacy"):
        from dp_accounting import get_epsilon_gaussian, rdp

    # Without sampling the distribution is one Gaussian, so this is exact; with it, a bound.
    together = sum(times / mechanism.noise**2 for mechanism, times in uses) ** -0.5
    unsampled = float(get_epsilon_gaussian(together, delta))
    if all(mechanism.rate == 1 for mechanism, _ in uses):
        return unsampled
    count = sum(times for _, times in uses)
    variance = sum(times * _loss_variance(mechanism) for mechanism, times in uses)
    error = (count + 100) * _ROUNDING
    if error > delta / 10 or count > 1e6 or variance > 500:  # too fine or too wide for an FFT
        curve = sum(times * _renyi_curve(mechanism) for mechanism, times in uses)
        return min(unsampled, float(rdp.compute_epsilon(_ORDERS, curve, delta)[0]))
    # Any grid gives an upper bound. This one follows the losses, so that its size is bounded.
    width = max(_loss_range(mechanism) for mechanism, _ in uses)
    grid = min(max(math.sqrt(variance / count) / 8, width / 4000), width / 300)
    total, *others = (part for use in uses for part in _composed(*use, grid))
    for other in others:
        total = total.compose(other)
    return min(unsampled, float(total.get_epsilon_for_delta(delta - error)))


def _composed(mechanism: Mechanism, times: int, grid: float) -> Iterator[Any]:
    """Distributions that add up to so many uses. At one go, time and memory grow with `times`."""
    one, (thousands, rest) = _losses(mechanism, grid), divmod(times, 1000)
    if thousands:
        yield one.self_compose(1000).self_compose(thousands)
    if rest:
        yield one.self_compose(rest)


def _loss_variance(mechanism: Mechanism) -> float:
    """About the variance of one use's privacy loss: its Renyi divergence of order 2."""
    exponent = mechanism.noise**-2
    return math.log1p(mechanism.rate**2 * math.expm1(exponent)) if exponent < 700 else exponent


def _loss_range(mechanism: Mechanism) -> float:
    """From the least privacy loss to the greatest, over ten deviations of the noise each way."""
    noise, rate = mechanism
    reach = 10 / noise + 0.5 / noise**2
    least = math.exp(-reach)
    return reach + math.log((rate + (1 - rate) * least) / (1 - rate + rate * least))


@lru_cache(maxsize=1024)
def _losses(mechanism: Mechanism, grid: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(
        mechanism.noise, sampling_prob=mechanism.rate, value_discretization_interval=grid
    )


@lru_cache(maxsize=4096)
def _renyi_curve(mechanism: Mechanism) -> Array:
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, rdp

    accountant = rdp.RdpAccountant(_ORDERS)
    accountant.compose(PoissonSampledDpEvent(mechanism.rate, GaussianDpEvent(mechanism.noise)))
    curve: Array = accountant.rdp.clip(0) + _ROUNDING  # one rounded to 0 would pass for no loss
    return curve
