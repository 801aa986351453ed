"""How much privacy has been spent, by the Renyi accountant of Google's dp-accounting."""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel

from fedstride.common.errors import FedstrideError, requiring_extra
from fedstride.common.privacy_settings import Guarantee

if TYPE_CHECKING:  # `status` reads ledgers, and must not wait for numpy
    from fedstride.common.numbers import Array

SPENT = "another round would exceed its privacy budget"
# Whole ones above 2 only: the others take a slow series, which fails to converge at small noise.
_ORDERS = (*range(2, 65), 80, 96, 128, 192, 256, 384, 512, 1024)


class Mechanism(NamedTuple):
    """Gaussian noise on a sum over a Poisson sample."""

    noise: float
    """Its standard deviation, in units of the clip."""
    rate: float
    """The chance of being in the sample; 1 unless the draw is secret."""


class Ledger(BaseModel):
    uses: list[tuple[Mechanism, int]] = []

    def plus(self, mechanism: Mechanism, times: int) -> "Ledger":
        uses = dict(self.uses)
        return Ledger(uses=list((uses | {mechanism: uses.get(mechanism, 0) + times}).items()))

    def epsilon(self, delta: float) -> float:
        if not self.uses:
            return 0.0
        curve = sum(times * _curve(mechanism) for mechanism, times in self.uses)
        from dp_accounting import rdp

        return float(rdp.compute_epsilon(_ORDERS, curve, delta)[0])

    def is_within(self, guarantee: Guarantee) -> bool:
        return self.epsilon(guarantee.delta) <= guarantee.epsilon


@cache
def calibrate(guarantee: Guarantee, rate: float, times: int) -> Mechanism:
    """The least noise, to a thousandth, with which so many uses keep the guarantee."""

    def suffices(noise: float) -> bool:
        return Ledger().plus(Mechanism(noise, rate), times).is_within(guarantee)

    low, high = 0.01, 1.0
    while not suffices(high):  # from below, since under vast noise the accountant loses its digits
        low, high = high, 2 * high
        if high > 1e7:
            raise FedstrideError(
                f"No noise gives epsilon = {guarantee.epsilon:g} at delta = {guarantee.delta:g}. "
                "Raise one of them."
            )
    while high > 1.001 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return Mechanism(high, rate)


@cache
def _curve(mechanism: Mechanism) -> "Array":
    with requiring_extra("privacy"):
        from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, rdp

    accountant = rdp.RdpAccountant(_ORDERS)
    accountant.compose(PoissonSampledDpEvent(mechanism.rate, GaussianDpEvent(mechanism.noise)))
    curve: Array = accountant.rdp
    return curve
