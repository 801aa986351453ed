"""Turns the pooled description of the sites' columns into the schema that they encode by."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from typing import Any

from fedstride.common.analysis.flags import Statistics
from fedstride.common.errors import FedstrideError
from fedstride.table.options import Correction, Options, column_key, has_name
from fedstride.table.reading.spelling import value_key
from fedstride.table.schema import Column, Schema, Settings, Value, read_schema

type Pooled = Mapping[str, Mapping[str, Any]]

_MOST_CLASSES = 10  # distinct whole numbers in a label
_MOST_CODES = 5  # and in a predictor, that are taken for categories
_LISTED_SHARE = 0.25  # of a column's values, below which it is free text


def find(pooled: Iterable[str], name: str) -> str:
    """The description's spelling of a column's name."""
    names = {column_key(each): each for each in pooled}
    if (key := column_key(name)) in names:
        return names[key]
    near = difflib.get_close_matches(key, names, 1, 0.7)
    advice = f" The nearest is {names[near[0]]!r}." if near else ""
    raise FedstrideError(f"The job names the column {name!r}, which no site has.{advice}")


def predictors(pooled: Pooled, options: Options) -> list[str]:
    return [
        name
        for name in sorted(pooled)
        if not (has_name(options.outcomes, name) or why_unused(Statistics(**pooled[name])))
    ]


def why_unused(column: Statistics) -> str | None:
    """Why nothing can be learnt from a column, if that is so."""
    if column.kind != "category":
        return "too few values" if column.std is None else None if column.std else "always the same"
    listed = sum(column.categories.values())
    if listed <= column.count * _LISTED_SHARE:
        return "mostly values that few rows share"
    is_constant = len(column.categories) == 1 and not (column.withheld or column.missing)
    return "always the same" if is_constant else None


def schema_of(pooled: Pooled, options: Options) -> Schema:
    settings = options.model_dump(include=set(Settings.model_fields))
    if not options.label:
        raise FedstrideError("The job's options.label is required: the column to predict.")
    if options.columns is not None:
        return read_schema(settings | {"label": options.label, "columns": options.columns})
    label = find(pooled, options.label)
    target = Statistics(**pooled[label])
    columns = {label: label_column(label, target, options.correction(label))}
    for name in predictors(pooled, options):
        columns[name] = feature_column(Statistics(**pooled[name]), options.correction(name))
    if len(columns) == 1:
        raise FedstrideError(f"The sites have no column to predict {label!r} from.")
    settings["skip_rare_labels"] |= bool(target.withheld)
    return read_schema(settings | {"label": label, "columns": columns})


def label_column(name: str, column: Statistics, given: Correction) -> Column:
    if column.kind == "date":
        raise FedstrideError(f"The label {name!r} holds dates, and must be a number or a class.")
    is_few = len(column.categories) <= _MOST_CLASSES and column.withheld is not None
    is_few = is_few and (column.withheld or 0) < column.count / 10
    if column.kind == "number" and (given.stated_kind or not (is_few or _is_binary(column))):
        if why := why_unused(column):
            raise FedstrideError(f"The column {name!r} cannot be the label: {why}.")
        return Column(range=given.range or _range(column), missing=given.missing)
    if len(classes := _categories(column, given)) < 2:
        raise FedstrideError(
            f"The label {name!r} has fewer than two classes that reach a site's floor. List its "
            f"classes in the job, as options.corrections.{name}.categories."
        )
    return Column(categories=classes, missing=given.missing)


def feature_column(column: Statistics, given: Correction) -> Column:
    optional = given.optional or column.missing > column.count
    common: dict[str, Any] = {"missing": given.missing, "optional": optional}
    if column.kind == "date":
        first, last = (date(1970, 1, 1) + timedelta(days) for days in _ends(column))
        return Column(dates=[first, max(last, first + timedelta(1))], **common)
    if column.kind == "category" or (_are_codes(column) and not given.stated_kind):
        return Column(categories=_categories(column, given), **common)
    low, high = given.range or _range(column)
    is_skewed = 0 <= low < high / 10 and column.quantiles["0.5"] - low < (high - low) / 5
    is_log = is_skewed and not column.categories
    return Column(range=[low, high], scale="log" if is_log else "linear", **common)


def _are_codes(column: Statistics) -> bool:
    """Whether a few whole numbers make up the column, so that each gets a weight of its own."""
    listed = [int(name) for name in column.categories]
    if not 2 <= len(listed) <= _MOST_CODES or (column.withheld or 0) > column.count / 10:
        return _is_binary(column)
    return min(listed) <= column.quantiles["0.01"] and column.quantiles["0.99"] <= max(listed)


def _is_binary(column: Statistics) -> bool:
    """Whether it holds 0 and 1 alone. Its variance shows that, even if one is under the floor."""
    if column.mean is None or not column.std or not column.categories.keys() <= {"0", "1"}:
        return False
    variance = column.std**2 * (column.count - 1) / column.count
    return math.isclose(variance, column.mean * (1 - column.mean), rel_tol=0.02)


def _categories(column: Statistics, given: Correction) -> list[Value | list[Value]]:
    """The job's own categories, and then the further ones of the description."""
    names = ["0", "1"] if _is_binary(column) else column.categories
    found: list[Value] = [
        int(key) if re.fullmatch(r"-?[0-9]{1,15}", key := value_key(name)) else name
        for name in names
        if not given.column or given.column.position(name) is None
    ]
    found.sort(key=lambda name: (1, name.casefold(), name) if isinstance(name, str) else (0, name))
    return [*(given.categories or []), *found]


def _ends(column: Statistics) -> tuple[float, float]:
    """The outer quantiles, widened where the floor has cut off most of the spread."""
    low, high = column.quantiles["0.01"], column.quantiles["0.99"]
    mean, std = column.mean or 0, column.std or 0
    if high - low >= 1.9 * std:
        return low, high
    least = min(low, mean - 2 * std)
    return max(least, 0) if low >= 0 else least, max(high, mean + 2 * std)


def _range(column: Statistics) -> list[float]:
    low, high = _ends(column)
    digits = 3 - math.floor(math.log10(high - low))
    return [round(low, digits) + 0.0, round(high, digits)]
