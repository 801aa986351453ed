"""The options of a table's job, which choose and correct columns without listing them all."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

import re
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from fedstride.common.job.schema import any_case, one_or_more
from fedstride.table.reading.spelling import is_genotype, name_key, tidy, value_key
from fedstride.table.schema import Column, Pair, Settings, Strict, Value, read_schema, validated

Names = Annotated[list[str], one_or_more]
_CASED_NAME = re.compile(r"[a-z]{1,2}[A-Z]")  # the stage pT beside the clotting time PT


class Correction(Strict):
    """What the job says of one column. The description supplies the rest."""

    kind: Literal["number", "date", "category"] | None = None
    categories: Annotated[list[Value | list[Value]], Field(min_length=1)] | None = None
    range: Annotated[list[float], Pair] | None = None
    missing: list[Value] = []
    optional: bool = False
    differs: bool = False
    """Whether the sites' values truly lie apart, so that they are not compared."""

    @model_validator(mode="after")
    def _consistent(self) -> Correction:
        if self.column and self.kind not in (None, self.stated_kind):
            raise ValueError(f"cannot be a {self.kind} beside its range or categories")
        return self

    @cached_property
    def column(self) -> Column | None:
        if self.range is None and self.categories is None:
            return None
        return Column(range=self.range, categories=self.categories, missing=self.missing)

    @property
    def stated_kind(self) -> Literal["number", "date", "category"] | None:
        return "category" if self.categories else "number" if self.range else self.kind


class Options(Settings):
    label: str | None = None
    model: Annotated[Literal["network", "linear", "logistic", "poisson", "cox"], any_case] = (
        "network"
    )
    time: str | None = None
    id: str | None = None
    use: Names = []
    leave_out: Names = []
    keep: Names = []
    corrections: dict[str, Correction] = {}
    columns: dict[str, Column] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Options:
        if (self.model == "cox") != bool(self.time):
            raise ValueError('needs time and model = "cox" together')
        wanted = [*self.outcomes, *self.use, *self.keep, *(self.columns or ())]
        for name in wanted:
            if has_name([*self.leave_out, *filter(None, [self.id])], name):
                raise ValueError(f"both uses {name!r} and has it as its id or in leave_out")
        return self

    @property
    def outcomes(self) -> list[str]:
        """The label and the time, where the job has them."""
        return [name for name in (self.label, self.time) if name]

    @property
    def chosen(self) -> list[str]:
        """The only columns to read, or none if all are."""
        listed = list(self.columns or self.use)
        return [*self.outcomes, *listed] if listed else []

    def correction(self, name: str) -> Correction:
        """What the job says of a column, in `columns` or in `corrections`."""
        key = column_key(name)
        for each, column in (self.columns or {}).items():
            if column_key(each) == key:
                given = column.model_dump(exclude={"dates", "scale"})
                return Correction(**given, kind="date" if column.dates else None)
        found = (given for each, given in self.corrections.items() if column_key(each) == key)
        return next(found, Correction())

    def category_key(self, name: str) -> str:
        """Equal for a category's spellings. Case counts in genotypes, and where the job says."""
        key = value_key(name)
        if key in self._cased or is_genotype(key):
            return tidy(name)
        return {"true": "yes", "false": "no"}.get(key, key)

    @cached_property
    def _cased(self) -> set[str]:
        columns = [*(self.columns or {}).values(), *(x.column for x in self.corrections.values())]
        lists = [[value_key(name) for name in column.names] for column in columns if column]
        return {key for keys in lists for key in keys if keys.count(key) > 1}


def read_options(given: dict[str, Any]) -> Options:
    options = validated(Options, given, {"columns": Column, "corrections": Correction})
    if options.columns is not None and options.label:
        read_schema({"label": options.label, "columns": options.columns})
    return options


def column_key(name: str) -> str:
    """Equal for the ways in which sites may spell one column's name."""
    return name if _CASED_NAME.fullmatch(name) else name_key(name)


def has_name(names: list[str], name: str) -> bool:
    return column_key(name) in map(column_key, names)
