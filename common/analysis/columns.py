"""One site's columns, and its answers to the questions that describe them.

No cell under the site's floor is given. Quantiles come from one rounding of each column, in which
every run of `floor` sorted values stands as its middle one, and the ends are cut off.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedstride.common import limits
from fedstride.common.analysis.questions import Question, Sums
from fedstride.common.analysis.union import LONGEST, answer_union
from fedstride.common.analysis.values import as_column
from fedstride.common.errors import SharedError
from fedstride.common.tensors.dtypes import Array

BINS, BARS = 2048, 24  # for quantiles; at most, in a histogram that is shown
MOST_CATEGORIES = 100
LEFT_OUT = "left out"  # in place of a column's kind
FEW = 20  # distinct whole numbers, which are counted as categories too
_EPOCH, _DAY = np.datetime64("1970-01-01"), np.timedelta64(1, "D")


class Keys(NamedTuple):
    """What makes two spellings the same column, or the same category."""

    column: Callable[[str], str] = str
    category: Callable[[str], str] = str


class Grid(NamedTuple):
    """BINS bins that are even in asinh((x - centre) / scale), from -reach to reach."""

    centre: float
    scale: float
    reach: float

    def histogram(self, values: Array) -> Array:
        places = (np.arcsinh((values - self.centre) / self.scale) / self.reach + 1) * (BINS / 2)
        return np.bincount(places.clip(0, BINS - 1).astype(int), minlength=BINS)

    def value(self, place: Array) -> Array:
        values: Array = self.centre + self.scale * np.sinh((place / (BINS / 2) - 1) * self.reach)
        return values


ROUGH = Grid(0, 1e-12, 72)


class Column:
    def __init__(self, given: Any, persons: Array | None, floor: int, keys: Keys) -> None:
        values = as_column(given)
        self._floor, self._keys, self.names = floor, keys, list[str]()
        self.kind = {"M": "date", "O": "category", "U": "category"}.get(values.dtype.kind, "number")
        if self.kind == "category":
            cells, places = values.tolist(), dict[str, int]()
            codes = {
                x: np.nan if x is None else places.setdefault(str(x), len(places))
                for x in dict.fromkeys(cells)
            }
            values, self.names = np.fromiter(map(codes.__getitem__, cells), float), list(places)
        self.all = (values - _EPOCH) / _DAY if self.kind == "date" else values.astype(float)
        """In the rows' order: numbers, days since 1970, or places in `names`."""
        is_known = np.isfinite(self.all)
        self.known, self.missing = self.all[is_known], int((~is_known).sum())
        has_persons = persons is not None and len(persons) == len(values)
        self._persons = persons[is_known] if persons is not None and has_persons else None
        self.is_shown = bool(self.cells(np.zeros(len(self.known), int), 1)[0])

    def cells(self, places: Array, size: int) -> Array:
        """How many known values have each place below `size`, or 0 if too few people do."""
        counts = people = np.bincount(places, minlength=size)
        if self._persons is not None:
            pairs = np.unique(self._persons * len(counts) + places)
            people = np.bincount(pairs % len(counts), minlength=len(counts))
        return np.where(people >= self._floor, counts, 0)[:size]

    @cached_property
    def is_whole(self) -> bool:
        return not (self.known % 1).any()

    @cached_property
    def rounded(self) -> Array:
        order = np.argsort(self.known) if self._persons is not None else None
        values = np.sort(self.known) if order is None else self.known[order]
        cut = np.full(2, max(self._floor, 2) - 1)
        if self._persons is not None:  # past so many people, from each end
            ends = self._persons[order], self._persons[order][::-1]
            firsts = [np.sort(np.unique(each, return_index=True)[1]) for each in ends]
            cut = np.array([each[min(cut[0], len(each) - 1)] for each in firsts])
        count, middle = len(values), (len(values) - 1) // 2
        runs = np.arange(count) * (groups := max(1, count // self._floor)) // count
        places = ((runs + 0.5) * count / groups).astype(int)
        places = places.clip(min(cut[0], middle), max(count - 1 - cut[1], middle))
        return np.asarray(values[places])

    @cached_property
    def categories(self) -> dict[str, tuple[str, int]]:
        """By key: the commonest spelling and the count, of each that reaches the floor."""
        names, codes = self.names, self.known.astype(int) if self.kind == "category" else None
        if codes is None:
            if self.kind == "date" or not self.is_whole:
                return {}
            values, codes = np.unique(self.known, return_inverse=True)
            names = [f"{value:.0f}" for value in values] if len(values) <= FEW else []
        if not names:
            return {}
        spellings, places = dict[str, tuple[int, str]](), np.zeros(len(names), int)
        for at in np.argsort(-np.bincount(codes), kind="stable").tolist():
            key = self._keys.category(names[at])
            places[at] = spellings.setdefault(key, (len(spellings), names[at]))[0]
        counts = self.cells(places[codes], len(spellings)).tolist()
        return {key: (name, counts[at]) for key, (at, name) in spellings.items() if counts[at]}


class SiteColumns:
    def __init__(
        self, columns: Mapping[str, Any], persons: Array | None, floor: int, keys: Keys
    ) -> None:
        """`persons` numbers each row's person from 0, so that the floor counts people.

        A column that is None is left out at every site, and only its name is sent.
        """
        if not isinstance(columns, Mapping) or len(columns) > limits.COLUMNS:
            raise SharedError(f"describe() must give a dict of up to {limits.COLUMNS} columns.")
        self._names = {keys.column(str(name)): str(name) for name in columns}
        self._columns = {
            keys.column(str(name)): Column(values, persons, floor, keys)
            for name, values in columns.items()
            if values is not None
        }
        self._keys = keys
        self._rows = max((len(each.all) for each in self._columns.values()), default=0)

    def answer(self, question: Question) -> Sums | None:
        """None if the question is not one of the description's."""
        given = question.given
        match question.kind:
            case "columns":
                return answer_union(list(self._listed_columns()), given)
            case "categories":
                return answer_union(list(self._listed_categories(given["left_out"])), given)
            case "centres" | "spreads" | "cells":
                method = getattr(self, f"_{question.kind}")
                each = [method(self._column(asked), asked) for asked in given["columns"]]
                return {name: np.array([sums[name] for sums in each]) for name in each[0]}
        return None

    def _listed_columns(self) -> Iterator[str]:
        for key, name in self._names.items():
            column = self._columns.get(key)
            text = _text(name, LEFT_OUT if not column else column.kind * bool(len(column.known)))
            if len(text.encode()) > LONGEST:
                raise SharedError(f"A column's name is too long: it may have {LONGEST - 20} bytes.")
            yield text

    def _listed_categories(self, left_out: list[str]) -> Iterator[str]:
        for key in self._columns.keys() - left_out:
            column = self._columns[key]
            common = sorted(column.categories.values(), key=lambda each: -each[1])
            texts = (_text(key, name) for name, _ in common[:MOST_CATEGORIES])
            yield from (text for text in texts if len(text.encode()) <= LONGEST)

    def _column(self, asked: dict[str, Any]) -> Column:
        """One that the site lacks, or has of another kind, is all gaps."""
        column = self._columns.get(asked["key"])
        if column and column.kind == asked["kind"]:
            return column
        return Column(
            np.full(len(column.all) if column else self._rows, np.nan), None, 1, self._keys
        )

    def _centres(self, column: Column, asked: dict[str, Any]) -> dict[str, Any]:
        is_measured = column.is_shown and column.kind != "category"
        values, own = column.known if is_measured else np.zeros(0), self._columns.get(asked["key"])
        return {
            "count": len(column.known),
            "missing": column.missing,
            "odd": int(own is not None and own is not column and len(own.known) > 0),
            "measured": len(values),
            "fractional": int(is_measured and not column.is_whole),
            "sum": float(values.sum()),
            "bins": ROUGH.histogram(column.rounded if is_measured else values),
        }

    def _spreads(self, column: Column, asked: dict[str, Any]) -> dict[str, Any]:
        offsets = (column.known if column.is_shown else np.zeros(0)) - asked["mean"]
        return {
            "measured": len(offsets),
            "offsets": float(offsets.sum()),
            "squares": float(np.square(offsets).sum()),
            "bins": Grid(*asked["grid"]).histogram(column.rounded if column.is_shown else offsets),
        }

    def _cells(self, column: Column, asked: dict[str, Any]) -> dict[str, Any]:
        counts = np.zeros(MOST_CATEGORIES, int)
        for at, name in enumerate(asked["categories"]):
            counts[at] = column.categories.get(self._keys.category(name), ("", 0))[1]
        bars = np.zeros(BARS, int)
        if edges := asked["edges"]:
            bars = column.cells(np.searchsorted(edges, column.known, "right"), BARS)
        label = self._columns.get(asked["label"])
        changes = _label_changes(column, label) if label else (0.0, 0.0)
        return {"categories": counts, "bars": bars, "changes": changes}


def _label_changes(column: Column, label: Column) -> tuple[float, float]:
    """How much the label changes from row to row in the column's order, and in a random one."""
    if len(column.all) != len(label.all) or not label.is_shown:
        return 0.0, 0.0
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(label.all)))[:100_000]
    values = label.all[rows]
    if label.kind != "category":  # by rank, so that no one value weighs much
        values = np.sort(values).searchsorted(values) / len(values)
    steps = (np.diff(x) for x in (values[np.argsort(column.all[rows], kind="stable")], values))
    ordered, shuffled = ((x != 0 if label.kind == "category" else x**2).sum() for x in steps)
    return float(ordered), float(shuffled)


def _text(*parts: str) -> str:
    return json.dumps(parts, ensure_ascii=False).encode(errors="replace").decode()
