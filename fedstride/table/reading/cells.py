"""One column of a site's file, and cells that read in two ways, such as 1,234 and 01/02/2024."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedstride.common.errors import FedstrideError

type Floats = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type Bounds = tuple[float, float]

MIN_ROWS = 5  # whatever a job says rests on at least so many rows


class TableError(FedstrideError):
    """A fault in a site's file. It quotes the path or cells, so it stays at that site."""


class Cells:
    """A column's distinct values, so that each is parsed once.

    Arrays given to and from these methods have one entry for each of `distinct`.
    """

    def __init__(self, source: str, name: str, column: pd.Series[Any]) -> None:
        self.name, self.source, self._rows = name, source, column.index
        try:
            self._codes, distinct = pd.factorize(column)
        except TypeError, NotImplementedError:  # Parquet's lists and records
            self._codes, distinct = pd.factorize(column.map(str))
        if isinstance(distinct, pd.CategoricalIndex):
            distinct = distinct.astype(distinct.categories.dtype)
        if distinct.dtype == np.float32:  # whose 0.1 is 0.10000000149
            distinct = pd.Index(distinct.to_numpy().astype(str).astype(np.float64))
        self._values, is_null = distinct, self._codes < 0
        self._codes[is_null] = len(distinct)
        self._size = len(distinct) + int(is_null.any())

    @cached_property
    def distinct(self) -> list[Any]:
        return self._values.tolist() + [""] * (self._size - len(self._values))

    def stored(self, kinds: str) -> NDArray[Any] | None:
        """The values, if the file stores them as one of these NumPy kinds."""
        if not isinstance(dtype := self._values.dtype, np.dtype) or dtype.kind not in kinds:
            return None
        return pd.Series(self._values).reindex(range(self._size)).to_numpy()

    @property
    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self._codes, minlength=self._size)

    def where(self, test: Callable[[Any], bool], among: Mask | None = None) -> Mask:
        found = np.zeros(self._size, bool)
        chosen: Iterable[int] = range(len(found)) if among is None else among.nonzero()[0].tolist()
        found[[at for at in chosen if test(self.distinct[at])]] = True
        return found

    def by_row(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[self._codes]

    def describe(self, affected: Mask, cause: str) -> str:
        """Names the first affected row, and says how many others there are."""
        rows = self.by_row(affected).nonzero()[0]
        cell = str(self.distinct[self._codes[rows[0]]])
        more = f" (and {len(rows) - 1} more {'row' if len(rows) == 2 else 'rows'})"
        return (
            f"{self.source}, row {self._rows[rows[0]]}{more * (len(rows) > 1)}, "
            f"column {self.name!r}: {cell[:60]!r} {cause}"
        )

    def refuse(self, affected: Mask, cause: str) -> None:
        if affected.any():
            raise TableError(self.describe(affected, cause))


class Reading(NamedTuple):
    values: Floats
    """NaN where a cell cannot be read."""
    ambiguous: Mask


def stated(variable: str, *choices: str) -> str | None:
    """The convention that the site's environment states. It is the site's own, not the job's."""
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
