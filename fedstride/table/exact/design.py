"""A regression's terms, and the design matrix that they make of a table's columns."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from pydantic import BaseModel

from fedstride.common.tensors.dtypes import Array
from fedstride.table.exact.results import Family

INTERCEPT, OTHER = "Intercept", "(other)"
DAYS_A_YEAR = 365.25
_BLOCK = 1 << 18  # numbers of the design matrix that are in memory at once


class Variable(BaseModel):
    """A column. Its values are numbers, days since 1970, or places in `levels`; NaN is a gap."""

    name: str
    kind: str
    centre: float = 0
    scale: float = 1
    levels: list[str] = []
    """The first is the reference."""
    has_other: bool = False
    """Whether the last level stands for every category that is not among the others."""

    @property
    def terms(self) -> list[str]:
        if self.levels:
            return [f"{self.name}[{level}]" for level in self.levels[1:]]
        return [f"{self.name}[per year]" if self.kind == "date" else self.name]

    def encode(self, typed: Array, key: Callable[[str], str]) -> Array:
        """Its values, from a typed column. `key` is equal for a category's spellings."""
        if self.kind == "date":
            days: Array = (typed - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
            return days
        if not self.levels:
            return np.where(np.isfinite(typed), typed, np.nan)
        if self.kind == "number":
            matches = [typed == float(level) for level in self.levels]
            return np.select(matches, list(range(len(matches))), np.nan)
        listed = self.levels[:-1] if self.has_other else self.levels
        places = {key(level): at for at, level in enumerate(listed)}
        other, cells = len(listed) if self.has_other else np.nan, typed.tolist()
        found = {x: np.nan if x is None else places.get(key(x), other) for x in set(cells)}
        return np.array([found[cell] for cell in cells], float)


class Design(BaseModel):
    """All that a site needs to know of the regression. Sums are of centred and scaled columns."""

    family: Family
    label: Variable
    """For logistic and Cox regression, it has two levels, of which the second is the event."""
    time: Variable | None = None
    predictors: list[Variable]

    @property
    def has_intercept(self) -> bool:
        return self.family != "cox"

    @property
    def outcomes(self) -> list[Variable]:
        return [self.label, *filter(None, [self.time])]

    @property
    def terms(self) -> list[str]:
        own = [term for each in self.predictors for term in each.terms]
        return [INTERCEPT] * self.has_intercept + own

    @property
    def columns(self) -> list[str]:
        """Each term's column. The intercept has none."""
        own = [each.name for each in self.predictors for _ in each.terms]
        return [""] * self.has_intercept + own

    def matrix(self, values: Sequence[Array]) -> Array:
        """A row for each of the predictors' `values`, and a column for each term."""
        parts: list[Array] = [np.ones((1, len(values[0])))] * self.has_intercept
        for each, own in zip(self.predictors, values, strict=True):
            if each.levels:
                parts.append(own == np.arange(1, len(each.levels))[:, None])
            else:
                parts.append((own[None] - each.centre) / each.scale)
        return np.concatenate(parts, dtype=float).T

    def blocks(self, values: Sequence[Array]) -> Iterator[tuple[slice, Array]]:
        """The matrix, some rows at a time."""
        step = _BLOCK // len(self.terms)
        for start in range(0, len(values[0]), step):
            rows = slice(start, start + step)
            yield rows, self.matrix([each[rows] for each in values])

    def linear_predictor(self, values: Sequence[Array], coefficients: Array) -> Array:
        """Rows with equal values get equal results, which a matrix product does not promise."""
        total, at = np.zeros(len(values[0])), int(self.has_intercept)
        for each, own in zip(self.predictors, values, strict=True):
            if each.levels:
                total += np.append(0, coefficients[at : at + len(each.terms)])[own.astype(int)]
            else:
                total += (own - each.centre) / each.scale * coefficients[at]
            at += len(each.terms)
        return total + coefficients[0] if self.has_intercept else total

    def own_units(self) -> Array:
        """The matrix that turns coefficients of the scaled columns into those of the given ones."""
        matrix, at = np.eye(len(self.terms)), int(self.has_intercept)
        for each in self.predictors:
            if not each.levels:
                matrix[at, at] = (DAYS_A_YEAR if each.kind == "date" else 1) / each.scale
                if self.has_intercept:
                    matrix[0, at] = -each.centre / each.scale
            at += len(each.terms)
        return matrix * self.label.scale
