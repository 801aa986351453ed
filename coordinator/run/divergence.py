"""Tells a model that is ruined from one that is merely noisy. No I/O."""

import math
import statistics
from collections.abc import Iterable, Sequence

from fedstride.coordinator.run.scores import (
    HOLDOUT_LOSS,
    PROBE_LOSS,
    TEST_LOSS,
    TRAIN_LOSS,
    Scores,
    mean,
)
from fedstride.coordinator.run.state import Checkpoint, MetricState
from fedstride.coordinator.run.stopping import Metric

DIVERGED = 1000
"""Times the untrained loss, taken as at least 1, at which training stops."""
UNPUBLISHABLE = 10
"""The same, above which a model is never published."""
_LOSS_MARGIN, _SCORE_MARGIN = 0.5, 0.2  # of the earlier value
_FEW_ERRORS = 0.02
_KINDS = {
    HOLDOUT_LOSS: "holdout",
    TEST_LOSS: "test",
    PROBE_LOSS: "training",
    TRAIN_LOSS: "training",
}


class Divergence:
    """Judges scores, so that no single site among three or more can cause or hide a failure."""

    def __init__(self, metrics: MetricState) -> None:
        self._metrics = metrics

    def calibrate(self, checkpoint: Checkpoint) -> None:
        """Note the untrained model's losses. The training loss may first be known later."""
        for key in (PROBE_LOSS,) if checkpoint.round else (HOLDOUT_LOSS, TEST_LOSS, PROBE_LOSS):
            losses = [loss for loss, _ in checkpoint.scores.columns.get(key, {}).values()]
            if finite := sorted(abs(loss) for loss in losses if math.isfinite(loss)):
                typical = finite[-2] if len(finite) > 2 else finite[-1]
                first_losses, kind = self._metrics.first_losses, _KINDS[key]
                is_final = checkpoint.scores.are_complete and not checkpoint.round
                if is_final or kind not in first_losses:
                    first_losses[kind] = typical

    def blow_up(self, scores: Scores, keys: Iterable[str], factor: int = DIVERGED) -> str | None:
        """Says which loss is over `factor` times the untrained one, at the median site."""
        for key in keys:
            first = self._metrics.first_losses.get(_KINDS[key])
            # A site whose loss has never been a number has nothing to score.
            scorable = self._metrics.untrained.known(PROBE_LOSS if key == TRAIN_LOSS else key)
            losses = [
                math.inf if math.isnan(loss) else loss
                for site, (loss, _) in scores.columns.get(key, {}).items()
                if site in scorable or not math.isnan(loss)
            ]
            if first is None or not losses:
                continue
            if (loss := statistics.median_low(losses)) / factor > max(first, 1.0):
                now = f"{loss:.3g}" if math.isfinite(loss) else "no longer finite"
                return f"the {_KINDS[key]} loss started at {first:.3g} and is {now}"
        return None

    def out_of_bounds(self, checkpoint: Checkpoint) -> str | None:
        """Why the checkpoint cannot be published, whatever the others are like."""
        scores = checkpoint.scores
        if keys := _own_losses(scores):
            return self.blow_up(scores, keys, UNPUBLISHABLE)
        return checkpoint.doubt or self.blow_up(scores, [TRAIN_LOSS], UNPUBLISHABLE)

    def regress(self, new: Scores, old: Checkpoint, leading: Sequence[Metric]) -> str | None:
        """Says by which score `new` is far worse than an earlier checkpoint.

        A loss also grows when a sound model becomes too sure of itself. So it is overruled by a
        leading score, such as accuracy, that has held up. It is overruled too by a loss on other
        data that has fallen.
        """
        losses = [Metric(key, -1) for key in _own_losses(new) if key in old.scores.columns]
        others = [each for each in leading[:1] if each.key not in _KINDS]
        if losses and any(self._holds_up(metric, new, old.scores) for metric in others):
            return None
        if any(metric.gain(new, old.scores) > 0 for metric in losses):
            return None
        for metric in losses or others:
            margin = _LOSS_MARGIN if losses or metric.sign < 0 else _SCORE_MARGIN
            if self._is_far_worse(metric, new, old.scores, margin):
                now, before = map(mean, new.beside(old.scores, metric.key))
                name = f"{_KINDS[metric.key]} loss" if losses else metric.key.replace("/", " ", 1)
                then = f"after round {old.round}" if old.round else "before training"
                return f"the {name} is {now:.3g}, and was {before:.3g} {then}"
        return None

    def _is_far_worse(self, metric: Metric, new: Scores, old: Scores, margin: float) -> bool:
        """Whether it is worse by the margin, at half the sites too, and by half of all its gain."""
        ours, theirs = new.beside(old, metric.key)
        before = mean(theirs)
        gained = metric.sign * (before - self._metrics.untrained.value(metric.key))
        allowed = max(margin * abs(before), gained / 2 if gained > 0 else 0.0)
        worse = sum(
            metric.sign * (was - ours[site].value) > margin * abs(was)
            for site, (was, _) in theirs.items()
        )
        return 0 < allowed < metric.sign * (before - mean(ours)) and 2 * worse >= len(ours)

    def _holds_up(self, metric: Metric, new: Scores, old: Scores) -> bool:
        """Whether it is near its earlier value, and clear of an untrained model's."""
        now, before = map(mean, new.beside(old, metric.key))
        untrained = self._metrics.untrained.value(metric.key)
        clear = min(0.6, 2 * untrained) if metric.sign > 0 else untrained
        is_near = metric.sign * (before - now) <= _SCORE_MARGIN * abs(before)
        if metric.sign > 0 and before <= 1:  # where one class is rare, only the errors show it
            is_near = is_near and 1 - now <= 2 * (1 - before) + _FEW_ERRORS
        return is_near and metric.sign * (now - clear) >= 0


def _own_losses(scores: Scores) -> list[str]:
    """The keys of the losses that are of the model itself. A few batches are the last resort."""
    keys = [key for key in (HOLDOUT_LOSS, TEST_LOSS) if key in scores.columns]
    return [PROBE_LOSS] if not keys and PROBE_LOSS in scores.columns else keys
