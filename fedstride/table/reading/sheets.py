"""A CSV, Parquet or spreadsheet file as grids of cells. Libraries do all the reading."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import chardet
import numpy as np
import pandas as pd
from clevercsv.detect import Detector
from numpy.typing import NDArray

from fedstride.table.reading.cells import TableError

_SEPARATORS = [",", ";", "\t", "|"]
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SNIFFED_LINES, _SNIFFED_BYTES = 100, 1 << 16


@dataclass(frozen=True)
class Sheet:
    source: str
    """The file, and its worksheet, as messages name them."""
    cells: pd.DataFrame
    """Indexed by row number, from 1 as a spreadsheet shows it. Columns count from 0."""
    names: list[str] | None = None
    """Parquet keeps them apart from the cells."""
    separator: str | None = None
    widths: NDArray[np.intp] | None = None
    """How many cells each row of a text file has."""

    def __post_init__(self) -> None:
        self.cells.index = pd.RangeIndex(1, len(self.cells) + 1)
        self.cells.columns = pd.RangeIndex(self.cells.shape[1])


def read_sheets(path: Path) -> Iterator[Sheet]:
    """Reads the file by its content, since its ending is often wrong or absent."""
    content = path.read_bytes()
    if content.startswith(b"PAR1"):
        yield _read_parquet(path, content)
    elif content.startswith(_WORKBOOKS):
        yield from _read_workbook(path, content)
    else:
        yield _read_text(path, content)


def _read_parquet(path: Path, content: bytes) -> Sheet:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise TableError(f"{path} is not a whole Parquet file: {error}") from None
    cells = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    return Sheet(str(path), cells, names=table.column_names)


def _read_workbook(path: Path, content: bytes) -> Iterator[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for each in book.sheets_metadata:
            if each.typ == SheetTypeEnum.WorkSheet and each.visible == SheetVisibleEnum.Visible:
                sheet = book.get_sheet_by_name(each.name, load_merged_cells=True)
                grid = [list(map(_whole, row)) for row in sheet.to_python(skip_empty_area=False)]
                for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
                    for row in grid[top + 1 : bottom + 1]:  # each row shows the merged cell
                        row[left : left + 1] = grid[top][left : left + 1]
                yield Sheet(f"{path}, sheet {each.name!r}", pd.DataFrame(grid, dtype=object))
    except CalamineError as error:
        raise TableError(f"{path} is not a workbook that can be read: {error}.") from None


def _whole(cell: object) -> object:
    """Gives 12 for 12.0, which is how a workbook stores it."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < 1e15 else cell


def _read_text(path: Path, content: bytes) -> Sheet:
    content = _as_utf8(path, content)
    if stated := re.match(rb'"?sep=([,;\t|])"?(?=\n)', content):  # as Excel understands
        separator, content = stated[1].decode(), content[stated.end() :]
    else:
        head = "\n".join(
            content[:_SNIFFED_BYTES].decode(errors="ignore").split("\n")[:_SNIFFED_LINES]
        )
        dialect = Detector().detect(head, _SEPARATORS)
        separator = (dialect and dialect.delimiter) or ","
    widths = _count_cells(path, content, separator)
    if not widths.any():
        raise TableError(f"{path} is empty.")
    try:
        cells = pd.read_csv(
            io.BytesIO(content),
            sep=separator,
            header=None,
            names=range(widths.max()),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        if "EOF inside string" in str(error):
            raise _unclosed(path, len(widths)) from None
        raise TableError(f"{path} cannot be read as CSV: {str(error).strip()}.") from None
    if content.count(b"\n") + (not content.endswith(b"\n")) > len(widths):
        _refuse_quoted_rows(path, cells, separator, widths)
    return Sheet(str(path), cells, separator=separator, widths=widths)


def _as_utf8(path: Path, content: bytes) -> bytes:
    encoding = chardet.detect(content, max_bytes=len(content) + 1, prefer_superset=True)["encoding"]
    if not encoding:
        raise TableError(f"{path} is not a CSV, Parquet or xlsx file.")
    text = io.TextIOWrapper(io.BytesIO(content), encoding, errors="replace").read()
    return text.replace("\0", "").encode()


def _count_cells(path: Path, content: bytes, separator: str) -> NDArray[np.intp]:
    """How many cells each row has. pandas would pad a short row, and hide that they have moved."""
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8")
    widths: list[int] = []
    try:
        widths.extend(map(len, csv.reader(lines, delimiter=separator, skipinitialspace=True)))
    except csv.Error:
        raise _unclosed(path, len(widths) + 1) from None
    return np.array(widths, dtype=np.intp)


def _refuse_quoted_rows(
    path: Path, cells: pd.DataFrame, separator: str, widths: NDArray[np.intp]
) -> None:
    """Refuses a cell that holds whole rows, as between two ditto marks or other stray quotes."""
    for (row, _), cell in np.ndenumerate(cells.to_numpy()):
        if "\n" in cell and (count := cell.count(separator)) >= widths[row] - 1:
            breaks = cell.count("\n")
            is_ditto = cell.lstrip(" ").startswith((separator, "\n"))
            is_regular = count == breaks * (widths[row] - 1) and (breaks > 2 or separator == "\t")
            if count and (is_ditto or is_regular):
                raise TableError(
                    f'{path}, row {row + 1}: a quote (") joins {breaks + 1} rows into one. If it '
                    "is a ditto mark, write out the value. Otherwise remove it."
                )


def _unclosed(path: Path, row: int) -> TableError:
    return TableError(f'{path}, row {row}: a cell opens a quote (") and does not close it.')
