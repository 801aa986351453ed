"""Tails of Student's t and the normal distribution, so that the coordinator needs no SciPy."""

import math


def two_sided(statistic: float, degrees: float = math.inf) -> float:
    """The chance of a t beyond this one, on either side. With infinite degrees it is normal."""
    if math.isinf(degrees) or not 0 < abs(statistic) < 1e150:
        return math.erfc(abs(statistic) / math.sqrt(2))
    a, odds = degrees / 2, statistic**2 / degrees
    log_beta = math.lgamma(a) + math.lgamma(0.5) - math.lgamma(a + 0.5)
    front = math.exp(math.log(odds) / 2 - (a + 0.5) * math.log1p(odds) - log_beta)
    if odds * (a + 1) > 1.5:  # the fraction converges fast on only one side of the mean
        return front / a / _beta_fraction(a, 0.5, 1 / (1 + odds))
    return 1 - 2 * front / _beta_fraction(0.5, a, odds / (1 + odds))


def critical(degrees: float = math.inf) -> float:
    """The half width of a 95% interval, in standard errors."""
    low, high = 1.9, 13.0
    while high - low > 1e-14:
        middle = (low + high) / 2
        low, high = (middle, high) if two_sided(middle, degrees) > 0.05 else (low, middle)
    return low


def _beta_fraction(a: float, b: float, x: float) -> float:
    """The incomplete beta function's continued fraction, by Lentz's method."""
    value, upper, lower = 1.0, 1.0, 0.0
    for step in range(1, 100_000):
        m, is_odd = divmod(step, 2)
        term = x * (-(a + m) * (a + b + m) if is_odd else m * (b - m)) / (a + step - 1) / (a + step)
        upper, lower = 1 + term / upper, 1 / (1 + term * lower)
        value *= upper * lower
        if is_odd and abs(upper * lower - 1) < 1e-15:
            break
    return value
