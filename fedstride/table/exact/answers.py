"""A site's part of a fit: its complete cases, and its sums over them."""

import math
from collections.abc import Callable

import numpy as np

from fedstride.common.analysis.questions import Question, Sums
from fedstride.common.errors import SharedError
from fedstride.common.tensors.dtypes import Array
from fedstride.table.exact import survival
from fedstride.table.exact.design import Design, Variable
from fedstride.table.exact.likelihood import Cases, derivatives


class SiteCases:
    def __init__(
        self,
        design: Design,
        column: Callable[[Variable], Array],
        key: Callable[[str], str],
        persons: Array,
        is_held_out: Array,
    ) -> None:
        """`column` gives a variable's typed cells. `key` is equal for a category's spellings."""
        self.design = design
        labels = _labels(design, column(design.label), key)
        times = design.time.encode(column(design.time), key) if design.time else labels
        if design.time and (times < 0).any():
            raise SharedError(f"The time {design.time.name} has values below 0 at this site.")
        values = [each.encode(column(each), key) for each in design.predictors]
        is_complete, gaps = np.ones(len(labels), bool), {}
        outcomes = zip(design.outcomes, (labels, times), strict=False)
        for variable, own in (*outcomes, *zip(design.predictors, values, strict=True)):
            is_complete &= ~(is_gap := np.isnan(own))
            gaps[variable.name] = int(is_gap.sum())
        rows = np.flatnonzero(is_complete)
        rows = rows[np.argsort(-times[rows], kind="stable")] if design.time else rows
        every = Cases(labels, values, times, persons)
        self.used, self.held_out = (every.take(rows[is_held_out[rows] == x]) for x in (False, True))
        self._dropped, self._people = len(labels) - len(rows), _people(self.used)
        self._most_gaps = max(gaps, key=gaps.__getitem__) if self._dropped else None

    def answer(self, question: Question, floor: int) -> Sums:
        if self._people < floor:
            advice = f" The column {self._most_gaps} has the most gaps." * bool(self._most_gaps)
            raise SharedError(
                f"This site has fewer complete rows, or people, than its floor, so it gives no "
                f"sums.{advice}"
            )
        given = question.given
        match question.kind:
            case "cases":
                return self._counts()
            case "derivatives":
                return derivatives(self.design, self.used, np.array(given["coefficients"]))
            case "survival":
                return self._survival(np.array(given["coefficients"]), given["ends"], floor)
        raise SharedError(f"An exact model has no question of the kind {question.kind!r:.40}.")

    def _counts(self) -> Sums:
        design, cases = self.design, self.used
        levels = [
            np.bincount(own.astype(int), minlength=len(each.levels))
            for each, own in zip(design.predictors, cases.values, strict=True)
            if each.levels
        ]
        constant = 0.0
        if design.family == "poisson":
            values, counts = np.unique(cases.labels, return_counts=True)
            constant = -float(counts @ [math.lgamma(each + 1) for each in values.tolist()])
        return {
            "rows": np.array([len(cases), self._dropped, len(self.held_out)]),
            "levels": np.concatenate([*levels, [0]]),  # the 0 keeps the array from being empty
            "labels": np.array(((cases.labels - design.label.centre) / design.label.scale).sum()),
            "constant": np.array(constant),
        }

    def _survival(self, coefficients: Array, ends: list[float], floor: int) -> Sums:
        used, held_out = (
            survival.concordance(cases, self.design.linear_predictor(cases.values, coefficients))
            for cases in (self.used, self.held_out)
        )
        if _people(self.held_out) < floor:
            held_out = np.zeros(2)
        return {"used": used, "held_out": held_out, **survival.binned(self.used, ends, floor)}


def _labels(design: Design, typed: Array, key: Callable[[str], str]) -> Array:
    label = design.label
    values = label.encode(typed, key)
    is_given = np.not_equal(typed, np.array(None)) if typed.dtype == object else ~np.isnan(typed)
    if label.levels and (is_given & np.isnan(values)).any():
        raise SharedError(
            f"The label {label.name} has values other than {' and '.join(label.levels)} at this "
            "site, and the model takes two classes."
        )
    if design.family == "poisson" and (values < 0).any():
        raise SharedError(f"The label {label.name} has values below 0 here, so it is no count.")
    return values


def _people(cases: Cases) -> int:
    return int(np.count_nonzero(np.bincount(cases.persons)))
