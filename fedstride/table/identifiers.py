"""Finds the columns that identify people, by their names and by their content."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedstride.common.tensors.dtypes import Array
from fedstride.table.reading.cells import Cells
from fedstride.table.reading.numbers import to_number
from fedstride.table.reading.rows import Rows
from fedstride.table.reading.spelling import is_missing, value_key
from fedstride.table.typed import column_kind

_HOLDER = (
    r"(u?subj(ect)?|pat(ient)?|participant|person|cust(omer)?|client|user|acc(oun)?t|member"
    r"|employee|student|policy|card|record|case|serial|phone|row|nhs|passport)"
)
_IDENTIFYING = re.compile(
    r"(.* )?(id|uuid|guid|key|nr|(first|last|full|sur|fore|user|nach|vor)?name|e?mail|phone|address"
    r"|ssn|mrn|iban|zip|zip code|postcode|postal code|initials|identifier)|id .*"
    rf"|(.* )?{_HOLDER} ?(no|num|number|nr|id|code|ref)|{_HOLDER}"
    r"|[ps]id|pt ?id|emp ?(no|id)|index|no|unnamed 0|rownames"
)
_NOT_ALONE = {"case", "card", "member", "student", "employee", "policy"}  # often yes or no
_CODE = re.compile(r"\D*(\d\D?){4,}\D*|.+@.+")
_FEW_VALUES = 10
_FEW_ROWS = 30  # of one person
_TRIED = 1000  # distinct cells
_NEARLY_ALL = 0.95


def person_numbers(cells: Cells) -> Array:
    """Each row's person, numbered from 0. The rows with no id count as one person."""
    keys = ["" if is_missing(key) else key for key in map(value_key, cells.distinct)]
    return cells.by_row(np.unique(keys, return_inverse=True)[1])


def find_identifiers(rows: Rows, names: Sequence[str], persons: Array | None) -> dict[str, str]:
    """Those of `names` that identify people, each with a reason that quotes no cell."""
    columns = {
        name: _Groups(rows.column(name))
        for name in rows.names
        if name and len(rows.places(name)) == 1
    }
    found = {}
    for name in filter(columns.__contains__, names):
        others = [each for other, each in columns.items() if other != name]
        if why := _by_name(name, columns[name]) or _by_content(columns[name], others):
            found[name] = why
    ids = [columns[name].codes for name in found] + ([] if persons is None else [persons])
    for name in filter(columns.__contains__, names):
        if name not in found and any(_is_one_to_one(columns[name], each) for each in ids):
            found[name] = "one value for each person"
    return found


class _Groups:
    """A column's rows, grouped by their value."""

    def __init__(self, cells: Cells) -> None:
        self._cells, self.sizes = cells, cells.counts
        self.codes = cells.by_row(np.arange(len(cells.distinct)))
        self.tried = [x for x in map(value_key, cells.distinct[:_TRIED]) if not is_missing(x)]
        self.is_known = np.ones(len(self.sizes), bool)
        for at in np.argsort(-self.sizes, kind="stable")[:3].tolist():  # the gaps that weigh
            self.is_known[at] = not is_missing(value_key(cells.distinct[at]))
        self.sizes = self.sizes[self.is_known]

    @cached_property
    def kind(self) -> str:
        return column_kind(self._cells)

    @cached_property
    def wholes(self) -> Array | None:
        """The first distinct values, if the column holds whole numbers that are not negative."""
        if self.kind != "number" or not all(map(str.isdecimal, self.tried)):
            return None
        return np.array([to_number(key) for key in self.tried])

    @cached_property
    def usual_size(self) -> int:
        """How many rows share the value of a typical row."""
        sizes = np.sort(self.sizes)
        return int(sizes[sizes.cumsum().searchsorted(sizes.sum() / 2)])

    @property
    def is_even(self) -> bool:
        """Whether the groups are more alike in size than chance would make them."""
        return bool(self.sizes.var() < self.sizes.mean() / 4)

    @property
    def is_in_runs(self) -> bool:
        return int(np.count_nonzero(np.diff(self.codes))) < 1.1 * len(self.sizes)

    def determines(self, other: _Groups) -> bool:
        """Whether a column that varies is constant within these groups, as a person's sex is."""
        is_varied = other.sizes.max(initial=0) < 0.8 * other.sizes.sum() > len(self.codes) / 2
        return bool(is_varied) and _is_constant(other.codes, self.codes)


def _by_name(name: str, column: _Groups) -> str | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold().replace("#", " no")
    words = " ".join(re.findall(r"[^\W_]+", spaced))
    is_flag = words in _NOT_ALONE and len(column.sizes) < _FEW_VALUES
    return "named like an identifier" if _IDENTIFYING.fullmatch(words) and not is_flag else None


def _by_content(column: _Groups, others: list[_Groups]) -> str | None:
    if len(column.sizes) < _FEW_VALUES or column.kind == "date":
        return None
    if column.kind == "number":
        return "numbered like an identifier" if _are_serial_numbers(column, others) else None
    if sum(bool(_CODE.fullmatch(key)) for key in column.tried) > _NEARLY_ALL * len(column.tried):
        return "coded like an identifier" if column.usual_size <= 10 * _FEW_ROWS else None
    if column.usual_size < 7:
        return "mostly values that few rows share"
    is_personal = column.usual_size <= _FEW_ROWS and (
        column.is_even or column.is_in_runs or any(map(column.determines, others))
    )
    return "its values seem to stand for people" if is_personal else None


def _are_serial_numbers(column: _Groups, others: list[_Groups]) -> bool:
    """Whole numbers that are all equally long codes, or that run on without gaps."""
    if (values := column.wholes) is None or column.usual_size > _FEW_ROWS:
        return False
    low, high, is_repeated = values.min(), values.max(), column.usual_size > 1
    is_code = len(f"{low:.0f}") == len(f"{high:.0f}") and (values % 10 > 0).mean() > 0.5
    if is_code and (low >= 10**6 or (low >= 10**4 and column.usual_size > 2)):
        return True
    if high - low >= 1.25 * len(column.sizes):
        return False
    if not is_repeated:
        return bool(column.sizes.max() == 1)
    if 1 < low < 100 or 1800 < low < high < 2100:  # ages and years
        return False
    signs = column.is_even, column.is_in_runs, any(map(column.determines, others))
    return sum(signs) >= 2


def _is_one_to_one(column: _Groups, persons: Array) -> bool:
    """Whether each person has one value, which few others share. Measurements do not count."""
    count = int(persons.max()) + 1
    if not 3 <= count / 2 < len(column.sizes) or count > 0.8 * len(persons):
        return False
    if column.kind == "number":
        is_code = column.wholes is not None and np.median(column.wholes) > 2100
        if not (is_code and len(column.sizes) >= count):
            return False
    return _is_constant(column.codes, persons)


def _is_constant(values: Array, groups: Array) -> bool:
    """Whether nearly all rows have the value of one chosen row of their group."""
    chosen = np.zeros(groups.max() + 1, values.dtype)
    chosen[groups] = values
    return bool((chosen[groups] != values).sum() <= (1 - _NEARLY_ALL) * (len(values) - len(chosen)))
