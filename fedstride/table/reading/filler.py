"""Rows below a table's header that hold no data: empty rows, units, totals and notes."""

import re
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_object_dtype

from fedstride.table.reading.numbers import is_number
from fedstride.table.reading.spelling import is_no_quantity, value_key

_NEARBY = 50  # rows that show what a column usually holds
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totaa?le?|average|mean):?")


def without_empty_rows(cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Drops empty rows, and a header that is repeated, as where exports were joined."""
    dropped = _rows_like(cells, [""] * cells.shape[1])
    if is_object_dtype(cells[0]):
        dropped += _rows_like(cells, names)
    return cells.drop(index=dropped) if dropped else cells


def _rows_like(cells: pd.DataFrame, texts: list[str]) -> list[int]:
    for at, text in enumerate(texts):
        column = cells[at]
        if is_object_dtype(column):
            alike = [type(cell) is str and cell.strip() == text for cell in column.to_numpy()]
            cells = cells[np.array(alike, bool) | column.isna()]
        else:
            cells = cells[column.isna()]
        if cells.empty:
            break
    return cells.index.tolist()


def filler_rows(body: pd.DataFrame, names: list[str]) -> dict[int, str]:
    """Units just below the header, and totals and notes at the foot, by row number."""
    found = {}
    head, foot = body.head(_NEARBY).to_numpy(object), body.tail(_NEARBY).to_numpy(object)
    if len(head) > 2 and _is_units(head[0], head[1:]):
        found[int(body.index[0])] = "units"
    for back in range(1, len(foot)):
        cells = [value_key(cell) for cell in foot[-back]]
        usual = [{value_key(cell) for cell in column} for column in foot[:-back].T]
        new = [cell for cell, seen in zip(cells, usual, strict=True) if cell and cell not in seen]
        if new and new[0] == next(filter(None, cells)) and _SUMMARY.fullmatch(new[0]):
            found[int(body.index[-back])] = "totals"
        elif len(names) > 2 and new == cells[:1] and not any(cells[1:]) and not is_number(new[0]):
            found[int(body.index[-back])] = "a note"
        else:
            break
    return found


def _is_units(row: Any, below: Any) -> bool:
    """Whether it has words above numbers, and nothing else in common with the rows below."""
    has_unit = False
    for cell, column in zip(row, below.T, strict=True):
        if is_no_quantity(key := value_key(cell)):
            continue
        usual = [each for each in map(value_key, column) if not is_no_quantity(each)]
        if key in usual or key[0].isdigit() or is_number(cell):
            return False
        has_unit |= bool(usual) and all(map(is_number, usual))
    return has_unit
