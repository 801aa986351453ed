"""Newton's method on the sites' summed gradients and information, and the reasons that it fails."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedstride.common.analysis.questions import Asking, Question
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import listing, log
from fedstride.common.tensors.dtypes import Array
from fedstride.table.exact.design import Design

_CONVERGED = 1e-8  # the largest change of a scaled coefficient
_ROUNDING = 1e-10  # of the log-likelihood, by which it may fall in a good step
_COLLINEAR = 1e-10  # the share of a term's variation that the terms before it leave over
_SEPARATED, _NEARLY_SEPARATED = 1e-8, 1e-2  # of the first information, in a step's direction
LEAVE_OUT = "Leave it out with options.leave_out"


class Point(NamedTuple):
    coefficients: Array
    log_likelihood: float
    gradient: Array
    information: Array


def maximise(
    design: Design, start: Array, most_rounds: int, shown: Callable[[float], float]
) -> Asking[tuple[Point, int]]:
    """The maximum, and the rounds that it took. `shown` completes a log-likelihood for the log."""
    point = first = yield from _evaluate(design, start)
    _refuse_collinear(design, first.information)
    step, share, rounds = np.linalg.solve(point.information, point.gradient), 1.0, 0
    while (abs(step) > _CONVERGED * np.maximum(1, abs(point.coefficients))).any():
        _refuse_separated(design, step, point, first, _SEPARATED)
        if rounds == most_rounds:
            _refuse_separated(design, step, point, first, _NEARLY_SEPARATED, rounds)
            moving = listing(_leading(design, step, first.information))
            raise FedstrideError(
                f"The fit has not converged by round {rounds}: the estimate for {moving} is still "
                "changing. Raise the job's rounds."
            )
        rounds += 1
        tried = yield from _evaluate(design, point.coefficients + share * step)
        if tried.log_likelihood < point.log_likelihood - _ROUNDING * abs(point.log_likelihood):
            log.info("round %d: the step overshot, and is halved", rounds)
            share /= 2
            continue
        log.info("round %d: log-likelihood %.6f", rounds, shown(tried.log_likelihood))
        point, share = tried, 1.0
        step = np.linalg.lstsq(point.information, point.gradient, rcond=0)[0]
    return point._replace(coefficients=point.coefficients + step), rounds


def _evaluate(design: Design, coefficients: Array) -> Asking[Point]:
    given = {"design": design.model_dump(), "coefficients": coefficients.tolist()}
    total = (yield Question(kind="derivatives", given=given)).total
    upper = np.zeros((len(coefficients),) * 2)
    upper[np.triu_indices(len(upper))] = total["information"]
    information = upper + np.triu(upper, 1).T
    return Point(coefficients, float(total["log_likelihood"]), total["gradient"], information)


def _refuse_collinear(design: Design, information: Array) -> None:
    """Eliminates the terms in order, and names the first that those before it explain."""
    rest, least = information.copy(), _COLLINEAR * max(1, information.diagonal().max())
    for at, (term, column) in enumerate(zip(design.terms, design.columns, strict=True)):
        if rest[at, at] > least:
            rest -= np.outer(rest[at], rest[at] / rest[at, at])
            continue
        weights = np.linalg.solve(information[:at, :at], information[:at, at])
        used = (design.columns[each] for each in np.flatnonzero(abs(weights) > 1e-4))
        if others := [each for each in dict.fromkeys(used) if each not in ("", column)]:
            cause = f"is collinear with {listing(others)}"
        elif design.has_intercept:
            cause = "is the same in every row that is used"
        else:
            cause = "does not vary within any site, and each site has its own baseline hazard"
        where = f" (in its term {term})" * (term != column)
        raise FedstrideError(f"The column {column} {cause}{where}. {LEAVE_OUT}.")


def _refuse_separated(
    design: Design, step: Array, point: Point, first: Point, least: float, rounds: int = 0
) -> None:
    """Under separation the steps stay long, and move only rows that are already fitted surely."""
    if step @ point.information @ step < least * (step @ first.information @ step):
        names = listing(_leading(design, step, first.information))
        doubt = f" If that is not so, raise the job's rounds above {rounds}." * bool(rounds)
        raise FedstrideError(
            f"The estimate for {names} grows without bound, which points to separation: some of "
            f"its values settle {design.label.name} exactly. {LEAVE_OUT}, or merge its "
            f"categories.{doubt}"
        )


def _leading(design: Design, step: Array, information: Array) -> list[str]:
    """The terms that a step moves most. Several of one column go by the column's name."""
    moves = abs(step) * np.sqrt(information.diagonal()) * [bool(each) for each in design.columns]
    terms: dict[str, list[str]] = {}
    for at in np.argsort(-moves)[: (moves >= moves.max() / 3).sum()]:
        terms.setdefault(design.columns[at], []).append(design.terms[at])
    return [own[0] if len(own) == 1 else column for column, own in terms.items()]
