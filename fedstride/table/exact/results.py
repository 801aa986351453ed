"""What a fit has found: the contents of fit.json and coefficients.csv."""

import csv
import io
import math
import sys
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict

from fedstride.table.exact.distributions import critical, two_sided

type Family = Literal["linear", "logistic", "poisson", "cox"]

RATIOS = {"logistic": "odds_ratio", "poisson": "rate_ratio", "cox": "hazard_ratio"}
_LARGEST_LOG = math.log(sys.float_info.max)


class Coefficient(BaseModel):
    """`low` and `high` bound a 95% interval."""

    term: str
    estimate: float
    std_error: float
    low: float
    high: float
    p: float

    @property
    def ratios(self) -> list[float]:
        ends = self.estimate, self.low, self.high
        return [math.exp(each) if each < _LARGEST_LOG else math.inf for each in ends]


class Curve(BaseModel):
    """An entry for each bin, by its end. `low` and `high` bound a log-log 95% interval."""

    times: list[float]
    at_risk: list[int]
    events: list[int]
    survival: list[float]
    low: list[float]
    high: list[float]


class Results(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="null")

    model: Family
    label: str
    event: str | None = None
    """The label's value that counts as the event."""
    time: str | None = None
    sites: int
    rows_used: int
    rows_dropped: int
    """For a gap, or for a category that is too rare."""
    rows_held_out: int = 0
    events: int | None = None
    rounds: int
    log_likelihood: float | None
    """None if a linear model leaves no error."""
    r2: float | None = None
    c_index: float | None = None
    test_c_index: float | None = None
    reference_levels: dict[str, str] = {}
    left_out: dict[str, str] = {}
    """The reason for each column that gives no term."""
    coefficients: list[Coefficient]
    kaplan_meier: Curve | None = None
    kaplan_meier_by_site: dict[str, Curve] = {}

    def files(self) -> dict[str, bytes]:
        content = self.model_dump_json(indent=1, exclude_defaults=True) + "\n"
        return {"coefficients.csv": self._as_csv().encode(), "fit.json": content.encode()}

    def _as_csv(self) -> str:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        ratios = [RATIOS[self.model], "ratio_low", "ratio_high"] if self.model in RATIOS else []
        writer.writerow([*Coefficient.model_fields, *ratios])
        for each in self.coefficients:
            term, *numbers = each.model_dump().values()
            writer.writerow([_as_text(term), *numbers, *each.ratios[: len(ratios)]])
        return text.getvalue()


def wald(
    terms: list[str], estimates: list[float], errors: list[float], degrees: float
) -> Iterator[Coefficient]:
    """Each term's interval and test, by Student's t or, with infinite degrees, the normal law."""
    width = critical(degrees)
    for term, value, error in zip(terms, estimates, errors, strict=True):
        low, high = value - width * error, value + width * error
        p = two_sided(value / error, degrees) if error else float(not value)
        yield Coefficient(term=term, estimate=value, std_error=error, low=low, high=high, p=p)


def _as_text(term: str) -> str:
    """Escapes what a spreadsheet would run as a formula, or take for the end of a row."""
    term = " ".join(term.splitlines())
    return f"'{term}" if term.lstrip().startswith(("=", "+", "-", "@")) else term
