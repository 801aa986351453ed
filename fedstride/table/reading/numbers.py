"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedstride.table.reading.cells import Bounds, Floats, Reading, settle, stated
from fedstride.table.reading.spelling import tidy

AMBIGUITY = (
    "may have a decimal or a thousands separator. Set FEDSTRIDE_DECIMAL to point or comma, "
    "whichever marks decimals in this file."
)

_SWAPPED = str.maketrans(".,", ",.")
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-"} | dict.fromkeys("$€£¥₹"))
_GROUPED = re.compile(
    r"[+-]?([1-9]\d{0,2}([,' \N{RIGHT SINGLE QUOTATION MARK}]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})"
    r"(\.\d*)?"
)


def to_number(cell: Any, decimal: str = "point") -> float:
    """NaN for what is no number with that decimal mark."""
    if type(cell) is str and decimal == "comma":
        cell = cell.translate(_SWAPPED) if "." in cell else cell.replace(",", ".")
    try:
        return math.nan if type(cell) is str and "_" in cell else float(cell)
    except TypeError, OverflowError:
        return math.nan
    except ValueError:
        return _formatted(tidy(cell).translate(_SIGNS).strip())


def _formatted(text: str) -> float:
    factor = 1
    if text[:1] + text[-1:] == "()":
        factor, text = -1, text[1:-1].strip()
    elif text.endswith("-"):
        factor, text = -1, text[:-1]
    if text.endswith("%"):  # which a workbook stores as a fraction
        factor, text = factor * 100, text[:-1].strip()
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[^\d.+-]", "", text)
    try:
        return float(text) / factor
    except ValueError:
        return math.nan


def is_number(cell: Any) -> bool:
    return math.isfinite(to_number(cell)) or math.isfinite(to_number(cell, "comma"))


def is_limit(cell: Any) -> bool:
    """Whether it is a bound such as <0.5, which a laboratory gives for what it cannot measure."""
    text = str(cell).strip()
    return text.startswith(tuple("<>≤≥")) and is_number(text[1:].removeprefix("="))


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """The mark that a file's cells agree on, if any shows one."""
    marked = [cell for cell in cells if type(cell) is str and ("." in cell or "," in cell)]
    point, comma = (~np.isnan(_read(marked, decimal)) for decimal in ("point", "comma"))
    has_point, has_comma = (point & ~comma).any(), (comma & ~point).any()
    return None if has_point == has_comma else "point" if has_point else "comma"


def read_numbers(
    cells: Sequence[Any], usual: str | None, separator: str | None, bounds: Bounds | None
) -> Reading:
    """`usual` is the file's `decimal_mark`, which counts where a column's own cells do not tell."""
    choice = stated("FEDSTRIDE_DECIMAL", "point", "comma")
    first = choice or usual or "point"
    values = _read(cells, first)
    if choice:
        return Reading(values, np.zeros(len(cells), bool))
    is_trusted = usual or not _may_have_decimal_comma(cells, values, separator, bounds)
    second = "point" if first == "comma" else "comma"
    unread = [cells[at] for at in np.isnan(values).nonzero()[0].tolist()]
    if is_trusted and np.isnan(_read(unread, second)).all():
        return Reading(values, np.zeros(len(cells), bool))
    return settle(values, _read(cells, second))


def _may_have_decimal_comma(
    cells: Sequence[Any], values: Floats, separator: str | None, bounds: Bounds | None
) -> bool:
    """1.234 is trusted between commas, and elsewhere if the job's range rules out 1234."""
    if separator == ";" or any(type(cell) is str and "," in cell for cell in cells):
        return True
    if separator == ",":
        return False
    pointed = values[np.array([type(cell) is str and "." in cell for cell in cells], bool)]
    most = 2.5 * max(map(abs, bounds)) if bounds else np.inf
    return bool(pointed.size and np.median(abs(pointed)) * 1000 <= most)


def _read(cells: Sequence[Any], decimal: str) -> Floats:
    values = np.array([to_number(cell, decimal) for cell in cells], np.float64)
    return np.where(np.isinf(values), np.nan, values)
