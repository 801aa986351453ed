"""A site's file as a model's inputs and labels."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedstride.common.logs import log
from fedstride.table.reading.cells import Floats
from fedstride.table.reading.errors import TableError
from fedstride.table.reading.rows import Rows, read_rows
from fedstride.table.reading.values import bounds, read_feature, read_label
from fedstride.table.schema import Column, Schema

REACH = 4  # inputs stop at so many half ranges from the middle, so that no typo wrecks a round
_LOG_FLOOR = 1000  # a log scale turns linear this far below its range's largest magnitude


def read_examples(path: Path, schema: Schema) -> tuple[NDArray[np.float32], Floats]:
    """The inputs and the label of each row that has a label."""
    rows = read_rows(path, list(schema.columns), *filter(None, [schema.header]))
    labels = read_label(rows, schema.label, schema.target, skip_rare=schema.skip_rare_labels)
    has_label, source = ~np.isnan(labels), rows.sheet.source
    if not has_label.any():
        raise TableError(f"{source} has no row with a label in column {schema.label!r}.")
    if not has_label.all():
        first = rows.data.index[int(has_label.argmin())]
        log.warning(
            "%s: skipping %d of %d rows for want of a label, from row %d",
            *(source, (~has_label).sum(), len(rows), first),
        )
    return encode(rows.only(has_label), schema), labels[has_label]


def encode(rows: Rows, schema: Schema) -> NDArray[np.float32]:
    """Quantities, whose ranges become -1 to 1, then categories' positions. NaN marks a gap."""
    quantities, positions = [], []
    for name, column in schema.features.items():
        values = read_feature(rows, name, column)
        if column.categories:
            positions.append(values)
        else:
            quantities.append(_scaled(values, column))
        if column.dates:  # the time of year, week and day; 1970 began on a Thursday
            cycles = values / 365.2425, (values + 3) / 7, values
            quantities += [cycle % 1 * 2 - 1 for cycle in cycles]
    return np.stack(quantities + positions, axis=1, dtype=np.float32)


def _scaled(values: Floats, column: Column) -> Floats:
    ends = np.array(bounds(column), np.float64)
    with np.errstate(over="ignore"):
        if column.scale == "log":
            floor = ends[0] if ends[0] > 0 else abs(ends).max() / _LOG_FLOOR
            values, ends = np.arcsinh(values / floor), np.arcsinh(ends / floor)
        scaled: Floats = np.clip((values - ends.mean()) / np.ptp(ends) * 2, -REACH, REACH)
    return scaled
