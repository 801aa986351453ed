"""Describes a sample's columns in terms that hold nothing about any one row."""

import math
import re
from collections import Counter, defaultdict
from datetime import date, timedelta
from typing import Any

import numpy as np

from fedstride.common.tensors.dtypes import Array
from fedstride.table.examples import MIN_ROWS
from fedstride.table.reading.categories import category_names
from fedstride.table.reading.cells import Cells, Floats
from fedstride.table.reading.quantities import read_quantities
from fedstride.table.reading.rows import Rows
from fedstride.table.reading.spelling import tidy
from fedstride.table.schema import Column, Value
from fedstride.table.typed import column_kind

MOST_CATEGORIES = 100
_FEW = 10  # distinct numbers, which may be codes
_LONGEST_CATEGORY = 80
_TRIED = 1000  # values of one row each, beyond which a column is not searched for categories
_NUMBERS, _DATES = Column(range=[0, 1]), Column(dates=[date.min, date.max])


class LeftOut(Exception):
    """The column has no place in a job. The text says why, and quotes no cell."""


def describe_feature(rows: Rows, name: str, persons: Array | None) -> Column:
    cells = rows.column(name)
    if persons is not None:  # so that a person's value counts once
        pairs = persons * len(cells.distinct) + cells.by_row(np.arange(len(cells.distinct)))
        is_first = np.zeros(len(rows), bool)
        is_first[np.unique(pairs, return_index=True)[1]] = True
        cells = rows.only(is_first).column(name)
    kind = _kind(cells)
    if kind is None:
        return _categories(cells)
    values = _known(cells, kind, rows)
    if kind.dates:
        first, last = (date(1970, 1, 1) + timedelta(days) for days in _inner_ends(values))
        return Column(dates=[date(first.year, 1, 1), date(min(last.year + 1, 9999), 1, 1)])
    if np.isin(values, (0, 1)).all():
        return _categories(cells)
    low, high = _range(values)
    spans_magnitudes = 0 <= low < high / 10 and len(np.unique(values)) > _FEW
    is_skewed = spans_magnitudes and np.median(values) - low < (high - low) / 8
    return Column(range=[low, high], scale="log" if is_skewed else "linear")


def describe_label(rows: Rows, name: str, kind: str | None) -> Column:
    cells = rows.column(name)
    usual = _kind(cells)
    if usual and usual.dates:
        raise LeftOut("dates, where a label is a number or a class")
    if kind == "regression" or (usual and not kind):
        values = _known(cells, _NUMBERS, rows)
        are_classes = (values % 1 == 0).all() and len(np.unique(values)) <= _FEW
        if kind or not are_classes:
            return Column(range=_range(values))
    column = _categories(cells)
    if len(column.names) < 2:
        raise LeftOut(f"fewer than two classes with {MIN_ROWS} rows")
    return column


def _kind(cells: Cells) -> Column | None:
    return {"number": _NUMBERS, "date": _DATES}.get(column_kind(cells))


def _known(cells: Cells, kind: Column, rows: Rows) -> Floats:
    values = cells.by_row(read_quantities(cells, rows, "date" if kind.dates else "number"))
    return np.sort(values[~np.isnan(values)])


def _inner_ends(values: Floats) -> tuple[float, float]:
    """The ends that several rows reach. The extremes would reveal single rows."""
    if len(values) < 2 * MIN_ROWS:
        raise LeftOut("too few values")
    low, high = float(values[MIN_ROWS - 1]), float(values[-MIN_ROWS])
    if low == high:
        raise LeftOut("nearly always the same")
    return low, high


def _range(values: Floats) -> list[float]:
    """The inner ends, carried on as the values before them thin out, then rounded outward."""
    low, high = _inner_ends(values)
    width = high - low
    power = math.floor(math.log10(width / 8))
    step = next(each * 10.0**power for each in (1, 2, 5, 10) if each * 10.0**power * 8 >= width)

    def outward(end: float, inner: float, direction: int) -> float:
        if (values == end).sum() < MIN_ROWS:  # else it is a floor or a ceiling, and no one row's
            end += direction * max(min(2 * abs(end - inner), width / 2), step / 100)
        return round(direction * math.ceil(round(direction * end / step, 9)) * step, 1 - power)

    bottom = outward(low, values[2 * MIN_ROWS - 1], -1)
    top = outward(high, values[-2 * MIN_ROWS], 1)
    return [max(bottom, 0) if low >= 0 else bottom, top]


def _categories(cells: Cells) -> Column:
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    counts, total = cells.counts, 0
    if (counts == 1).sum() > max(_TRIED, counts.sum() * 0.9):
        raise LeftOut("mostly values that few rows share")
    for cell, key, count in zip(
        cells.distinct, category_names(cells), counts.tolist(), strict=True
    ):
        if key is not None:
            spellings[key][tidy(cell)] += count
            total += count
    sizes = Counter({key: each.total() for key, each in sorted(spellings.items())})
    common = [
        key
        for key, size in sizes.most_common(MOST_CATEGORIES)
        if size >= MIN_ROWS and len(key) <= _LONGEST_CATEGORY
    ]
    if total < MIN_ROWS:
        raise LeftOut("too few values")
    if sum(sizes[key] for key in common) < total / 4 or any("@" in key for key in common):
        raise LeftOut("mostly values that few rows share")
    if sizes[common[0]] > counts.sum() - MIN_ROWS:
        raise LeftOut("nearly always the same")
    names = [_name(key, spellings[key]) for key in common]
    return Column(categories=[*sorted(names, key=_order)])


def _name(key: str, spellings: Counter[str]) -> Value:
    if re.fullmatch(r"-?[0-9]{1,15}", key):
        return int(key)
    return max(sorted(spellings), key=spellings.__getitem__)


def _order(name: Value) -> tuple[Any, ...]:
    """Sorts numbers and then words. An order by frequency would say more about the sample."""
    return (1, name.casefold()) if isinstance(name, str) else (0, name)
