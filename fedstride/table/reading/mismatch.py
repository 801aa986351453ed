"""Refuses a column that as a whole is not what the job describes: other units, codes or gaps."""

import os
from itertools import chain

import numpy as np

from fedstride.common.logs import listing, log
from fedstride.table.reading.categories import is_meaningful_gap
from fedstride.table.reading.cells import MIN_ROWS, Bounds, Cells, Floats, Mask, TableError
from fedstride.table.reading.numbers import is_number
from fedstride.table.reading.spelling import is_genotype, is_no_quantity, name_key, tidy, value_key
from fedstride.table.schema import Column

_MANY, _SEVERAL = 20, 3  # rows; fewer than many may all be unusual by chance
_LONG_LIST = 100  # categories, at which a list has been cut off
_DAYS_BEYOND = 25 * 365  # dates have no units, and a model is used for years


def check_known(cells: Cells, values: Floats) -> None:
    """Refuses a column that has only gaps."""
    if np.isnan(values).all() and cells.counts.sum() >= _MANY and not _is_accepted(cells):
        raise TableError(
            f"{cells.source}: column {cells.name!r} is missing in every row. Fill it in, or give "
            f"it optional = true in the job. {_override(cells)}"
        )


def check_range(cells: Cells, column: Column, bounds: Bounds, values: Floats) -> None:
    """Refuses a column that mostly lies far from its range, and warns of single such values."""
    low, high = bounds
    known = cells.by_row(values)
    known = known[~np.isnan(known)]
    reach = max(1.5 * (high - low), _DAYS_BEYOND if column.dates else 0)
    is_far = (values < low - reach) | (values > high + reach)
    if column.range and len(known):
        # A site may well have twice the ages of a narrow range. Only a larger factor is a unit.
        factor = 10 if len(known) < _MANY or column.scale == "log" else 2
        is_far &= (values > factor * high) | (values < min(low / factor, low * factor))
        # A smaller unit, such as mmol/L, also shrinks the spread, which a young site does not.
        if np.ptp(np.quantile(known, [0.1, 0.9])) < (high - low) / 20:
            is_far |= abs(values) < low / max(factor, 5)
    if not is_far.any():
        return
    span = " to ".join(map(str, column.dates)) if column.dates else f"{low:g} to {high:g}"
    cause = f"is far outside the job's {span}"
    if len(known) >= _SEVERAL and cells.counts[is_far].sum() > len(known) / 2:
        _refuse(
            cells,
            is_far,
            f"{cause}, like most of the column. Convert it to the job's unit, or widen the range.",
        )
    log.warning("%s", cells.describe(is_far, f"{cause}; check its unit"))


def check_categories(cells: Cells, column: Column, places: Floats, unlisted: Mask) -> None:
    """Refuses a column in other codes than the job's, and warns of single unlisted values."""
    counts, is_listed = cells.counts, ~np.isnan(places)
    known = counts[is_listed | unlisted].sum()
    # Rare values, such as small towns, are unlisted in any honest file.
    is_common = unlisted & (counts >= MIN_ROWS) & (len(column.names) < _LONG_LIST)
    if known >= _MANY and (counts[is_common].sum() > known / 2 or not is_listed.any()):
        foreign = unlisted
    elif all(map(is_number, column.names)):
        foreign = _words_for_codes(cells, is_listed, unlisted)
    else:
        foreign = cells.where(is_number, unlisted) & (known >= _SEVERAL and not is_listed.any())
    _refuse(
        cells,
        foreign,
        f"is none of the job's categories ({listing(list(map(repr, column.names)))}), so the "
        "column seems to use other codes. Recode it, or add its values to the categories.",
    )
    if unlisted.any():
        log.warning("%s", cells.describe(unlisted, "is not in the job, so counts as missing"))


def _words_for_codes(cells: Cells, is_listed: Mask, unlisted: Mask) -> Mask:
    """Words where the job has only numbers. The F of a sex would otherwise pass for false."""
    if not cells.where(is_number, is_listed).any():
        is_f = cells.where(lambda cell: value_key(cell) == "f", is_listed)
        words = cells.where(lambda c: not (is_number(c) or is_no_quantity(value_key(c))), unlisted)
        if name_key(cells.name).endswith(("sex", "gender")):
            return words | is_f
        if (is_listed == is_f).all():
            return words
    return np.zeros_like(unlisted)


def check_spellings(cells: Cells, column: Column, places: Floats) -> None:
    """Refuses categories that the job would take for gaps, or merge with others."""
    listed = {tidy(each) for each in chain(column.missing, *column.spellings)}
    is_new = cells.where(lambda cell: tidy(cell) not in listed, cells.counts >= MIN_ROWS)
    _refuse(
        cells,
        cells.where(lambda cell: is_meaningful_gap(tidy(cell), listed), is_new & np.isnan(places)),
        "may be a category or a gap. List it in the job, in this column's categories or missing.",
    )
    texts = {tidy(cells.distinct[at]) for at in (~np.isnan(places)).nonzero()[0].tolist()}
    mixed = {t.casefold() for t in texts if not (t.isupper() or t.islower())}
    merged = {key for key in mixed if is_genotype(key) and {key, key.upper()} & texts}
    _refuse(
        cells,
        cells.where(lambda cell: value_key(cell) in merged, is_new & ~np.isnan(places)),
        "differs from another value only by case. List both in the job's categories.",
    )


def _refuse(cells: Cells, affected: Mask, cause: str) -> None:
    if not _is_accepted(cells):
        cells.refuse(affected, f"{cause} {_override(cells)}")


def _is_accepted(cells: Cells) -> bool:
    """The site's own word for a column, since a trained model's job cannot be edited."""
    names = os.environ.get("FEDSTRIDE_ACCEPT", "")
    return name_key(cells.name) in map(name_key, (names, *names.split(",")))


def _override(cells: Cells) -> str:
    return f"If the column is right as it is, set FEDSTRIDE_ACCEPT={cells.name!r}."
