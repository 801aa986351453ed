"""Cells that can be read in two ways, such as 1,234 and 01/02/2024."""

import os
from typing import NamedTuple

import numpy as np

from fedstride.common.errors import FedstrideError
from fedstride.table.reading.cells import Floats, Mask


class Reading(NamedTuple):
    values: Floats
    """NaN where a cell cannot be read."""
    ambiguous: Mask


def stated(variable: str, *choices: str) -> str | None:
    """A convention is the site's own, so it comes from its environment and not from the job."""
    choice = os.environ.get(variable, "").lower()
    if choice and choice not in choices:
        raise FedstrideError(f"{variable} accepts {' or '.join(choices)}, not {choice!r}.")
    return choice or None


def settle(one: Floats, other: Floats) -> Reading:
    """Of a column's two readings, the one that its unambiguous cells bear out."""
    fits_one, fits_other = ~np.isnan(one), ~np.isnan(other)
    only_one, only_other = (fits_one & ~fits_other).any(), (fits_other & ~fits_one).any()
    if only_one != only_other:
        return Reading(one if only_one else other, np.zeros_like(fits_one))
    return Reading(np.where(fits_one, one, other), fits_one & fits_other & (one != other))
