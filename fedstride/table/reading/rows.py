"""Finds the table in a file: its header, and the rows below that hold data."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_object_dtype

from fedstride.common.logs import listing, log
from fedstride.table.reading.cells import Cells, Mask, TableError
from fedstride.table.reading.numbers import decimal_mark, is_number
from fedstride.table.reading.sheets import Sheet, read_sheets
from fedstride.table.reading.spelling import is_no_quantity, name_key, tidy, value_key

HEADER_ROWS = 100  # the header is among so many first rows
_DECIMAL_ROWS = 1000
_NEARBY = 50  # rows that show what a column usually holds
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totaa?le?|average|mean):?")


@dataclass(frozen=True)
class Rows:
    sheet: Sheet
    names: list[str]
    body: pd.DataFrame
    """Every row below the header that is not empty."""
    data: pd.DataFrame
    """Those that are not units, totals or notes."""
    wanted: Sequence[str] = ()
    """The names that will be asked for."""

    def __len__(self) -> int:
        return len(self.data)

    def only(self, kept: Mask) -> Rows:
        return self if kept.all() else replace(self, data=self.data[kept])

    @cached_property
    def decimal(self) -> str | None:
        head = self.body.head(_DECIMAL_ROWS).to_numpy(object).ravel()
        return decimal_mark({cell for cell in head if type(cell) is str})

    def places(self, name: str) -> list[int]:
        """The columns of that name. Its exact spelling decides between pT and PT."""
        key = name_key(name)
        alike = [at for at, each in enumerate(self._keys) if each == key]
        exact = [at for at in alike if self.names[at] == tidy(name)]
        if exact or any(
            name_key(each) == key and each != name for each in self.wanted if name in self.wanted
        ):
            return exact
        return alike

    @cached_property
    def _keys(self) -> list[str]:
        return [name_key(name) for name in self.names]

    def column(self, name: str) -> Cells:
        source, places = self.sheet.source, self.places(name)
        if not places:
            raise _absent(source, name, self.names)
        if len(places) > 1:
            raise TableError(
                f"{source}: columns {places[0] + 1} and {places[1] + 1} are both named {name!r}. "
                "Rename one."
            )
        return Cells(source, self.names[places[0]], self.data[places[0]])


def read_rows(path: Path, wanted: Sequence[str], *headers: Sequence[str]) -> Rows:
    """The rows below the one that names most of `wanted`. A file with none has one of `headers`."""
    sheets, keys = [], set(map(name_key, wanted))
    best: tuple[int, Sheet, int, list[str]] | None = None
    for sheet in read_sheets(path):
        sheets += [sheet] if sheet.cells.size else []
        for number, names in _candidates(sheet):
            if (found := len(keys & set(map(name_key, names)))) > (best[0] if best else 0):
                best = found, sheet, number, names
        if best and best[0] == len(keys):
            break
    if best and not (headers and 2 * best[0] < len(keys)):
        return replace(_below(*best[1:]), wanted=wanted)
    if not sheets:
        raise TableError(f"{path} has no rows of data.")
    if headers:
        return _headless(sheets[0], headers)
    names = next((names for _, names in _candidates(sheets[0])), [])
    raise _absent(sheets[0].source, wanted[0], names, is_first=True)


def _candidates(sheet: Sheet) -> list[tuple[int, list[str]]]:
    """Rows that could be the header, fullest first, since a title may name a column too."""
    if sheet.names:
        return [(0, [tidy(name) for name in sheet.names])]
    head = sheet.cells.head(HEADER_ROWS).to_numpy(object)
    widths = [head.shape[1]] * len(head) if sheet.widths is None else sheet.widths
    rows = [(at + 1, [tidy(cell) for cell in row[: widths[at]]]) for at, row in enumerate(head)]
    rows = [(number, names) for number, names in rows if _could_be_names(names)]
    return sorted(rows, key=lambda row: -sum(map(bool, row[1])))


def _could_be_names(cells: list[str]) -> bool:
    """Whether a row may be the header, whose names go into the job. Years in order may be."""
    numbers = [cell for cell in cells if is_number(cell)]
    if 2 * len(numbers) <= len(cells) - cells.count(""):
        return any(cells)
    wholes = [int(cell) for cell in numbers if cell.isdecimal()]
    return len(wholes) == len(numbers) > 2 and wholes == sorted(set(wholes))


def _headless(sheet: Sheet, headers: Sequence[Sequence[str]]) -> Rows:
    filled = sheet.cells.head(HEADER_ROWS).map(tidy) != ""
    is_data = filled.sum(axis=1) * 2 > filled.sum(axis=1).max()
    first = int(is_data.to_numpy().argmax())
    least = int(filled.any().to_numpy().nonzero()[0].max(initial=0)) + 1
    most = sheet.cells.shape[1] if sheet.widths is None else int(sheet.widths[first])
    for names in headers:
        if least <= len(names) <= most:
            return _below(sheet, first, list(names))
    raise TableError(
        f"{sheet.source} has no row that names its columns, and has {least} columns where the "
        f"given header has {len(headers[0])}."
    )


def _below(sheet: Sheet, header_row: int, names: list[str]) -> Rows:
    body = _without_empty_rows(sheet.cells.iloc[header_row:], names)
    data = body
    if not sheet.names and (found := _filler_rows(body, names)):
        for number, kind in found.items():
            log.warning("%s, row %d is taken as %s, not as data", sheet.source, number, kind)
        data = body.drop(index=list(found))
    if data.empty:
        raise TableError(f"{sheet.source} has no rows of data.")
    _refuse_ragged(sheet, data, names)
    return Rows(sheet, names, body, data)


def _absent(source: str, name: str, names: list[str], *, is_first: bool = False) -> TableError:
    spelt = {name_key(each): each for each in names if each}
    if near := difflib.get_close_matches(name_key(name), spelt, 1, 0.7):
        advice = f"The nearest is {spelt[near[0]]!r}."
    elif is_first:
        advice = (
            "If it has no header, name its columns with --header, or in the job's options.header."
        )
    else:
        advice = "If a site may lack it, give it optional = true in the job."
    has = f" It has {listing([repr(each[:40]) for each in spelt.values()])}." if spelt else ""
    return TableError(f"{source} has no column {name!r}.{has} {advice}")


def _without_empty_rows(cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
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


def _filler_rows(body: pd.DataFrame, names: list[str]) -> dict[int, str]:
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


def _refuse_ragged(sheet: Sheet, data: pd.DataFrame, names: list[str]) -> None:
    """Refuses a row with a stray or a lost separator, which moves cells into other columns."""
    if sheet.widths is None:
        return
    widths = sheet.widths[data.index.to_numpy() - 1]
    named = max(at for at, name in enumerate(names, 1) if name)
    is_ragged = (widths < named) | (widths > max(named, np.bincount(widths).argmax()))
    is_ragged &= widths != len(names)
    for at in range(len(names), data.shape[1]):
        is_ragged |= (data[at].map(tidy) != "").to_numpy()
    if is_ragged.any():
        first = int(is_ragged.argmax())
        raise TableError(
            f"{sheet.source}, row {data.index[first]} has {widths[first]} cells where the header "
            f"has {named}. Every row needs a cell for each column, and a cell that holds "
            f"{sheet.separator!r} needs quotes around it."
        )
