"""`fedstride predict`: writes a file's rows again, with a model's predictions beside them."""

import csv
import datetime
import io
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import infer_dtype
from safetensors import SafetensorError
from safetensors.torch import load

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.status import stale_model
from fedstride.table.exact.model import Regression
from fedstride.table.examples import encode
from fedstride.table.reading.numbers import is_number, to_number
from fedstride.table.reading.rows import Rows, read_rows
from fedstride.table.reading.spelling import tidy
from fedstride.table.site_table import corrected_column
from fedstride.table.task import Network, label_scale, stored_schema

_BATCH = 4096
_DIGITS = 6  # float32 holds no more
_SUSPECT = re.compile(r"\0\s*[=+@-]")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,9})([.,][0-9]{1,9})?")  # 007 is a code
_XLSX_ROWS, _XLSX_COLUMNS, _XLSX_TEXT = 1_048_576, 16_384, 32_767


def predict(model: Path, path: Path) -> tuple[Rows, pd.DataFrame]:
    """The file's rows, and the new columns for those that hold data, by row number."""
    tensors = _load(model)
    if regression := Regression.stored_in(tensors):
        return _by_regression(regression, path)
    if not (schema := stored_schema(tensors)):
        raise FedstrideError(f"{model} was not trained by the task fedstride.table:Table.")
    network = Network(schema).eval()
    network.load_state_dict(tensors)
    rows = _read(path, list(schema.features), schema.header, [schema.label])
    inputs = torch.from_numpy(encode(rows, schema))
    with torch.inference_mode():
        outputs = torch.cat([network(batch) for batch in inputs.split(_BATCH)]).double()
    columns: dict[str, Any] = {}
    if classes := schema.target.names:
        names = pd.Series(classes if len(set(map(type, classes))) == 1 else map(str, classes))
        columns[f"predicted_{schema.label}"] = names.array[outputs.argmax(1).numpy()]
        for name, share in zip(classes, outputs.softmax(1).T, strict=True):
            columns[f"probability_{name}"] = share.numpy().round(4)
    else:
        middle, unit = label_scale(schema)
        digits = _DIGITS - 1 - int(f"{unit:e}".partition("e")[2])
        columns[f"predicted_{schema.label}"] = (middle + unit * outputs[:, 0]).numpy().round(digits)
    return rows, pd.DataFrame(columns, index=rows.data.index)


def _by_regression(regression: Regression, path: Path) -> tuple[Rows, pd.DataFrame]:
    design, reading = regression.design, regression.reading
    names = [each.name for each in design.predictors]
    rows = _read(path, names, reading.header, [each.name for each in design.outcomes])
    typed = [corrected_column(rows, name, reading.correction(name)) for name in names]
    columns = pd.DataFrame(regression.predictions(typed), index=rows.data.index)
    if blank := int(columns.iloc[:, -1].isna().sum()):
        cause = "for a gap, or a category that the model lacks"
        log.warning("%d of %d rows get no prediction, %s", blank, len(rows), cause)
    return rows, columns


def _read(path: Path, wanted: list[str], header: list[str] | None, outcomes: list[str]) -> Rows:
    """A new file with no header row may well lack the `outcomes`."""
    headers = [header, [name for name in header if name not in outcomes]] if header else []
    return read_rows(path, wanted, *headers)


def _load(path: Path) -> dict[str, torch.Tensor]:
    if path.is_dir():
        if not (path / "model.safetensors").exists():
            raise FedstrideError(
                f"{path} holds no model.safetensors. Finish the run, or use `fedstride export`."
            )
        if stale := stale_model(CoordinatorFolder(path)):
            raise FedstrideError(f"{stale} Or name that file itself.")
        path /= "model.safetensors"
    try:
        return load(path.read_bytes())
    except SafetensorError:
        raise FedstrideError(
            f"{path} is not a model. Name a run's state folder, or its model.safetensors."
        ) from None


def write(rows: Rows, predictions: pd.DataFrame, out: Path | None) -> None:
    """Writes in the format of the file's ending, and otherwise as CSV."""
    table = _joined(rows, predictions)
    if out is None:
        sys.stdout.buffer.write(_as_csv(table, rows, "").encode())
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
                text = _as_csv(table, rows, ending)
                # Excel takes a file without the byte order mark for a legacy encoding.
                draft.write_text(text, "utf-8" if text.isascii() else "utf-8-sig")


def _joined(rows: Rows, predictions: pd.DataFrame) -> pd.DataFrame:
    names = [*(rows.header or rows.names), *[""] * (rows.body.shape[1] - len(rows.names))]
    kept = [at for at, name in enumerate(names) if name.strip() or rows.body[at].ne("").any()]
    table = rows.body[kept].set_axis([names[at] for at in kept], axis=1)
    for name in predictions:
        column = predictions[name]
        if column.dtype.kind == "i":  # so that a blank beside a total makes no 1.0 of 1
            column = column.astype("Int64")
        table.insert(table.shape[1], _unused(str(name), list(table)), column)
    return table


def _unused(name: str, taken: list[Any]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _as_csv(table: pd.DataFrame, rows: Rows, ending: str) -> str:
    """CSV with the input's separator and decimal mark, so that it opens as the input does."""
    has_comma = bool(rows.sheet.separator) and rows.decimal == "comma"
    separator = "\t" if ending == ".tsv" else rows.sheet.separator or ","
    columns = [_as_text(column, has_comma) for _, column in table.items()]
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerow(map(_escaped, table.columns))
    writer.writerows(zip(*columns, strict=True))
    return text.getvalue()


def _as_text(column: pd.Series[Any], has_comma: bool) -> list[str]:
    if column.dtype == np.float32:  # whose 0.1 would become 0.10000000149
        column = column.astype(str).astype(float)
    cells = column.to_numpy(object)
    if infer_dtype(cells, skipna=False) != "string":
        cells = np.where(pd.isna(cells), "", cells)
        if has_comma and column.dtype.kind == "f":
            return [str(cell).replace(".", ",") for cell in cells]
    texts = list(map(str, cells))
    # One search of the whole column spares most columns a look at each cell.
    joined = "\0" + "\0".join(texts)
    return list(map(_escaped, texts)) if _SUSPECT.search(joined) or "\r" in joined else texts


def _escaped(text: str) -> str:
    """Escapes what a spreadsheet would run as a formula, or take for the end of a row."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and text.strip("+- ")
    return f"'{text}" if is_formula and not is_number(text) else text


def _write_parquet(table: pd.DataFrame, path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    columns, names = [], list[str]()
    for name, column in table.items():
        try:
            columns.append(pyarrow.array(column))
        except pyarrow.ArrowInvalid, pyarrow.ArrowTypeError:  # a worksheet's mixed column
            columns.append(pyarrow.array(column.map(str)))
        names.append(_unused(str(name), names))
    with path.open("wb") as file:
        pyarrow.parquet.write_table(pyarrow.table(columns, names=names), file)


def _write_xlsx(table: pd.DataFrame, rows: Rows, path: Path) -> None:
    import xlsxwriter

    too_large = FedstrideError("These rows do not fit a worksheet. Write .csv or .parquet instead.")
    if len(table) >= _XLSX_ROWS or table.shape[1] > _XLSX_COLUMNS:
        raise too_large
    settings = {"constant_memory": True, "remove_timezone": True, "nan_inf_to_errors": True}
    with path.open("wb") as file, xlsxwriter.Workbook(file, settings) as book:
        sheet, day = book.add_worksheet(), book.add_format({"num_format": "yyyy-mm-dd"})
        moment = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        for at, name in enumerate(table):
            sheet.write_string(0, at, name)
        used = {rows.names[at] for name in rows.wanted for at in rows.places(name)}
        columns = [_as_cells(column, rows, tidy(name) in used) for name, column in table.items()]
        for row, cells in enumerate(zip(*columns, strict=True), 1):
            for at, cell in enumerate(cells):
                if isinstance(cell, datetime.date):
                    sheet.write_datetime(
                        row, at, cell, day if type(cell) is datetime.date else moment
                    )
                elif isinstance(cell, (int, float)) and abs(cell) < 1e15:
                    sheet.write(row, at, cell)
                elif len(text := str(cell)) > _XLSX_TEXT:
                    raise too_large
                elif text:
                    sheet.write_string(row, at, text)  # never as a formula or a link


def _as_cells(column: pd.Series[Any], rows: Rows, is_used: bool) -> list[Any]:
    """A text file's numbers become numbers, unless that would change an unused cell like 1.10."""
    if column.dtype == np.float32:
        column = column.astype(str).astype(float)
    cells: list[Any] = column.astype(object).fillna("").tolist()
    if not rows.sheet.separator:
        return cells
    decimal = rows.decimal or "point"
    plain = {
        cell: to_number(cell, decimal)
        for cell in set(cells)
        if type(cell) is str and _PLAIN_NUMBER.fullmatch(cell)
        if ("," if decimal == "point" else ".") not in cell
    }
    if is_used or all(tidy(number) == text.replace(",", ".") for text, number in plain.items()):
        return [plain.get(cell, cell) for cell in cells]
    return cells
