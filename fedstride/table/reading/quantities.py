"""A column of numbers or dates. The job's range, if there is one, settles what cells leave open."""

from collections.abc import Collection
from typing import Literal

import numpy as np

from fedstride.table.reading import dates, numbers
from fedstride.table.reading.cells import MIN_ROWS, Bounds, Cells, Floats, Mask, stated
from fedstride.table.reading.rows import Rows
from fedstride.table.reading.spelling import is_no_quantity, value_key

_NINES = [10**digits - 1 for digits in range(2, 10)]
_CODES = [-9, 99.9, 999.9, -99.9, -999.9, *_NINES, *(-code for code in _NINES)]


def read_quantities(
    cells: Cells,
    rows: Rows,
    kind: Literal["number", "date"],
    bounds: Bounds | None = None,
    marks: Collection[str] = (),
) -> Floats:
    """Numbers, or days since 1970, for each distinct cell. `marks` are the job's own gaps."""
    if kind == "date":
        is_marked = cells.where(lambda cell: value_key(cell) in marks) if marks else np.False_
        values = dates.read_dates(cells, bounds, is_marked)
        _refuse_unread(cells, values, kind, marks)
        return np.where(is_marked, np.nan, values)
    reading = numbers.read_numbers(cells.distinct, rows.decimal, rows.sheet.separator, bounds)
    _refuse_unread(cells, reading.values, kind, marks)
    cells.refuse(reading.ambiguous, numbers.AMBIGUITY)
    is_marked = np.isin(reading.values, [numbers.to_number(mark) for mark in marks])
    values = _with_percentages(cells, np.where(is_marked, np.nan, reading.values), bounds)
    return np.where(_missing_codes(cells, values, bounds), np.nan, values)


def _refuse_unread(cells: Cells, values: Floats, kind: str, marks: Collection[str]) -> None:
    def is_wrong(cell: object) -> bool:
        return not is_no_quantity(key := value_key(cell)) and key not in marks

    wrong = cells.where(is_wrong, among=np.isnan(values))
    cells.refuse(
        cells.where(numbers.is_limit, among=wrong),
        "is a limit, not a measured value. Replace it with the number that all sites use for it, "
        "such as the limit or half of it.",
    )
    cells.refuse(
        wrong,
        f"is not a {kind}. Correct it, or list it in the job as one of this column's missing.",
    )


def _with_percentages(cells: Cells, values: Floats, bounds: Bounds | None) -> Floats:
    """Makes 12 of 12%, which was read as 0.12, where the job's range is in points."""
    is_percent = np.array([type(cell) is str and "%" in cell for cell in cells.distinct], bool)
    is_percent &= ~np.isnan(values)
    if not is_percent.any():
        return values
    choice, points = stated("FEDSTRIDE_PERCENT", "points", "fraction"), (values * 100).round(12)
    if bounds and not choice:
        top = max(map(abs, bounds))
        if top <= 1.5 or np.median(abs(points[is_percent])) > 2.5 * top:
            choice = "fraction"
        elif top >= 5:
            choice = "points"
    if not choice:
        cells.refuse(
            is_percent,
            "may be written without its sign at other sites. Set FEDSTRIDE_PERCENT to points, "
            "which reads 12% as 12, or to fraction, which reads it as 0.12.",
        )
    return np.where(is_percent & (choice == "points"), points, values)


def _missing_codes(cells: Cells, values: Floats, bounds: Bounds | None) -> Mask:
    """Finds codes such as -999 far from all other values, and refuses those that may be real."""
    is_code = np.isin(values, _CODES)
    if not is_code.any():
        return is_code
    others = np.append(values[~is_code & ~np.isnan(values)], bounds or [])
    low, high = (others.min(), others.max()) if others.size else (0, 0)
    span = max(high - low, abs(low), abs(high))
    is_gap = is_code & (values < 0) & ((values < low - 3 * span) | ((values <= -99) & (low >= 0)))
    is_lowest = (values < min(0, low - span / 10)) & (cells.counts >= MIN_ROWS)
    cells.refuse(
        is_code & ~is_gap & (is_lowest | (values > high + 3 * span)),
        "looks like a code for a missing value. If it is, empty those cells, or list it in the job "
        "as one of this column's missing. If not, give the column a range that holds it.",
    )
    return is_gap
