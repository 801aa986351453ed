"""Finds the table in a file: its header, and the rows below that hold data."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fedstride.common.logs import listing, log
from fedstride.table.reading.cells import Cells, Mask, TableError
from fedstride.table.reading.filler import filler_rows, without_empty_rows
from fedstride.table.reading.numbers import decimal_mark, is_number
from fedstride.table.reading.sheets import Sheet, read_sheets
from fedstride.table.reading.spelling import name_key, tidy

HEADER_ROWS = 100  # the header is among so many first rows
_DECIMAL_ROWS = 1000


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
    header: Sequence[str] = ()
    """The names as the file writes them, if it has any."""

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
        if (at := places[0]) not in self._cells:
            self._cells[at] = Cells(source, self.names[at], self.data[at])
        return self._cells[at]

    @cached_property
    def _cells(self) -> dict[int, Cells]:
        return {}


def read_rows(path: Path, wanted: Sequence[str], *headers: Sequence[str]) -> Rows:
    """The rows below the one that names most of `wanted`. A file with none has one of `headers`."""
    sheets = [sheet for sheet in read_sheets(path) if sheet.cells.size]
    keys = set(map(name_key, wanted))
    tops = [
        (len(keys & set(map(name_key, names))), sheet, number, names)
        for sheet in sheets
        for number, names in _candidates(sheet)
    ]
    found, sheet, number, names = max(tops, key=lambda top: top[0], default=(0, None, 0, []))
    if sheet and (found or not wanted) and not (headers and 2 * found < len(keys)):
        own = set(map(name_key, names))
        for count, other, below, theirs in tops:
            # One name, such as the label's, may be on any sheet. Most of the header is not.
            is_alike = count == found and 2 * len(own & set(map(name_key, theirs))) > len(own)
            if other is not sheet and is_alike and len(other.cells) > below:
                raise _two_sheets(sheet, other)
        header = sheet.names or list(map(str, sheet.cells.iloc[number - 1, : len(names)]))
        return replace(_below(sheet, number, names), wanted=wanted, header=header)
    if not sheets:
        raise TableError(f"{path} has no rows of data.")
    if headers:
        for other in sheets[1:]:
            if other.cells.shape[1] == sheets[0].cells.shape[1]:
                raise _two_sheets(sheets[0], other)
        return _headless(sheets[0], headers)
    names = next((names for _, names in _candidates(sheets[0])), [])
    raise _absent(sheets[0].source, wanted[0] if wanted else "", names, is_first=True)


def _two_sheets(sheet: Sheet, other: Sheet) -> TableError:
    return TableError(
        f"{other.source} has the same columns as {sheet.source}. Move all rows to one sheet, or "
        "hide the sheet that should not be read."
    )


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
    body = without_empty_rows(sheet.cells.iloc[header_row:], names)
    data = body
    if not sheet.names and (found := filler_rows(body, names)):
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
