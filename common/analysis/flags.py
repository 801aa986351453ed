"""The columns' statistics, and what in them calls for a second look. It needs no NumPy."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any, Literal

from pydantic import BaseModel, Field

_GAPS = 0.3  # by which a site's share of gaps may differ from the median site's
_SPREADS = 3  # typical deviations, by which its mean may
_RATIO = 8  # times the typical deviation that its own may be, or a part of that
_GIVES_AWAY = 0.9


class Statistics(BaseModel):
    """A date counts as its days since 1970."""

    kind: str
    count: int
    missing: int
    mean: float | None = None
    std: float | None = None
    """With n - 1 below, as in pandas."""
    quantiles: dict[str, float] = {}
    histogram: dict[str, list[Any]] = {}
    """Its `counts` have one more than its `edges`: the first and the last bar are open."""
    categories: dict[str, int] = {}
    withheld: int | None = None
    """The values that are in no listed category."""
    other_kind: int = 0
    """How many sites hold the column as another kind. Their rows count as missing."""
    explains_label: float | None = None
    """From 0 to 1: how much of the label's variation this column alone accounts for."""

    @property
    def gaps(self) -> float:
        return self.missing / max(1, self.count + self.missing)


class Flag(BaseModel):
    column: str
    site: str | None = None
    kind: Literal["units", "codes", "gaps", "label"]
    text: str


class Description(BaseModel):
    """The content of description.json. Under masks, it has no `sites`."""

    pooled: dict[str, Statistics] = {}
    sites: dict[str, dict[str, Statistics]] = {}
    label: str | None = None
    flags: list[Flag] = []
    left_out: list[str] = Field([], exclude=True)
    """The columns of which a site has sent only the name."""


def find_flags(
    pooled: Mapping[str, Statistics],
    sites: Mapping[str, Mapping[str, Statistics]],
    label: str | None,
) -> Iterator[Flag]:
    for name, column in pooled.items():
        if (column.explains_label or 0) >= _GIVES_AWAY:
            text = f"it gives {label} away; is it known when a prediction is needed?"
            yield Flag(column=name, kind="label", text=text)
        if column.other_kind and not sites:
            text = f"it is not a {column.kind} at {column.other_kind} of the sites"
            yield Flag(column=name, kind="codes", text=text)
        own = {site: table[name] for site, table in sites.items()}
        for site, kind, text in (*_gaps(own), *_units(own), *_codes(own)) if len(own) > 1 else ():
            yield Flag.model_validate({"column": name, "site": site, "kind": kind, "text": text})


def _gaps(sites: Mapping[str, Statistics]) -> Iterator[tuple[str, str, str]]:
    shares = sorted(each.gaps for each in sites.values())
    usual = shares[(len(shares) - 1) // 2]
    for site, own in sites.items():
        if own.other_kind:
            yield site, "codes", f"it is not a {own.kind} here, as it is at other sites"
        elif abs(own.gaps - usual) > _GAPS:
            yield site, "gaps", f"{own.gaps:.0%} is missing, and {usual:.0%} at a typical site"


def _units(sites: Mapping[str, Statistics]) -> Iterator[tuple[str, str, str]]:
    known = {site: (x.mean, x.std) for site, x in sites.items() if x.mean is not None and x.std}
    if len(known) < 2:
        return
    means, deviations = zip(*known.values(), strict=True)
    centre, spread = median(means), median(deviations)
    for site, (mean, std) in known.items():
        if len(known) == 2:  # neither is typical, so each is set beside the other
            [(centre, spread)] = (each for name, each in known.items() if name != site)
        # Where values are few and whole, such as 0 and 1, a deviation says little of the unit.
        is_apart = abs(mean - centre) > _SPREADS * spread or not 1 / _RATIO < std / spread < _RATIO
        is_coded = sum(sites[site].categories.values()) > 0.9 * sites[site].count
        if is_apart and not is_coded:
            text = (
                f"it is {mean:.4g} ± {std:.3g}, and {centre:.4g} ± {spread:.3g} at a typical site"
            )
            yield site, "units", text


def _codes(sites: Mapping[str, Statistics]) -> Iterator[tuple[str, str, str]]:
    holders = Counter(name for each in sites.values() for name in each.categories)
    for site, own in sites.items():
        alone = [name for name in own.categories if holders[name] == 1]
        has_others = len(holders) > len(alone)
        if has_others and sum(own.categories[name] for name in alone) > own.count / 3:
            yield site, "codes", f"no other site lists its {', '.join(alone[:3])}"
