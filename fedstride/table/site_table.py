"""A site's file as the typed columns that it describes, with the job's corrections."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedstride.common.logs import log
from fedstride.common.tensors.dtypes import Array
from fedstride.table.identifiers import find_identifiers, person_numbers
from fedstride.table.options import Correction, Options, column_key, has_name
from fedstride.table.reading.categories import category_names
from fedstride.table.reading.cells import TableError
from fedstride.table.reading.quantities import read_quantities
from fedstride.table.reading.rows import Rows, read_rows
from fedstride.table.reading.spelling import tidy, value_key
from fedstride.table.typed import column_kind, typed_column

_GAPS: dict[str, Any] = {"number": np.nan, "date": np.datetime64("NaT", "s"), "category": None}
_KINDS = {"f": "number", "M": "date", "O": "category"}


class SiteTable:
    def __init__(self, path: Path, options: Options) -> None:
        self._options, self.category_key = options, options.category_key
        wanted = options.header or options.chosen or options.outcomes
        rows = read_rows(path, wanted, *filter(None, [options.header]))
        self.rows = rows = replace(rows, wanted=rows.names)
        for name in options.outcomes:
            rows.column(name)  # which refuses a file that lacks it
        self.persons = person_numbers(rows.column(options.id)) if options.id else None
        """Each row's person, numbered from 0, if the job has an id column."""
        self.columns: dict[str, Array] = {}
        """Numbers as float64, dates as datetime64[s], and categories as str or None."""
        self.unread: dict[str, TableError] = {}
        """By key: the fault of each column that is described as gaps, since it cannot be read."""
        names = self._names()
        kept = [*options.outcomes, *options.keep, *options.chosen]
        free = [name for name in names if not has_name(kept, name)]
        identifiers = find_identifiers(rows, free, self.persons)
        self.left_out = [name for name in rows.names if has_name(options.leave_out, name)]
        for name in self.left_out:
            log.info("%s is left out, as the job asks", name)
        for name in names:
            if why := identifiers.get(name):
                log.warning("%s is left out: %s. To use it, list it in options.keep.", name, why)
                self.left_out.append(name)
            else:
                self.columns[name] = self._read(name)
        self._by_key = {column_key(name): values for name, values in self.columns.items()}

    def find(self, name: str) -> Array | None:
        """A column by any site's spelling of its name."""
        return self._by_key.get(column_key(name))

    def as_described(self, name: str, statistics: Mapping[str, Any]) -> Array:
        """A column that the site lacks, or has as another kind, is all gaps."""
        values, kind = self.find(name), statistics["kind"]
        if values is None or kind_of(values) != kind:
            return np.full(len(self.rows), _GAPS[kind])
        if kind != "category":
            return values
        key_of = self.category_key
        listed = {key_of(each): each for each in statistics.get("categories", ())}
        spelt = {x: x and listed.get(key_of(x), key_of(x)) for x in set(values.tolist())}
        return np.array([spelt[each] for each in values.tolist()], object)

    def _names(self) -> list[str]:
        options, names = self._options, dict[str, str]()
        unwanted = [*options.leave_out, *filter(None, [options.id])]
        for name in filter(None, self.rows.names):
            if has_name(unwanted, name) or (options.chosen and not has_name(options.chosen, name)):
                continue
            if (key := column_key(name)) in names:
                raise TableError(
                    f"{self.rows.sheet.source}: the columns {names[key]!r} and {name!r} read as "
                    "one name. Rename one."
                )
            names[key] = name
        return list(names.values())

    def _read(self, name: str) -> Array:
        try:
            return corrected_column(self.rows, name, self._options.correction(name))
        except TableError as error:
            log.warning("%s Until then, the column is described as missing.", error)
            self.unread[column_key(name)] = error
            return np.full(len(self.rows), np.nan)


def kind_of(values: Array) -> str:
    return _KINDS[values.dtype.kind]


def corrected_column(rows: Rows, name: str, given: Correction) -> Array:
    """As `typed_column`, but a category keeps its spelling, or takes the job's name for it."""
    cells, marks = rows.column(name), set(map(value_key, given.missing))
    named: list[str | None] = [None] * len(cells.distinct)
    is_given = cells.where(lambda cell: value_key(cell) in marks) if marks else None
    if given.categories and (column := given.column):
        places = map(column.position, cells.distinct)
        named = [None if at is None else tidy(column.names[at]) for at in places]
        is_named = np.array([each is not None for each in named])
        is_given = is_named if is_given is None else is_named | is_given
    is_rest = np.ones(len(rows), bool) if is_given is None else ~cells.by_row(is_given)
    rest = rows.only(is_rest)
    others = cells if rest is rows else rest.column(name)
    kind = given.stated_kind or column_kind(others)
    values = np.full(len(rows), _GAPS[kind])
    if kind == "category":
        values[:] = cells.by_row(np.array(named, object))
        pairs = zip(others.distinct, category_names(others), strict=True)
        spelt = [key and (key if type(cell) is bool else tidy(cell)) for cell, key in pairs]
        values[is_rest] = others.by_row(np.array(spelt, object))
    elif kind == "number":
        bounds = (given.range[0], given.range[1]) if given.range else None
        values[is_rest] = others.by_row(read_quantities(others, rows, kind, bounds))
    else:
        values[is_rest] = typed_column(rest, name, kind)
    return values
