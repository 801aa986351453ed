"""Adds the sites' tallies, in the clear or under masks, and computes the pooled scores."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedstride.common.logs import log
from fedstride.common.privacy.fixed_point import unmasked_total
from fedstride.common.privacy.masks import Mask
from fedstride.common.scoring.details import Details
from fedstride.common.scoring.measures import finer_grid, measure
from fedstride.common.scoring.tally import Tally, word_count
from fedstride.common.tensors.packing import Span
from fedstride.coordinator.run.actions import Measure, Measured
from fedstride.coordinator.run.scores import Pool, SitePool
from fedstride.proto import federation_pb2 as pb


class Pooling(NamedTuple):
    names: Sequence[str]
    own_scores: Callable[[Tally], dict[str, float]] | None
    """Computes the task's own pooled metrics, if it has any."""
    hides_sites: bool = False
    """Whether the job has masks. A simulation has none, and must still give the same."""

    def of_sites(self, action: Measure, masked: Sequence[Path]) -> Measured | None:
        """Pool the tallies of these reports, whose words are in the `masked` files if any are."""
        reports, grid = action.reports, action.grid
        layout = next(iter(reports.values())).tally.layout
        if masked:
            total = unmasked(layout, masked, action.residue)
            return self.of_total(total, reports, grid, is_final=action.is_final)
        sites, words = {}, np.zeros(word_count(layout), np.int64)
        for name, tally in _readable(reports):
            words += tally.words
            values, details = ({}, Details()) if self.hides_sites else self._measure(tally, grid)
            sites[name] = SitePool(values=values, intervals=details.intervals)
        if not sites:
            return None
        # Read again, so that memory does not grow with the sites.
        parts = (each for _, each in _readable({name: reports[name] for name in sites}))
        parts_shown = () if self.hides_sites else parts
        found = self.of_total(Tally(layout, words), sites, grid, parts_shown, action.is_final)
        found.pool.by_site = {} if self.hides_sites else sites
        return found

    def of_total(
        self,
        total: Tally,
        sites: Iterable[str],
        grid: bytes,
        parts: Iterable[Tally] = (),
        is_final: bool = True,
    ) -> Measured:
        values, details = self._measure(total, grid, warns=not grid)
        pool = Pool(names=list(self.names), values=values, sites=list(sites))
        if not is_final:
            return Measured(pool, None)
        pool.details = details
        return Measured(pool, finer_grid(chain([total], parts), list(self.names), grid))

    def _measure(
        self, tally: Tally, grid: bytes, *, warns: bool = False
    ) -> tuple[dict[str, float], Details]:
        values, details, problem = measure(tally, list(self.names), grid)
        if problem and warns:
            log.warning("some pooled scores are missing: %s", problem)
        return values | (self.own_scores(tally) if self.own_scores else {}), details


def _readable(reports: Mapping[str, pb.Update]) -> Iterator[tuple[str, Tally]]:
    for name, report in reports.items():
        try:
            tally = Tally.unpack(report.tally.layout, report.tally.words)
        except ValueError:
            log.warning("the pooled scores leave out %s, whose tally is malformed", name)
        else:
            yield name, tally


def unmasked(layout: bytes, paths: Sequence[Path], residue: Sequence[Mask]) -> Tally:
    words = Span("uint64", "buffer", 0, 8 * word_count(layout))
    return Tally(layout, unmasked_total(words, paths, residue).view(np.int64))
