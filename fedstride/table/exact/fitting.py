"""The coordinator's part of a fit: settle the terms, take Newton steps, and state the results."""

import math
from functools import partial

import numpy as np

from fedstride.common.analysis.description import Description
from fedstride.common.analysis.questions import Answers, Asking, Fit, Question
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.tensors.dtypes import Array
from fedstride.table.exact import newton, survival, terms
from fedstride.table.exact.design import Design
from fedstride.table.exact.results import Results, wald
from fedstride.table.options import Options


def fit(description: Description, options: Options, most_rounds: int) -> Asking[Fit]:
    first, left_out = terms.first_design(description.pooled, options)
    design, counts = yield from _settle_levels(first)
    for name in (each.name for each in first.predictors if each.name not in design.columns):
        left_out[name] = "always the same in the rows that are used"
        log.warning("%s is left out: %s", name, left_out[name])
    (rows, dropped, held_out), label = counts.total["rows"].tolist(), design.label
    (log.warning if dropped else log.info)(
        "fitting on %d rows; %d are dropped for a gap or a rare category", rows, dropped
    )
    if label.levels:
        log.info("the event is %s = %s", label.name, label.levels[1])
    if rows <= (size := len(design.terms)):
        raise FedstrideError(f"The model has {size} terms, and only {rows} complete rows.")

    labels = float(counts.total["labels"])
    completed = partial(_log_likelihood, design, rows, float(counts.total["constant"]))
    start = _start(design, labels / rows)
    point, rounds = yield from newton.maximise(design, start, most_rounds, completed)

    is_linear, squares = design.family == "linear", -2 * point.log_likelihood
    degrees, variance = (rows - size, squares / (rows - size)) if is_linear else (math.inf, 1)
    units = design.own_units()
    estimates = units @ point.coefficients
    estimates[0] += label.centre
    errors = np.sqrt(variance * (units @ np.linalg.solve(point.information, units.T)).diagonal())
    # A line passes through the means, so this is the sum of squares that it explains.
    explained = point.coefficients @ point.information @ point.coefficients - labels**2 / rows
    results = Results(
        model=design.family,
        label=label.name,
        event=label.levels[1] if label.levels else None,
        sites=counts.sites,
        rows_used=rows,
        rows_dropped=dropped,
        rows_held_out=held_out,
        events=round(labels) if label.levels else None,
        rounds=rounds,
        log_likelihood=completed(point.log_likelihood),
        r2=explained / (explained + squares) if is_linear and explained + squares else None,
        reference_levels={each.name: each.levels[0] for each in design.predictors if each.levels},
        left_out=left_out,
        coefficients=list(wald(design.terms, estimates.tolist(), errors.tolist(), degrees)),
    )
    if design.time:
        results.time = design.time.name
        latest = description.pooled[design.time.name].quantiles["0.99"]
        yield from _add_survival(results, design, point.coefficients, survival.bin_ends(latest))
    fitted = {"design": design.model_dump(), "coefficients": point.coefficients.tolist()}
    return Fit(fitted, results.files(), f"the fit converged in {rounds} round{'s' * (rounds != 1)}")


def _settle_levels(design: Design) -> Asking[tuple[Design, Answers]]:
    """Dropping one column's rare rows may empty a level of another, so it asks until none does."""
    while True:
        counts = yield Question(kind="cases", given={"design": design.model_dump()})
        if (settled := terms.without_empty_levels(design, counts.total["levels"])) == design:
            terms.refuse_too_many(design)
            return design, counts
        design = settled


def _start(design: Design, mean: float) -> Array:
    """The model with no predictors."""
    start, family = np.zeros(len(design.terms)), design.family
    if family != "linear" and (mean == 0 or (family == "logistic" and mean == 1)):
        raise FedstrideError(f"The label {design.label.name} is the same in every complete row.")
    if family in ("logistic", "poisson"):
        start[0] = math.log(mean / (1 - mean) if family == "logistic" else mean)
    return start


def _log_likelihood(design: Design, rows: int, constant: float, summed: float) -> float:
    if design.family != "linear":
        return summed + constant
    variance = -2 * summed / rows * design.label.scale**2
    return -rows / 2 * (math.log(2 * math.pi * variance) + 1) if variance else math.inf


def _add_survival(
    results: Results, design: Design, coefficients: Array, ends: list[float]
) -> Asking[None]:
    given = {"design": design.model_dump(), "coefficients": coefficients.tolist(), "ends": ends}
    answers = yield Question(kind="survival", given=given)
    results.c_index, results.test_c_index = (
        concordant / pairs if pairs else None
        for pairs, concordant in (answers.total[part].tolist() for part in ("used", "held_out"))
    )
    results.kaplan_meier = survival.kaplan_meier(ends, answers.total)
    for site, counts in answers.by_site():
        if curve := survival.kaplan_meier(ends, counts):
            results.kaplan_meier_by_site[site] = curve
