"""Stops a job before it trains if the sites hold a column in different units, codes or kinds.

Each site compares its own values with the pooled ones, and only counts of sites are added up, so
this works under masks too.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fedstride.common.analysis.description import Description
from fedstride.common.analysis.questions import Answers, Asking, Question
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import listing, log
from fedstride.common.tensors.dtypes import Array
from fedstride.table import described, units
from fedstride.table.options import Options

FAULTS, SIDES = "table faults", "table sides"
_AT_ONCE = 150  # columns in a question, so that an answer fits a message
_MOST_NAMED = 5
_MOST_CODES = 20


def check_agreement(description: Description, options: Options) -> Asking[None]:
    pooled = description.model_dump(exclude_defaults=True)["pooled"]
    for name in (*options.use, *options.keep, *options.leave_out, *options.corrections):
        described.find(pooled | dict.fromkeys(description.left_out), name)
    used = {described.find(pooled, name) for name in options.outcomes}
    used |= set(described.predictors(pooled, options))
    problems: list[str] = []
    for names in itertools.batched(pooled, _AT_ONCE, strict=False):
        asked = [_asked(name, pooled[name], options, is_used=name in used) for name in names]
        answers = yield Question(kind=FAULTS, given={"columns": asked})
        cuts: dict[str, units.Cut] = {}
        for at, name in enumerate(names):
            if problem := next(_problems(description, name, at, answers), None):
                problems.append(problem)
            elif cut := units.find_cut(name, answers.total["magnitudes"][at]):
                cuts[name] = cut
        if cuts:
            problems += yield from _unit_problems(cuts)
    if problems:
        more = f" {len(problems) - _MOST_NAMED} more columns differ." * (
            len(problems) > _MOST_NAMED
        )
        advice = " To do without a column, list it in options.leave_out."
        raise FedstrideError(" ".join(problems[:_MOST_NAMED]) + more + advice)
    for name in sorted(pooled.keys() - used):
        log.warning("%s is left out: %s", name, described.why_unused(description.pooled[name]))


def _asked(name: str, column: Mapping[str, Any], options: Options, is_used: bool) -> dict[str, Any]:
    given, categories = options.correction(name), column.get("categories", {})
    is_compared = is_used and not given.differs
    # Of numbers, only those that start at 0 or 1 are taken for codes.
    are_codes = len(categories) <= _MOST_CODES and (
        column["kind"] == "category" or not {"0", "1"}.isdisjoint(categories)
    )
    return {
        "name": name,
        "kind": column["kind"],
        "is_used": is_used,
        "is_required": is_used and not given.optional,
        # The network takes a site's gaps as they are where most other rows have a gap too.
        "excess_gaps": column["missing"] - column["count"] if options.model == "network" else 0,
        "is_measured": is_compared and column["kind"] == "number",
        "categories": categories if is_compared and are_codes else {},
    }


def _problems(description: Description, name: str, at: int, answers: Answers) -> Iterator[str]:
    total = {fault: int(x[at]) for fault, x in answers.total.items() if fault != "magnitudes"}
    column, key = description.pooled[name], _key(name)

    def where(fault: str) -> str:
        return _sites(answers, total[fault], lambda sums: sums[fault][at])

    if total["unread"]:
        yield f"The column {name!r} cannot be read at {where('unread')}, whose log says why."
    if total["other_kind"]:
        yield (
            f"The column {name!r} holds a {column.kind} at some sites, but not at "
            f"{where('other_kind')}. Recode it, or give each category's spellings in the job, as "
            f'in {key}.categories = [["female", "F", 0], ["male", "M", 1]].'
        )
    for fault, state in (("absent", "absent"), ("empty", "missing in every row")):
        if total[fault]:
            yield (
                f"The column {name!r} is {state} at {where(fault)}. Supply it there, or set "
                f"{key}.optional = true to train with those gaps."
            )
    if total["apart"] or (total["lacking"] and total["pair"] == total["holding"]):
        yield (
            f"The column {name!r} seems to have other codes at "
            f"{where('apart' if total['apart'] else 'lacking')}: the sites have "
            f"{listing(list(map(repr, column.categories)))} between them. Recode it, or give each "
            f"category's spellings in {key}.categories. If the sites truly differ so, set "
            f"{key}.differs = true."
        )


def _unit_problems(cuts: Mapping[str, units.Cut]) -> Asking[list[str]]:
    asked = [{"name": name, "cut": cut} for name, cut in cuts.items()]
    answers = yield Question(kind=SIDES, given={"columns": asked})
    problems = []
    for at, (name, cut) in enumerate(cuts.items()):
        below, both, above = answers.total["sides"][at].tolist()
        if below and above and not both:
            side, count = (0, below) if below <= above else (2, above)
            odd, usual = (cut.high, cut.low) if side else (cut.low, cut.high)
            where = _sites(answers, count, lambda sums, place=(at, side): sums["sides"][place])
            problems.append(
                f"The column {name!r} seems to have another unit at {where}: it is about "
                f"{odd:.3g} there, and about {usual:.3g} elsewhere. Convert it to one unit. If the "
                f"sites truly differ so, set {_key(name)}.differs = true."
            )
    return problems


def _sites(answers: Answers, count: int, has: Callable[..., Array]) -> str:
    """The sites' names, or under masks their number."""
    names = [name for name, sums in answers.by_site() if np.any(has(sums))]
    return listing(names) if names else f"{count} of the {answers.sites} sites"


def _key(name: str) -> str:
    return "options.corrections." + (
        name if name.isascii() and name.isidentifier() else f'"{name}"'
    )
