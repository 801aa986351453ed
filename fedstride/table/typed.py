"""A column as numbers, dates or categories, where no job describes it."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedstride.table.reading import dates, numbers
from fedstride.table.reading.categories import category_names
from fedstride.table.reading.cells import Cells
from fedstride.table.reading.quantities import read_quantities
from fedstride.table.reading.rows import Rows
from fedstride.table.reading.spelling import is_no_quantity, value_key

type Kind = Literal["number", "date", "category"]

_FEW = 10  # distinct numbers, which may be codes
_TRIED = 1000  # distinct cells that decide a column's kind
_SECONDS_A_DAY = 86_400


def typed_column(rows: Rows, name: str, kind: Kind | None = None) -> NDArray[Any]:
    """An entry for each row: float64 with NaN, datetime64[s] with NaT, or str with None.

    Raises `TableError` where another site might read the same cell in another way.
    """
    cells = rows.column(name)
    kind = kind or column_kind(cells)
    if kind == "category":
        return cells.by_row(np.array(category_names(cells), object))
    values = read_quantities(cells, rows, kind)
    if kind == "date":
        return cells.by_row((values * _SECONDS_A_DAY).round().astype("datetime64[s]"))
    return cells.by_row(values)


def column_kind(cells: Cells) -> Kind:
    """The kind that most rows have, so that a few wrong cells do not decide."""
    tried = [
        (cell, count)
        for cell, count in zip(cells.distinct[:_TRIED], cells.counts, strict=False)
        if not is_no_quantity(value_key(cell))
    ]
    limits = sum(count for cell, count in tried if numbers.is_limit(cell))

    def is_usual(fitting: list[int], others: int = 0) -> bool:
        # A few codes such as 1, 2, 3 and "3+" are categories.
        is_varied = len(fitting) > _FEW or 0 < len(fitting) == len(tried)
        return is_varied and sum(fitting) + others >= 0.8 * sum(count for _, count in tried)

    if is_usual([n for c, n in tried if numbers.is_number(c) and type(c) is not bool], limits):
        return "number"
    return "date" if is_usual([n for c, n in tried if dates.looks_like_a_date(c)]) else "category"
