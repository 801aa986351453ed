"""Writes a file's rows again, with predictions beside them."""

import datetime
import re
import sys
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from fedstride.common import files
from fedstride.common.errors import FedstrideError
from fedstride.table.numbers import is_number, to_number
from fedstride.table.rows import Rows

_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,9})([.,][0-9]{1,9})?")  # 007 is a code
_XLSX_ROWS, _XLSX_COLUMNS, _XLSX_TEXT = 1_048_576, 16_384, 32_767


def write(rows: Rows, predictions: pd.DataFrame, out: Path | None) -> None:
    """In the format of the file's ending, and otherwise as CSV."""
    table = _joined(rows, predictions)
    if out is None:
        _write_csv(table, rows, sys.stdout, "")
        return
    if not out.parent.is_dir():
        raise FedstrideError(f"The folder {out.parent} does not exist.")
    with files.replacing(out) as draft, files.naming(out):
        draft.touch(0o600)
        match out.suffix.lower():
            case ".parquet":
                _write_parquet(table, draft)
            case ".xlsx":
                _write_xlsx(table, rows, draft)
            case ending:
                # Excel takes a file without the byte order mark for a legacy encoding.
                encoding = "utf-8" if _is_ascii(table) else "utf-8-sig"
                with draft.open("w", encoding=encoding, newline="") as file:
                    _write_csv(table, rows, file, ending)


def _joined(rows: Rows, predictions: pd.DataFrame) -> pd.DataFrame:
    names = dict(enumerate(rows.names))
    kept = [at for at in rows.body if names.get(at) or rows.body[at].ne("").any()]
    table = rows.body[kept].rename(columns=lambda at: names.get(at, ""))
    for name in predictions:
        column = predictions[name].convert_dtypes(convert_floating=False, convert_integer=False)
        if len(rows.body) > len(rows) and column.dtype.kind == "i":
            column = column.astype("Int64")  # so that a blank beside a total makes no 1.0 of 1
        table.insert(table.shape[1], _unused(str(name), list(table)), column)
    return table


def _unused(name: str, taken: list[Any]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _texts(table: pd.DataFrame) -> dict[int, set[str]]:
    columns = {at: table.iloc[:, at] for at in range(table.shape[1])}
    return {
        at: {cell for cell in column.tolist() if type(cell) is str}
        for at, column in columns.items()
        if column.dtype.kind == "O"
    }


def _is_ascii(table: pd.DataFrame) -> bool:
    return all(
        "".join(texts).isascii() for texts in [list(map(str, table)), *_texts(table).values()]
    )


def _write_csv(table: pd.DataFrame, rows: Rows, file: TextIO, ending: str) -> None:
    """With the input's separator and decimal mark, so that it opens as the input does."""
    table = table.rename(columns=_defused)
    for at, texts in _texts(table).items():
        if risky := {text: safe for text in texts if (safe := _defused(text)) != text}:
            table.isetitem(at, table.iloc[:, at].astype(object).replace(risky).array)
    separator = "\t" if ending == ".tsv" else rows.sheet.separator or ","
    has_comma = rows.sheet.separator and rows.decimal == "comma"
    table.to_csv(file, sep=separator, decimal="," if has_comma else ".", index=False)


def _defused(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = _FORMULA.match(text) and text.strip("- ") and not is_number(text)
    return f"'{text}" if is_formula else text


def _write_parquet(table: pd.DataFrame, path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    columns, names = [], list[str]()
    for name, column in table.items():
        try:
            columns.append(pyarrow.array(column))
        except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError):  # a worksheet's mixed column
            columns.append(pyarrow.array(column.map(str)))
        names.append(_unused(str(name), names))
    with path.open("wb") as file:
        pyarrow.parquet.write_table(pyarrow.table(columns, names=names), file)


def _write_xlsx(table: pd.DataFrame, rows: Rows, path: Path) -> None:
    import xlsxwriter

    longest = max((len(text) for texts in _texts(table).values() for text in texts), default=0)
    if len(table) >= _XLSX_ROWS or table.shape[1] > _XLSX_COLUMNS or longest > _XLSX_TEXT:
        raise FedstrideError("These rows do not fit a worksheet. Write .csv or .parquet instead.")
    settings = {"constant_memory": True, "remove_timezone": True, "nan_inf_to_errors": True}
    with path.open("wb") as file, xlsxwriter.Workbook(file, settings) as book:
        sheet, day = book.add_worksheet(), book.add_format({"num_format": "yyyy-mm-dd"})
        moment = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        for at, name in enumerate(table):
            sheet.write_string(0, at, name)
        for row, cells in enumerate(table.astype(object).fillna("").to_numpy(), 1):
            for at, cell in enumerate(cells):
                if rows.sheet.separator and type(cell) is str and _PLAIN_NUMBER.fullmatch(cell):
                    cell = _number_or_text(cell, rows.decimal or "point")
                if isinstance(cell, datetime.date):
                    sheet.write_datetime(
                        row, at, cell, day if type(cell) is datetime.date else moment
                    )
                elif isinstance(cell, (int, float)) and abs(cell) < 1e15:
                    sheet.write(row, at, cell)
                elif text := str(cell):
                    sheet.write_string(row, at, text)  # never as a formula or a link


def _number_or_text(text: str, decimal: str) -> float | str:
    return text if ("," if decimal == "point" else ".") in text else to_number(text, decimal)
