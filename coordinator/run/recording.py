"""Makes each round's lines: first what it trained, and then what the sites scored. No I/O."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fedstride.coordinator.run.metrics import (
    FinalScores,
    Line,
    SiteLine,
    SiteLines,
    SiteScores,
    Values,
)
from fedstride.coordinator.run.scores import TRAIN_LOSS, BySite, Scores
from fedstride.coordinator.run.state import Checkpoint, RunState
from fedstride.proto import federation_pb2 as pb

if TYPE_CHECKING:  # `status` reads old folders through this module, and must not wait for numpy
    from fedstride.coordinator.rounds.round import Round


def open_lines(
    state: RunState, round_: Round, updates: Mapping[str, pb.Update], seconds: float
) -> None:
    """Begin the lines of the round that has made the current global."""
    scores = state.model.head.scores
    losses = scores.columns.get(TRAIN_LOSS, {})
    epsilon, example_epsilon = state.privacy.epsilons()
    state.metrics.unscored = Line(
        round=round_.number,
        seconds=round(seconds, 6),
        workers=list(updates),
        rejected=dict(sorted(round_.rejected.items())),
        missing=sorted(round_.unanswered),
        bytes_up=round_.bytes_up,
        bytes_down=round_.bytes_down,
        train_loss=scores.value(TRAIN_LOSS) if losses else None,
        holdout={**scores.pooled("holdout")},
        epsilon=epsilon,
        example_epsilon=example_epsilon,
    )
    state.metrics.unscored_sites = {
        name: SiteLine(
            examples=update.examples if update.steps else None,
            seconds=round(round_.seconds.get(name, 0.0), 4),
            train_loss=losses[name].value if name in losses else None,
        )
        for name, update in updates.items()
    }


def close_lines(state: RunState) -> None:
    """Complete those lines, if they are still waiting, and add them to the history."""
    metrics, scores = state.metrics, state.model.head.scores
    if not (line := metrics.unscored):
        return
    line.test, line.test_sites = {**scores.pooled("test")}, scores.sites()
    line.sites_by_score = scores.partial_coverage()
    line.test_of_global = bool(line.test) and scores.are_of_global
    for name, own in scores.by_site("test").items():
        for metric, (value, examples) in own.items():
            site = metrics.unscored_sites.setdefault(name, SiteLine())
            site.test[metric], site.test_examples = value, max(examples, site.test_examples or 0)
    metrics.history.new_rounds.append(line)
    metrics.history.new_sites.append(SiteLines(round=line.round, sites=metrics.unscored_sites))
    metrics.unscored, metrics.unscored_sites = None, {}


def final_scores(state: RunState, checkpoint: Checkpoint) -> FinalScores:
    scores = checkpoint.scores
    of_model = scores.only("holdout") if scores.are_of_global else scores
    epsilon, example_epsilon = state.privacy.epsilons()
    final = FinalScores(
        round=checkpoint.round,
        sites=of_model.sites(),
        sites_by_score=of_model.partial_coverage(),
        test={},
        holdout={**of_model.pooled("holdout")},
        epsilon=epsilon,
        example_epsilon=example_epsilon,
        never_counted=state.members.never_counted(),
        task=state.code.digest,
        earlier_tasks=state.code.earlier,
        adapted=dict(sorted(state.code.adapted.items())),
        unchecked=state.code.unchecked,
    )
    if (holdout := of_model.pools.get("holdout")) and holdout.details:
        final.details["holdout"] = holdout.details
    _add(final, "test", of_model)
    if state.own.is_of(checkpoint):
        for kind, models in state.own.models.items():
            _add(final, kind, models.scores)
        for name, row in state.own.cross_site.items():
            final.cross_site[name] = {site: _values(own) for site, own in row.items()}
    return final


def _add(final: FinalScores, kind: str, scores: Scores) -> None:
    """Enter the sites' test scores as those of this kind of model."""
    pool = scores.pools.get("test")
    setattr(final, kind, scores.pooled("test"))
    if pool and pool.details:
        final.details[kind] = pool.details
    if set(sites := scores.sites()) != set(final.sites):
        final.sites_by_score[kind] = sites
    for name, own in scores.by_site("test").items():
        site = final.by_site.setdefault(name, SiteScores())
        setattr(site, kind, _values(own))
        site.examples = max(site.examples, *(examples for _, examples in own.values()), 0)
        if kind == "test" and pool and name in pool.by_site:
            site.intervals = pool.by_site[name].intervals


def _values(scores: BySite) -> Values:
    return {name: value for name, (value, _) in scores.items()}
