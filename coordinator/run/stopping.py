"""Ranks checkpoints by the job's metric, and says when [stop] ends the run. No I/O."""

import math
from typing import NamedTuple

from fedstride.common.errors import Halted
from fedstride.common.job.schema import Job
from fedstride.coordinator.run.scores import TRAIN_LOSS, Scores, mean
from fedstride.coordinator.run.state import Checkpoint, Plateau, RunState

_USUAL = [("accuracy", 1), ("loss", -1)]


class Metric(NamedTuple):
    key: str
    sign: int
    """1 if higher is better, and -1 if lower is."""

    def gain(self, new: Scores, old: Scores) -> float:
        """How much better `new` is, on the sites that scored both. NaN if there are none."""
        ours, theirs = new.beside(old, self.key)
        if not ours and self.key == TRAIN_LOSS:  # no site can be asked for a past round's
            return self.sign * (new.value(self.key) - old.value(self.key))
        return self.sign * (mean(ours) - mean(theirs))


class EarlyStop(NamedTuple):
    reason: str
    result: Checkpoint
    rests_on: list[Checkpoint]
    """It holds only once every site has scored these."""


class Ranking:
    def __init__(self, job: Job, state: RunState, *, expects_tests: bool) -> None:
        self._rule, self._workers, self._expects_tests = job.stop, job.workers, expects_tests
        self._state, self._model, self._metrics = state, state.model, state.metrics

    def leading(self) -> list[Metric]:
        """The job's metric or, if it names none, accuracy and then loss."""
        rule, known = self._rule, {key.lower(): key for key in self._metrics.reported}
        names = [(rule.metric.lower(), rule.sign)] if rule.is_named else _USUAL
        for source in ("holdout", "test"):
            keys = [(known.get(f"{source}/{name}"), sign) for name, sign in names]
            if found := [Metric(key, sign) for key, sign in keys if key]:
                return found
        name, sign = names[-1]
        is_wanted = name == "train_loss" or (name == "loss" and not self._awaits_tests())
        return [Metric(TRAIN_LOSS, sign)] if is_wanted and TRAIN_LOSS in known else []

    def see(self, checkpoint: Checkpoint) -> None:
        """Take in a checkpoint's new scores."""
        metrics = self._metrics
        metrics.reported = sorted({*metrics.reported, *checkpoint.scores.columns})
        if not checkpoint.round:
            metrics.untrained = checkpoint.scores
        leading = self.leading()
        if self._rule.target is not None and checkpoint is self._model.head:
            metrics.train_losses |= checkpoint.scores.known(TRAIN_LOSS)
        if (ranked_by := f"{[*map(tuple, leading)]} {self._rule.min_change}") != metrics.ranked_by:
            self._model.checkpoints = self._model.kept()
            self._model.forget_ranks(lambda _: True)
            metrics.plateau, metrics.ranked_by = None, ranked_by
            for each in self._model.sound():
                self._rank(each, leading)
        else:
            self._rank(checkpoint, leading)

    def early_stop(self) -> EarlyStop | None:
        rule, head, plateau = self._rule, self._model.head, self._metrics.plateau
        if not (rule.is_set and plateau and (leading := self.leading())):
            return None
        [(key, sign)], best = leading, self._model.best_or_last()
        if key not in head.scores.columns:
            return None
        value, is_of_sites = head.scores.value(key), self.goes_by_sites()
        if key == TRAIN_LOSS and self._workers.are_sampled:
            value = self._train_loss_of_all()
        if rule.target is not None and sign * value >= sign * rule.target:
            reason = f"{rule.metric} is {value:.4g}, and the target was {rule.target:g}"
            return EarlyStop(reason, head, [head] if is_of_sites else [])
        if rule.patience and head.round - plateau.round >= rule.patience:
            reason = f"{rule.metric} has not improved since round {plateau.round}"
            return EarlyStop(reason, best, [best, head] if is_of_sites else [])
        return None

    def goes_by_sites(self) -> bool:
        return any(metric.key.startswith("test/") for metric in self.leading())

    def require_metric(self, *, is_over: bool) -> None:
        """Raise if the task lacks the job's metric. That shows only once it has given scores."""
        if not self._rule.is_named or self.leading() or (self._awaits_tests() and not is_over):
            return
        reported = self._metrics.reported
        names = {key.partition("/")[2] for key in reported if key.startswith(("holdout", "test"))}
        if TRAIN_LOSS in reported:
            names |= {"loss", "train_loss"}
        if not names:
            raise Halted(
                "[stop] has no score to go by, since no site reports a loss or a test score",
                "Report one, or remove [stop], and run the same command.",
            )
        raise Halted(
            f"stop.metric is {self._rule.metric}, which the task does not report",
            f"It reports: {', '.join(sorted(names))}. Set one, and run the same command.",
        )

    def _train_loss_of_all(self) -> float:
        """The mean of every site's latest; NaN until each has trained."""
        sites, losses = self._state.members.sites, self._metrics.train_losses
        if self._has_unheard_sites():
            return math.nan
        return mean({name: loss for name, loss in losses.items() if name in sites})

    def _awaits_tests(self) -> bool:
        """Whether a site that has not been chosen yet may bring the first test scores."""
        has_tests = any(key.startswith("test/") for key in self._metrics.reported)
        return self._expects_tests and self._has_unheard_sites() and not has_tests

    def _has_unheard_sites(self) -> bool:
        return any(member.examples is None for member in self._state.members.sites.values())

    def _rank(self, checkpoint: Checkpoint, leading: list[Metric]) -> None:
        """Update the best checkpoint, the best that all sites have scored, and the plateau."""
        model, scores, plateau = self._model, checkpoint.scores, self._metrics.plateau
        if not (checkpoint.round and leading and math.isfinite(scores.value(leading[0].key))):
            return
        entry, earlier = self._as_scored(checkpoint), model.best
        is_confirmed = entry.scores.are_complete and self.goes_by_sites()
        if is_confirmed and _beats(entry, model.confirmed, leading):
            model.confirmed = entry
        if _beats(entry, model.best, leading):
            model.best = entry
        assert model.best
        if model.best.scores.are_complete and model.confirmed:
            model.best = model.confirmed
        metric, least, best = leading[0], self._rule.min_change, model.best
        if earlier and not least and metric.gain(best.scores, earlier.scores) > 0:
            self._metrics.plateau = Plateau(round=best.round, scores=best.scores)
        elif (
            not plateau
            or plateau.round == checkpoint.round
            or (plateau.round < checkpoint.round and metric.gain(scores, plateau.scores) > least)
        ):
            self._metrics.plateau = Plateau(round=checkpoint.round, scores=scores)

    def _as_scored(self, checkpoint: Checkpoint) -> Checkpoint:
        """A copy whose model is the global, if that is what the leading score is of."""
        if not (checkpoint.scores.are_of_global and self.goes_by_sites()):
            return checkpoint.model_copy()
        scores = checkpoint.scores.only("test", "probe", "train")
        scores.are_complete = len(scores.sites()) >= len(self._state.members.sites)
        return checkpoint.model_copy(update={"served": None, "scores": scores})


def _beats(new: Checkpoint, old: Checkpoint | None, leading: list[Metric]) -> bool:
    """Whether `new` is better by the first metric that differs. Of two alike, the later wins."""
    if not old:
        return True
    for metric in leading:
        if gain := metric.gain(new.scores, old.scores):
            return gain > 0
    return new.round >= old.round
