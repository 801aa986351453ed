"""The job's description of a table, by which every site encodes its rows alike."""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import date
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedstride.common.errors import FedstrideError
from fedstride.table.reading.spelling import tidy, truth, value_key

Value = str | int | float | bool
MOST_TEST_ROWS = 10_000  # scoring more in every round would cost more than the training
Pair = Field(min_length=2, max_length=2)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Column(Strict):
    """Numbers have a `range`, dates have `dates`, and all else has `categories`."""

    range: Annotated[list[float], Pair] | None = None
    dates: Annotated[list[date], Pair] | None = None
    categories: Annotated[list[Value | list[Value]], Field(min_length=1)] | None = None
    scale: Literal["linear", "log"] = "linear"
    missing: list[Value] = []
    optional: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Column:
        if [self.range, self.dates, self.categories].count(None) != 2:
            raise ValueError("needs exactly one of range, dates and categories")
        ends: list[Any] = self.range or self.dates or []
        if ends and ends[0] >= ends[1]:
            raise ValueError("needs its lower bound first, and below the upper")
        if self.scale == "log" and not self.range:
            raise ValueError('can have scale = "log" only with a range')
        if [] in self.spellings:
            raise ValueError("has an empty list among its categories")
        if twice := _repeated(_cased_key(each) for group in self.spellings for each in group):
            raise ValueError(f"lists the category {twice!r} twice")
        return self

    @cached_property
    def spellings(self) -> list[list[Value]]:
        """Each category's accepted spellings, its name first."""
        return [each if isinstance(each, list) else [each] for each in self.categories or []]

    @cached_property
    def names(self) -> list[Value]:
        return [group[0] for group in self.spellings]

    def position(self, cell: object) -> int | None:
        """Which category a cell is. Its case counts only where it tells two of them apart.

        Yes and no may be written in any usual way.
        """
        key = value_key(cell)
        if key not in self._positions:
            key = {"true": "yes", "false": "no"}.get(key, key)
        if not (places := self._positions.get(key)):
            return self._truths.get(truth(key))
        first, *others = set(places.values())
        return places.get(tidy(cell)) if others else first

    @cached_property
    def _positions(self) -> dict[str, dict[str, int]]:
        positions: dict[str, dict[str, int]] = {}
        for at, group in enumerate(self.spellings):
            for each in group:
                positions.setdefault(value_key(each), {})[tidy(each)] = at
        return positions

    @cached_property
    def _truths(self) -> dict[bool | None, int]:
        truths = {truth(value_key(name)): at for at, name in enumerate(self.names)}
        return truths if len(self.names) == 2 and set(truths) == {False, True} else {}


class Settings(Strict):
    """The options that hold whether or not the job lists its columns."""

    header: list[str] | None = None
    skip_rare_labels: bool = False
    test_share: float = Field(0.2, ge=0, lt=1)
    hidden: list[Annotated[int, Field(ge=1, le=4096)]] = [64, 64]
    penalty: float = Field(1.0, ge=0)


class Schema(Settings):
    label: str
    columns: dict[str, Column]

    @model_validator(mode="after")
    def _consistent(self) -> Schema:
        if self.label not in self.columns:
            raise ValueError(f"has no entry in columns for the label, {self.label!r}")
        if twice := _repeated(map(tidy, self.columns)):
            raise ValueError(f"has two columns that both read as {twice!r}")
        if not self.features:
            raise ValueError("needs a column besides the label")
        target = self.target
        if target.dates or len(target.names) == 1 or target.scale == "log" or target.optional:
            raise ValueError("needs for its label a plain range, or at least two categories")
        return self

    @property
    def target(self) -> Column:
        return self.columns[self.label]

    @property
    def features(self) -> dict[str, Column]:
        """In order of name, so that the order of a job's lines does not matter."""
        return {name: self.columns[name] for name in sorted(self.columns) if name != self.label}


def read_schema(options: dict[str, Any]) -> Schema:
    return validated(Schema, options, {"columns": Column})


def validated[Model: Strict](
    model: type[Model], options: dict[str, Any], entries: dict[str, type[Strict]]
) -> Model:
    """Reads the job's options. `entries` has the model of each option that is keyed by column."""
    try:
        return model.model_validate(options)
    except ValidationError as error:
        problem = error.errors()[0]
    path = [str(part) for part in problem["loc"]]
    where = ".".join(["options", *path[: 3 if path and path[0] in entries else 1]])
    match problem["type"]:
        case "extra_forbidden":
            known = (entries[path[0]] if len(path) > 1 else model).model_fields
            cause = f"is unknown; the known keys are {', '.join(known)}"
        case "missing":
            cause = "is required"
        case _:
            cause = re.sub("^Value error, |^Input ", "", problem["msg"])
    raise FedstrideError(f"The job's {where} {cause}.")


def _cased_key(value: Value) -> str:
    text, key = tidy(value), value_key(value)
    return text if text.casefold() == key else key


def _repeated(keys: Iterable[str]) -> str | None:
    return next((key for key, count in Counter(keys).items() if count > 1), None)
