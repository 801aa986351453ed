"""A file's cells as the numbers that the job says they stand for. NaN marks a gap."""

from datetime import date

import numpy as np

from fedstride.common.logs import listing, log
from fedstride.table.reading import dates, numbers
from fedstride.table.reading.cells import Cells, Floats, Mask
from fedstride.table.reading.rows import Rows
from fedstride.table.reading.spelling import is_missing, is_no_quantity, value_key
from fedstride.table.schema import Column

CROWD = 5  # whatever a job says rests on at least so many rows
_RARE_SHARE = 0.02
_FROM_1970 = date(1970, 1, 1).toordinal()


def bounds(column: Column) -> tuple[float, float]:
    low, high = column.range or [day.toordinal() - _FROM_1970 for day in column.dates or []]
    return low, high


def quantities(cells: Cells, column: Column, rows: Rows) -> Floats:
    """Numbers, or dates as days since 1970, for each distinct cell."""
    marks = set(map(value_key, column.missing))
    if column.dates:
        reading, kind, ambiguity = dates.read_dates(cells.distinct), "date", dates.AMBIGUITY
    else:
        reading = numbers.read_numbers(cells.distinct, rows.decimal, rows.sheet.separator)
        kind, ambiguity = "number", numbers.AMBIGUITY

    def is_wrong(cell: object) -> bool:
        return not is_no_quantity(key := value_key(cell)) and key not in marks

    cells.refuse(
        cells.where(is_wrong, among=np.isnan(reading.values)),
        f"is not a {kind}. Correct it, or list it in the job as one of this column's missing.",
    )
    cells.refuse(reading.ambiguous, ambiguity)
    if column.dates:
        is_marked = cells.where(lambda cell: value_key(cell) in marks) if marks else False
    else:
        is_marked = np.isin(reading.values, [numbers.to_number(mark) for mark in marks])
    return np.where(is_marked, np.nan, reading.values)


def positions(cells: Cells, column: Column) -> tuple[Floats, Mask]:
    """Each distinct cell's place among the categories, and which cells the job does not list."""
    marks = set(map(value_key, column.missing))
    keys = [value_key(cell) for cell in cells.distinct]
    found = np.array([None if key in marks else column.position(key) for key in keys], np.float64)
    is_gap = np.array([is_missing(key) or key in marks for key in keys], bool)
    return found, np.isnan(found) & ~is_gap


def read_feature(rows: Rows, name: str, column: Column) -> Floats:
    if column.optional and not rows.places(name):
        return np.full(len(rows), np.nan)
    cells = rows.column(name)
    if column.categories:
        values, unlisted = positions(cells, column)
        if unlisted.any():
            log.warning("%s", cells.describe(unlisted, "is not in the job, so counts as missing"))
    else:
        values = quantities(cells, column, rows)
        _mention_outliers(cells, column, values)
    return cells.by_row(values)


def read_label(rows: Rows, name: str, column: Column, *, skip_rare: bool) -> Floats:
    cells = rows.column(name)
    if not column.categories:
        values = quantities(cells, column, rows)
        _mention_outliers(cells, column, values)
        return cells.by_row(values)
    values, unlisted = positions(cells, column)
    cause = f"is none of the job's classes ({listing(list(map(repr, column.names)))})"
    # A class that was rare in the sample may be common here, and the model must not miss it.
    is_common = cells.counts >= max(CROWD, _RARE_SHARE * len(rows))
    refused = unlisted & is_common if skip_rare else unlisted
    cells.refuse(refused, f"{cause}. Correct it, or add it to the label's categories.")
    if unlisted.any():
        log.warning("%s", cells.describe(unlisted, f"{cause}, so counts as missing"))
    return cells.by_row(values)


def _mention_outliers(cells: Cells, column: Column, values: Floats) -> None:
    """Some rows always lie beyond a range. Those far beyond suggest another unit, or a code."""
    low, high = bounds(column)
    reach = (high - low) * (100 if column.scale == "log" else 1.5)
    if (is_far := (values < low - reach) | (values > high + reach)).any():
        span = " to ".join(map(str, column.dates)) if column.dates else f"{low:g} to {high:g}"
        cause = f"is far outside the job's {span}; check its unit"
        log.warning("%s", cells.describe(is_far, cause))
