"""A file's cells as the numbers that the job says they stand for. NaN marks a gap."""

from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedstride.common.logs import listing, log
from fedstride.table.reading import mismatch
from fedstride.table.reading.cells import MIN_ROWS as MIN_ROWS
from fedstride.table.reading.cells import Cells, Floats, Mask, TableError
from fedstride.table.reading.quantities import read_quantities
from fedstride.table.reading.rows import Rows, read_rows
from fedstride.table.reading.spelling import is_missing, value_key
from fedstride.table.schema import Column, Schema

REACH = 4  # inputs stop at so many half ranges from the middle, so that no typo wrecks a round
_LOG_FLOOR = 1000  # a log scale turns linear this far below its range's largest magnitude
_RARE_SHARE = 0.02
_FROM_1970 = date(1970, 1, 1).toordinal()


def read_examples(path: Path, schema: Schema) -> tuple[NDArray[np.float32], Floats]:
    """The inputs and the label of each row that has a label."""
    rows, labels = labelled(read_listed(path, schema), schema)
    return encode(rows, schema), labels


def read_listed(path: Path, schema: Schema) -> Rows:
    return read_rows(path, list(schema.columns), *filter(None, [schema.header]))


def labelled(rows: Rows, schema: Schema) -> tuple[Rows, Floats]:
    """The rows that have a label, and their labels."""
    labels = _read_label(rows, schema.label, schema.target, skip_rare=schema.skip_rare_labels)
    has_label, source = ~np.isnan(labels), rows.sheet.source
    if not has_label.any():
        raise TableError(f"{source} has no row with a label in column {schema.label!r}.")
    if not has_label.all():
        first = rows.data.index[int(has_label.argmin())]
        log.warning(
            "%s: skipping %d of %d rows for want of a label, from row %d",
            *(source, (~has_label).sum(), len(rows), first),
        )
    return rows.only(has_label), labels[has_label]


def encode(rows: Rows, schema: Schema) -> NDArray[np.float32]:
    """Quantities, whose ranges become -1 to 1, then categories' positions. NaN marks a gap."""
    rows = replace(rows, wanted=list(schema.columns))
    scaled, categories = [], []
    for name, column in schema.features.items():
        values = _read_feature(rows, name, column)
        if column.categories:
            categories.append(values)
        else:
            scaled.append(_scaled(values, column))
        if column.dates:  # the time of year, week and day; 1970 began on a Thursday
            cycles = values / 365.2425, (values + 3) / 7, values
            scaled += [cycle % 1 * 2 - 1 for cycle in cycles]
    return np.stack(scaled + categories, axis=1, dtype=np.float32)


def _scaled(values: Floats, column: Column) -> Floats:
    ends = np.array(_bounds(column), np.float64)
    with np.errstate(over="ignore"):
        if column.scale == "log":
            floor = ends[0] if ends[0] > 0 else abs(ends).max() / _LOG_FLOOR
            values, ends = np.arcsinh(values / floor), np.arcsinh(ends / floor)
        scaled: Floats = np.clip((values - ends.mean()) / np.ptp(ends) * 2, -REACH, REACH)
    return scaled


def _bounds(column: Column) -> tuple[float, float]:
    low, high = column.range or [day.toordinal() - _FROM_1970 for day in column.dates or []]
    return low, high


def quantities(cells: Cells, column: Column, rows: Rows) -> Floats:
    """Numbers, or dates as days since 1970, for each distinct cell."""
    marks = set(map(value_key, column.missing))
    return read_quantities(
        cells, rows, "date" if column.dates else "number", _bounds(column), marks
    )


def positions(cells: Cells, column: Column) -> tuple[Floats, Mask]:
    """Each distinct cell's place among the categories, and which cells the job does not list."""
    marks = set(map(value_key, column.missing))
    keys = [value_key(cell) for cell in cells.distinct]
    found = np.array(
        [
            None if key in marks else column.position(cell)
            for cell, key in zip(cells.distinct, keys, strict=True)
        ],
        np.float64,
    )
    is_gap = np.array([is_missing(key) or key in marks for key in keys], bool)
    return found, np.isnan(found) & ~is_gap


def _read_feature(rows: Rows, name: str, column: Column) -> Floats:
    if column.optional and not rows.places(name):
        return np.full(len(rows), np.nan)
    cells = rows.column(name)
    if column.categories:
        values, unlisted = positions(cells, column)
        mismatch.check_spellings(cells, column, values)
        mismatch.check_categories(cells, column, values, unlisted)
    else:
        values = _checked_quantities(cells, column, rows)
    if not column.optional:
        mismatch.check_known(cells, values)
    return cells.by_row(values)


def _read_label(rows: Rows, name: str, column: Column, *, skip_rare: bool) -> Floats:
    cells = rows.column(name)
    if not column.categories:
        return cells.by_row(_checked_quantities(cells, column, rows))
    values, unlisted = positions(cells, column)
    mismatch.check_spellings(cells, column, values)
    cause = f"is none of the job's classes ({listing(list(map(repr, column.names)))})"
    # A class that was rare in the sample may be common here, and the model must not miss it.
    is_common = cells.counts >= max(MIN_ROWS, _RARE_SHARE * len(rows))
    refused = unlisted & is_common if skip_rare else unlisted
    cells.refuse(refused, f"{cause}. Correct it, or add it to the label's categories.")
    if unlisted.any():
        log.warning("%s", cells.describe(unlisted, f"{cause}, so counts as missing"))
    return cells.by_row(values)


def _checked_quantities(cells: Cells, column: Column, rows: Rows) -> Floats:
    values = quantities(cells, column, rows)
    mismatch.check_range(cells, column, _bounds(column), values)
    return values
