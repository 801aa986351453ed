"""One column of a site's file."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedstride.table.reading.errors import TableError

Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]


class Cells:
    """Columns repeat themselves, so each distinct value is parsed once.

    Arrays given to and from these methods have one entry for each of `distinct`.
    """

    def __init__(self, source: str, name: str, column: "pd.Series[Any]") -> None:
        self.name, self._source, self._rows = name, source, column.index
        try:
            self._codes, distinct = pd.factorize(column)
        except (TypeError, NotImplementedError):  # Parquet's lists and records
            self._codes, distinct = pd.factorize(column.map(str))
        self.distinct: list[Any] = distinct.tolist()
        if (is_null := self._codes < 0).any():
            self._codes[is_null] = len(self.distinct)
            self.distinct.append("")

    @property
    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self._codes, minlength=len(self.distinct))

    def where(self, test: Callable[[Any], bool], among: Mask | None = None) -> Mask:
        found = np.zeros(len(self.distinct), bool)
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
            f"{self._source}, row {self._rows[rows[0]]}{more * (len(rows) > 1)}, "
            f"column {self.name!r}: {cell[:60]!r} {cause}"
        )

    def refuse(self, affected: Mask, cause: str) -> None:
        if affected.any():
            raise TableError(self.describe(affected, cause))
