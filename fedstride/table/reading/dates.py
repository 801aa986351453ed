"""Dates and times as people and spreadsheets write them, read as days since 1970."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedstride.table.reading.cells import Floats, Reading, settle, stated
from fedstride.table.reading.numbers import to_number

AMBIGUITY = (
    "may have its day or its month first. Set FEDSTRIDE_DATES to day-first or month-first, "
    "whichever this file has."
)

_YEAR_FIRST = re.compile(r"\d{4}([/.-])\d\d?\1\d\d?(?![\d/.])")
_YEAR_LAST = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(,? .*)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MONTH_NAME = re.compile(rf"(\d\d?[ -]?{_MONTH}|{_MONTH} \d\d?,?)[ -]?\d\d", re.IGNORECASE)
_SERIAL_OF_1970, _LAST_SERIAL = 25569, 110_000  # spreadsheets count days from 1899-12-30


def looks_like_a_date(cell: Any) -> bool:
    text = str(cell).strip()
    return bool(_YEAR_FIRST.match(text) or _YEAR_LAST.fullmatch(text) or _MONTH_NAME.match(text))


def read_dates(cells: Sequence[Any]) -> Reading:
    texts = [str(cell).strip() for cell in cells]
    order = stated("FEDSTRIDE_DATES", "day-first", "month-first")
    days = _read(texts, order or "day-first")
    if order or not any(map(_YEAR_LAST.fullmatch, texts)):
        return Reading(days, np.zeros(len(texts), bool))
    return settle(days, _read(texts, "month-first"))


def _read(texts: list[str], order: str) -> Floats:
    plain = np.array([_year_first(text, order) for text in texts], object)
    days = _days(plain, "ISO8601")
    # Month names and AM or PM take the slow parser.
    rest = np.isnan(days) & (plain != "")
    days[rest] = _days(plain[rest], "mixed")
    for at in (plain == "").nonzero()[0]:
        serial = to_number(texts[at].replace(",", "."))
        if 10_000 <= serial < _LAST_SERIAL:  # a lone year is no serial number
            days[at] = serial - _SERIAL_OF_1970
    return days


def _year_first(text: str, order: str) -> str:
    """Empty for what is no date in that order."""
    if _YEAR_FIRST.match(text):
        return text
    if not (parts := _YEAR_LAST.fullmatch(text)):
        return text if _MONTH_NAME.match(text) else ""
    day, mark, month, year, time = parts.groups("")
    if order == "month-first" and mark != ".":  # dots always follow the day
        day, month = month, day
    if len(year) == 2:
        year = ("19" if year >= "69" else "20") + year
    return f"{year}-{month:0>2}-{day:0>2}{time.lstrip(',')}" if int(month) <= 12 else ""


def _days(texts: Any, form: str) -> Floats:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about time zones' names, which they would quote
        moments = pd.to_datetime(pd.Series(texts), format=form, errors="coerce", utc=True)
    days = (moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    return np.array(days, np.float64)
