"""Chooses a regression's terms from the description of the sites' columns."""

from collections.abc import Mapping
from typing import cast

from fedstride.common.analysis.flags import Statistics
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import listing
from fedstride.common.tensors.dtypes import Array
from fedstride.table import described
from fedstride.table.exact.design import OTHER, Design, Variable
from fedstride.table.exact.results import Family
from fedstride.table.options import Options
from fedstride.table.reading.spelling import tidy

MOST_TERMS = 360  # whose information matrix fits one answer
LEAST_OTHER = 10  # rows at all sites together, since fewer would show in the level's sums


def first_design(
    pooled: Mapping[str, Statistics], options: Options
) -> tuple[Design, dict[str, str]]:
    """A term for each number, date and listed category, and why other columns have none."""
    names = {name: column.model_dump() for name, column in pooled.items()}
    label, *time = (described.find(names, name) for name in options.outcomes)
    predictors, left_out = [], {}
    for name in (name for name in pooled if name not in (label, *time)):
        if why := described.why_unused(pooled[name]):
            left_out[name] = why
        else:
            predictors.append(_predictor(name, pooled[name], options))
    for name in time:
        if pooled[name].kind != "number" or not pooled[name].quantiles:
            raise FedstrideError(f"The time {name} must hold numbers, such as days of follow-up.")
    design = Design(
        family=cast(Family, options.model),
        label=_label(label, pooled[label], options),
        time=Variable(name=time[0], kind="number") if time else None,
        predictors=predictors,
    )
    return _checked(design), left_out


def without_empty_levels(design: Design, counts: Array) -> Design:
    """`counts` has the rows of each level in turn. A column with one level left gives no term."""
    rows, predictors = iter(counts.tolist()), []
    for each in design.predictors:
        least = [1] * (len(each.levels) - each.has_other) + [LEAST_OTHER] * each.has_other
        is_kept = [next(rows) >= count for count in least]
        levels = [level for level, kept in zip(each.levels, is_kept, strict=True) if kept]
        if not each.levels or len(levels) > 1:
            has_other = each.has_other and is_kept[-1]
            predictors.append(each.model_copy(update={"levels": levels, "has_other": has_other}))
    return _checked(design.model_copy(update={"predictors": predictors}))


def _checked(design: Design) -> Design:
    if not design.predictors:
        raise FedstrideError(f"The sites have no column to predict {design.label.name} from.")
    return design


def refuse_too_many(design: Design) -> None:
    if (count := len(design.terms)) > MOST_TERMS:
        widest = max(design.predictors, key=lambda each: len(each.terms))
        raise FedstrideError(
            f"The model has {count} terms, of which {widest.name} gives {len(widest.terms)}, and "
            f"{MOST_TERMS} is the most. Choose columns with options.use or options.leave_out."
        )


def _predictor(name: str, column: Statistics, options: Options) -> Variable:
    if column.kind != "category":
        return Variable(name=name, kind=column.kind, centre=column.mean or 0, scale=column.std or 1)
    levels = list(column.categories)
    if all(level.removeprefix("-").isdecimal() for level in levels):
        levels.sort(key=int)
    key = options.category_key
    first = {key(level): at for at, level in enumerate(_stated(name, options))}
    levels.sort(key=lambda level: first.get(key(level), len(first)))
    return Variable(name=name, kind="category", levels=[*levels, OTHER], has_other=True)


def _label(name: str, column: Statistics, options: Options) -> Variable:
    if options.model in ("linear", "poisson"):
        if column.kind != "number" or not column.std:
            raise FedstrideError(f"The label {name} must hold numbers that vary, for this model.")
        if options.model == "poisson":
            return Variable(name=name, kind="number")
        return Variable(name=name, kind="number", centre=column.mean or 0, scale=column.std)
    classes = _stated(name, options) or list(column.categories)
    if column.kind == "number" and set(classes) <= {"0", "1"}:
        classes = ["0", "1"]
    elif column.kind == "category" and not _stated(name, options):
        classes.sort(key=str.casefold)
    if len(classes) != 2:
        raise FedstrideError(
            f"The label {name} must have two classes, and the sites list "
            f"{listing(classes) or 'none'}. If it has two, name them in "
            f"options.corrections.{name}.categories, with the event second."
        )
    return Variable(name=name, kind=column.kind, levels=classes)


def _stated(name: str, options: Options) -> list[str]:
    """The job's own categories for a column, in its order."""
    column = options.correction(name).column
    return [tidy(each) for each in column.names] if column else []
