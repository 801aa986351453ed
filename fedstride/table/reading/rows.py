"""Finds the table in a file: its header, and the rows below that hold data."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from fedstride.common.logs import listing, log
from fedstride.table.reading import filler_rows
from fedstride.table.reading.cells import Cells, Mask
from fedstride.table.reading.errors import TableError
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

    def __len__(self) -> int:
        return len(self.data)

    def only(self, kept: Mask) -> "Rows":
        return self if kept.all() else replace(self, data=self.data[kept])

    @cached_property
    def decimal(self) -> str | None:
        head = self.body.head(_DECIMAL_ROWS).to_numpy(object).ravel()
        return decimal_mark({cell for cell in head if type(cell) is str})

    def places(self, name: str) -> list[int]:
        wanted = name_key(name)
        return [at for at, key in enumerate(self._keys) if key == wanted]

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
    """The header is the row that names most of `wanted`. A file with none has one of `headers`."""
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
        return _below(*best[1:])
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
    """A row of data must not pass for names, which go into the job. Years in order may be names."""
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
    body = filler_rows.without_empty_rows(sheet.cells.iloc[header_row:], names)
    data = body
    if not sheet.names and (found := filler_rows.find(body, names)):
        for number, kind in found.items():
            log.warning("%s, row %d is taken as %s, not as data", sheet.source, number, kind)
        data = body.drop(index=list(found))
    if data.empty:
        raise TableError(f"{sheet.source} has no rows of data.")
    filler_rows.refuse_ragged(sheet, data, names)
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
