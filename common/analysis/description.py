"""Asks the sites about their columns, and puts the statistics together, pooled and by site."""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedstride.common.analysis.columns import (
    BARS,
    FEW,
    LEFT_OUT,
    MOST_CATEGORIES,
    ROUGH,
    Grid,
    Keys,
)
from fedstride.common.analysis.flags import Description as Description
from fedstride.common.analysis.flags import Statistics, find_flags
from fedstride.common.analysis.questions import Asking, Question
from fedstride.common.analysis.union import ask_union
from fedstride.common.errors import FedstrideError
from fedstride.common.tensors.dtypes import Array

QUANTILES = 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99
_AT_ONCE = 150  # columns in a question, so that an answer fits a message
_POOLED = None
_REACH = 8  # so that the bins span 1,490 times their scale on either side


def describe(keys: Keys, label: str | None) -> Asking[Description]:
    asking = _Describing(keys)
    yield from asking.list_columns()
    label = asking.names.get(keys.column(label)) if label else None
    for some in itertools.batched(asking.names, _AT_ONCE, strict=False):
        yield from asking.describe(some, keys.column(label) if label else "")
    sites = {site: table for site, table in asking.tables.items() if site is not _POOLED}
    description = Description(pooled=asking.tables[_POOLED], sites=sites, label=label)
    description.left_out = asking.left_out
    description.flags = list(find_flags(description.pooled, sites, label))
    return description


class _Describing:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.tables: dict[Any, dict[str, Statistics]] = defaultdict(dict)
        self._whole: set[str] = set()

    def list_columns(self) -> Asking[None]:
        """Each column and category takes the spelling, and the kind, that most sites have."""
        names, kinds = (
            defaultdict[str, Counter[str]](Counter),
            defaultdict[str, Counter[str]](Counter),
        )
        for text, sites in (yield from ask_union("columns", {})).items():
            name, kind = json.loads(text)
            names[key := self._keys.column(name)][name] += sites
            kinds[key][kind or "number"] += sites if kind else 0
        left_out = [key for key, each in kinds.items() if LEFT_OUT in each]
        self.left_out = [names.pop(key).most_common(1)[0][0] for key in left_out]
        if not names:
            raise FedstrideError("No site has a column to describe.")
        self.names = {key: each.most_common(1)[0][0] for key, each in names.items()}
        self._kinds = {key: each.most_common(1)[0][0] for key, each in kinds.items()}
        self._categories = defaultdict[str, dict[str, str]](dict)
        found = yield from ask_union("categories", {"left_out": left_out})
        for text in sorted(found, key=lambda text: -found[text]):
            key, name = json.loads(text)
            self._categories[key].setdefault(self._keys.category(name), name)

    def describe(self, keys: tuple[str, ...], label: str) -> Asking[None]:
        asked = {key: {"key": key, "kind": self._kinds[key]} for key in keys}
        spreads = yield from self._count(asked)
        yield from self._measure(spreads)
        # Again, where the values lie so close together that those bins were too wide.
        narrow = {
            key: first | {"grid": Grid(first["mean"], std, _REACH)}
            for key, first in spreads.items()
            if (std := self._pooled(key).std) and std < first["grid"].scale / 4
        }
        yield from self._measure(narrow)
        cells = {key: each | self._cells_of(key, label) for key, each in asked.items()}
        for site, key, sums in (yield from _ask("cells", cells)):
            self._note_cells(self.tables[site][self.names[key]], cells[key], sums, site is _POOLED)

    def _count(self, asked: dict[str, dict[str, str]]) -> Asking[dict[str, dict[str, Any]]]:
        """Note the counts. Returns each quantity's mean, and bins about its rough median."""
        spreads: dict[str, dict[str, Any]] = {}
        for site, key, sums in (yield from _ask("centres", asked)):
            count, missing, odd = (int(sums[name]) for name in ("count", "missing", "odd"))
            own = Statistics(kind=self._kinds[key], count=count, missing=missing, other_kind=odd)
            self.tables[site][self.names[key]] = own
            if site is _POOLED and sums["measured"]:
                low, middle, high = _quantiles(sums["bins"], ROUGH, [0.25, 0.5, 0.75]).tolist()
                # Where most values are the same, such as 0, the outer ones give the scale.
                outer = np.ptp(_quantiles(sums["bins"], ROUGH, [0, 1]))
                scale = max(high - low, abs(middle) / 10, float(outer) / 1000, ROUGH.scale)
                grid = Grid(middle, scale, _REACH)
                mean = float(sums["sum"] / sums["measured"])
                spreads[key] = {**asked[key], "mean": mean, "grid": grid}
                self._whole |= set() if sums["fractional"] else {key}
        return spreads

    def _pooled(self, key: str) -> Statistics:
        return self.tables[_POOLED][self.names[key]]

    def _cells_of(self, key: str, label: str) -> dict[str, Any]:
        names = list(self._categories[key].values())[:MOST_CATEGORIES]
        if self._kinds[key] != "category":
            numbers = [name for name in names if name.lstrip("-").isdecimal()]
            names = sorted(numbers, key=int) if len(numbers) <= FEW else []
        else:
            names.sort()
        edges = _edges(own, key in self._whole) if (own := self._pooled(key)).quantiles else []
        return {"categories": names, "edges": edges, "label": label}

    def _measure(self, asked: dict[str, dict[str, Any]]) -> Asking[None]:
        for site, key, sums in (yield from _ask("spreads", asked)):
            if count := int(sums["measured"]):
                own, offset = self.tables[site][self.names[key]], float(sums["offsets"]) / count
                own.mean = asked[key]["mean"] + offset
                squares = max(0.0, float(sums["squares"]) - count * offset**2)
                own.std = math.sqrt(squares / (count - 1)) if count > 1 else None
                values = _quantiles(sums["bins"], Grid(*asked[key]["grid"]), QUANTILES)
                values = values.round() if key in self._whole else values if own.std else own.mean
                shares = np.broadcast_to(values + 0.0, len(QUANTILES)).tolist()
                own.quantiles = dict(zip(map(str, QUANTILES), shares, strict=True))

    def _note_cells(
        self, own: Statistics, asked: dict[str, Any], sums: dict[str, Array], is_pooled: bool
    ) -> None:
        counts = zip(asked["categories"], sums["categories"].tolist(), strict=False)
        own.categories = {name: count for name, count in counts if count}
        if own.kind == "category" or own.categories:
            own.withheld = own.count - sum(own.categories.values())
        if edges := asked["edges"]:
            own.histogram = {"edges": edges, "counts": sums["bars"][: len(edges) + 1].tolist()}
        ordered, shuffled = sums["changes"].tolist()
        if is_pooled and shuffled and asked["key"] != asked["label"]:
            own.explains_label = round(max(0.0, 1 - ordered / shuffled), 3)


def _ask(
    kind: str, asked: Mapping[str, Mapping[str, Any]]
) -> Asking[Iterator[tuple[Any, str, dict[str, Array]]]]:
    """Each column's part of the pooled answer, and then of each site's."""
    if not asked:
        return iter(())
    answers = yield Question(kind=kind, given={"columns": list(asked.values())})
    return (
        (site, key, {name: values[at] for name, values in sums.items()})
        for site, sums in itertools.chain([(_POOLED, answers.total)], answers.by_site())
        for at, key in enumerate(asked)
    )


def _quantiles(bins: Array, grid: Grid, shares: Any) -> Array:
    """The middle of the bin that holds each quantile, or 0 if that bin holds 0."""
    totals = bins.cumsum()
    places = totals.searchsorted(np.multiply(shares, totals[-1] - 1), "right")
    holds_zero = places == grid.histogram(np.zeros(1)).argmax()
    return np.where(holds_zero, 0.0, grid.value(places + 0.5))


def _edges(own: Statistics, is_whole: bool) -> list[float]:
    """Round edges between the outer quantiles, with fewer of them for fewer values."""
    low, high = own.quantiles["0.01"], own.quantiles["0.99"]
    if not low < high:
        return []
    rough = (high - low) / min(BARS - 4, max(3, math.sqrt(own.count) / 3))
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(each * unit for each in (1, 2, 5, 10) if each * unit >= rough)
    step = max(step, 1) if is_whole else step
    places = range(math.floor(low / step) + 1, math.floor(high / step) + 1)
    return [float(f"{place * step:.15g}") for place in places]
