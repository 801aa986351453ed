"""Dates and times as people and spreadsheets write them, read as days since 1970."""

import re
import warnings
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from fedstride.table.reading.cells import Bounds, Cells, Floats, Mask, settle, stated
from fedstride.table.reading.numbers import to_number

_AMBIGUITY = (
    "may have its day or its month first. Set FEDSTRIDE_DATES to day-first or month-first, "
    "whichever this file has."
)

_YEAR_FIRST = re.compile(r"\d{4}([/.-])\d\d?\1\d\d?(?![\d/.])")
_YEAR_LAST = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(,? .*)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MONTH_NAME = re.compile(rf"(\d\d?[ -]?{_MONTH}|{_MONTH} \d\d?,?)[ -]?\d\d", re.IGNORECASE)
_SHORT_YEAR = re.compile(
    rf"(?:\d\d?[/.-]\d\d?[/.-]|(?:\d\d?[ -]?{_MONTH}|{_MONTH} \d\d?\b,?)[ -]?)(?P<year>\d\d)(?!\d)",
    re.IGNORECASE,
)
_OFFSET = re.compile(
    r"(:\d\d(?:\.\d+)?(?: ?[AP]M)?) ?(?:Z|UTC|GMT|(?P<hours>[+-]\d\d(?::?\d\d)?))$"
)
_YEARS_AHEAD = 15  # a two-digit year up to so far ahead may be a plan, or an old person's birth
_SERIAL_OF_1970, _LAST_SERIAL = 25569, 110_000  # spreadsheets count days from 1899-12-30


def looks_like_a_date(cell: Any) -> bool:
    text = str(cell).strip()
    return bool(_YEAR_FIRST.match(text) or _YEAR_LAST.fullmatch(text) or _MONTH_NAME.match(text))


def read_dates(cells: Cells, bounds: Bounds | None, is_marked: Mask | np.bool_) -> Floats:
    """NaN for a cell that is no date. Cells marked as gaps raise no doubts."""
    if (moments := cells.stored("M")) is not None:
        return np.asarray((moments - np.datetime64(0, "s")) / np.timedelta64(1, "D"), np.float64)
    texts = np.where(is_marked, "", np.array([str(c).strip() for c in cells.distinct], object))
    full = _in_one_zone(cells, _with_centuries(cells, texts.tolist(), bounds), bounds)
    order = stated("FEDSTRIDE_DATES", "day-first", "month-first")
    days = _read(full, order or "day-first")
    if order or not any(map(_YEAR_LAST.fullmatch, full)):
        return days
    reading = settle(days, _read(full, "month-first"))
    cells.refuse(reading.ambiguous, _AMBIGUITY)
    return reading.values


def _with_centuries(cells: Cells, texts: list[str], bounds: Bounds | None) -> list[str]:
    """Writes out two-digit years: nearest to the job's range, or else within the last 100 years."""
    now, is_open = date.today().year, np.zeros(len(texts), bool)
    first, last = (1970 + days / 365.2425 for days in bounds or (-np.inf, np.inf))
    for at, short in enumerate(map(_SHORT_YEAR.match, texts)):
        if short:
            past = now - (now - int(short["year"])) % 100
            behind, ahead = (max(first - 1 - year, year - last, 0) for year in (past, past + 100))
            is_open[at] = behind == ahead and past + 100 <= now + _YEARS_AHEAD
            year = past + 100 if ahead < behind else past
            texts[at] = f"{texts[at][: short.start('year')]}{year}{texts[at][short.end() :]}"
    cells.refuse(
        is_open,
        "may be in either of two centuries. Save its year with four digits, or give the column "
        "dates in the job that span less than 100 years.",
    )
    return texts


def _in_one_zone(cells: Cells, texts: list[str], bounds: Bounds | None) -> list[str]:
    """Drops the offsets if the site asks for local time. Otherwise they give UTC."""
    offsets = list(map(_OFFSET.search, texts))
    choice = stated("FEDSTRIDE_TIMES", "local", "utc")
    if choice == "local":
        return [_OFFSET.sub(r"\1", text) for text in texts]
    if any(offsets) and not choice:
        is_mixed = any(":" in text and not at for text, at in zip(texts, offsets, strict=True))
        is_shifted = any(at and (at["hours"] or "").strip("+-:0") for at in offsets)
        cells.refuse(
            np.array(offsets, bool) & (is_mixed or (is_shifted and not bounds)),
            "has an offset from UTC, which other times here or at other sites may lack. Set "
            "FEDSTRIDE_TIMES to local, to drop the offsets, or to utc, if the others are in UTC.",
        )
    return texts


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
    return f"{year}-{month:0>2}-{day:0>2}{time.lstrip(',')}" if int(month) <= 12 else ""


def _days(texts: Any, form: str) -> Floats:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about time zones' names, which they would quote
        moments = pd.to_datetime(pd.Series(texts), format=form, errors="coerce", utc=True)
    days = (moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    return np.array(days, np.float64)
