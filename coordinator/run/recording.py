"""Makes each round's lines: first what it trained, and then what the sites scored. No I/O."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fedstride.coordinator.run.metrics import FinalScores, Line, SiteLine, SiteLines
from fedstride.coordinator.run.scores import TRAIN_LOSS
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
    for metric, column in scores.of("test").items():
        for name, (value, examples) in column.items():
            site = metrics.unscored_sites.setdefault(name, SiteLine())
            site.test[metric], site.test_examples = value, max(examples, site.test_examples or 0)
    metrics.history.new_rounds.append(line)
    metrics.history.new_sites.append(SiteLines(round=line.round, sites=metrics.unscored_sites))
    metrics.unscored, metrics.unscored_sites = None, {}


def final_scores(state: RunState, checkpoint: Checkpoint) -> FinalScores:
    scores = checkpoint.scores
    of_model = scores.only("holdout") if scores.are_of_global else scores
    epsilon, example_epsilon = state.privacy.epsilons()
    return FinalScores(
        round=checkpoint.round,
        sites=of_model.sites(),
        sites_by_score=of_model.partial_coverage(),
        test={**of_model.pooled("test")},
        holdout={**of_model.pooled("holdout")},
        epsilon=epsilon,
        example_epsilon=example_epsilon,
    )
