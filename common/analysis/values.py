"""Turns whatever a task gives as a column into numbers, dates or texts."""

import datetime
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from fedstride.common.tensors.dtypes import Array


def as_column(given: Any) -> Array:
    """A flat array of numbers, of datetime64, or else of objects with None for each gap."""
    if hasattr(given, "detach"):  # a tensor, perhaps of a dtype that numpy lacks
        given = given.detach().cpu().double()
    if isinstance(given, (list, tuple)) and given and all(getattr(x, "ndim", 0) for x in given):
        return np.concatenate([as_column(each) for each in given])  # images, or batches
    values = np.asarray(given, None if hasattr(given, "dtype") else object).ravel()
    if values.dtype != object:
        return values
    cells = values.tolist()
    if (kinds := set(map(type, cells))) <= {str, type(None)}:
        return values
    cells = [None if _is_gap(each) else each for each in cells]
    kinds = set(map(type, cells)) - {type(None)}
    if all(issubclass(kind, (Real, Decimal, np.bool_)) for kind in kinds):
        return np.array(cells, float)
    if all(issubclass(kind, datetime.date) for kind in kinds):
        return np.array(list(map(_in_utc, cells)), "datetime64[s]")
    return np.array(cells, object)


def _is_gap(cell: Any) -> bool:
    """NaN and NaT differ from themselves, and pandas' NA cannot say."""
    return type(cell).__name__ == "NAType" or bool(cell != cell)


def _in_utc(moment: Any) -> Any:
    if getattr(moment, "tzinfo", None):
        return moment.astimezone(datetime.UTC).replace(tzinfo=None)
    return moment
