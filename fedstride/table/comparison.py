"""A site's half of `agreement`: how each of its columns compares with the pooled description."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedstride.common.analysis.columns import Column, Keys
from fedstride.common.analysis.questions import Question, Sums
from fedstride.common.logs import log
from fedstride.common.tensors.dtypes import Array
from fedstride.table import units
from fedstride.table.agreement import SIDES
from fedstride.table.options import column_key
from fedstride.table.site_table import SiteTable, kind_of

_MANY = 20  # rows; fewer may all be unusual by chance
_ONE_SIDE = 0.85  # of a site's values
_LOGGED = {
    "absent": "is absent here",
    "empty": "is missing in every row here",
    "other_kind": "holds another kind of value here than at other sites",
    "apart": "has other codes here than at other sites",
}


def compare(table: SiteTable, question: Question, floor: int) -> Sums:
    method = _sides if question.kind == SIDES else _faults
    each = [method(table, asked, floor) for asked in question.given["columns"]]
    return {name: np.array([sums[name] for sums in each], np.int64) for name in each[0]}


def _faults(table: SiteTable, asked: dict[str, Any], floor: int) -> dict[str, Any]:
    name, own = asked["name"], table.find(asked["name"])
    values = _known(own) if own is not None else np.zeros(0)
    is_alike = kind_of(values) == asked["kind"]
    is_empty = own is not None and not len(values) and len(own) >= max(_MANY, asked["excess_gaps"])
    found = {
        "unread": column_key(name) in table.unread,
        "absent": asked["is_required"] and own is None,
        "empty": asked["is_required"] and is_empty,
        "other_kind": asked["is_used"] and len(values) > 0 and not is_alike,
        **_codes(table, asked, values if is_alike else values[:0], floor),
    }
    for fault, text in _LOGGED.items():
        if found[fault] and not found["unread"]:
            log.warning("%s: the column %r %s", table.rows.sheet.source, name, text)
    shown = np.zeros(0)
    if asked["is_measured"] and is_alike:
        column = Column(own, table.persons, floor, Keys())
        shown = column.rounded if column.is_shown else shown
    return found | {"magnitudes": units.magnitudes(shown)}


def _codes(table: SiteTable, asked: dict[str, Any], values: Array, floor: int) -> dict[str, bool]:
    """Whether its categories are a set of their own, or a pair such as 1 and 2 beside 0 and 1."""
    pooled: Mapping[str, int] = asked["categories"]
    own = Counter[str]()
    if pooled and len(values) >= max(_MANY, floor):
        for value, count in Counter(values.tolist()).items():
            own[table.category_key(value if type(value) is str else f"{value:g}")] += count
    counts = np.array([own[table.category_key(name)] for name in pooled], int)
    others = np.maximum(np.array(list(pooled.values()), int) - counts, 0)
    held = int(np.count_nonzero(counts))
    unheld = others[counts == 0].sum() / max(1, others.sum())  # of the other sites' rows
    is_whole = held >= 2 and counts.sum() > 0.9 * len(values)
    is_pair = is_whole and held == 2 and len(pooled) in (3, 4)
    # A scale that is cut in two, such as grades 1 to 10, is no other code.
    is_code = asked["kind"] == "category"
    return {
        "holding": held > 0,
        "apart": is_code and is_whole and unheld > 0.95 and abs(len(pooled) - 2 * held) <= 1,
        "pair": is_pair,
        "lacking": is_pair and unheld > 0.2 and counts.max() < 0.95 * counts.sum(),
    }


def _sides(table: SiteTable, asked: dict[str, Any], floor: int) -> dict[str, Any]:
    """Whether its values lie below the cut, on both sides, or above. A constant has no side."""
    values = np.abs(_known(table.as_described(asked["name"], {"kind": "number"})))
    values, cut, sides = values[values > 0], units.Cut(*asked["cut"]), [0, 0, 0]
    if len(values) >= max(units.FEWEST, floor) and np.ptp(values):
        above = (values > cut.at).mean()
        side = 2 if above > _ONE_SIDE else 0 if above < 1 - _ONE_SIDE else 1
        sides[side] = 1
        if side != 1:
            text = "%s: the column %r is about %.3g here, and about %.3g in some other rows"
            here, there = (cut.high, cut.low) if side else (cut.low, cut.high)
            log.warning(text, table.rows.sheet.source, asked["name"], here, there)
    return {"sides": sides}


def _known(values: Array) -> Array:
    known: Array = values[values.astype(bool) if values.dtype == object else ~np.isnan(values)]
    return known
