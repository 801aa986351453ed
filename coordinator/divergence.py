"""Tells a run that has blown up from one that is merely noisy."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping

from fedstride.common.accounting import SPENT
from fedstride.coordinator.progress import Checkpoint
from fedstride.proto import federation_pb2 as pb

FACTOR = 1000
SUSPECT_FACTOR = 10  # once a run has stopped, doubt costs nothing


class Diverged(Exception):
    """Says which loss blew up."""


class Watch:
    """Compares each kind of loss with the untrained model's, which it keeps in `first_losses`.

    No single site among three or more can raise the alarm, or lift the bar out of reach.
    """

    def __init__(self, first_losses: dict[str, float]) -> None:
        self._first = first_losses

    def check_holdout(self, scores: Mapping[str, float], *, is_untrained: bool = False) -> None:
        losses = [scores["loss"]] if "loss" in scores else []
        if is_untrained:
            self._calibrate("holdout", losses)
        elif alarm := self._alarm("holdout", losses):
            raise Diverged(alarm)

    def check_sites(self, updates: Collection[pb.Update], *, is_untrained: bool) -> None:
        trained = [update for update in updates if update.examples]
        self._calibrate("training", (update.first_loss for update in trained))
        if is_untrained:
            self._calibrate("test", (each.test["loss"] for each in updates if "loss" in each.test))
        training = self._alarm("training", (update.train_loss for update in trained))
        if alarm := self._test_alarm(updates) or training:
            raise Diverged(alarm)

    def condemn(
        self, checkpoints: list[Checkpoint], reports: Collection[pb.Update], reason: str
    ) -> None:
        """Mark the newest checkpoints that had diverged or begun to. The oldest always stands."""
        for checkpoint in reversed(checkpoints[1:]):
            blew_up = checkpoint is checkpoints[-1] and self._condemns_start(reports)
            if not (blew_up or self._is_suspect(checkpoint)):
                break
            checkpoint.condemned = reason

    def _condemns_start(self, updates: Collection[pb.Update]) -> bool:
        """Whether the global that these updates started from had blown up already."""
        first_losses = (update.first_loss for update in updates if update.examples)
        return bool(self._test_alarm(updates) or self._alarm("training", first_losses))

    def _is_suspect(self, checkpoint: Checkpoint) -> bool:
        """Whether it was on its way to blowing up, by the loss that it was recorded with."""
        bar = SUSPECT_FACTOR * max([1.0, *self._first.values()])
        return checkpoint.merit is not None and -checkpoint.merit[-1] > bar

    def _test_alarm(self, updates: Collection[pb.Update]) -> str | None:
        return self._alarm("test", (update.test.get("loss", 0.0) for update in updates))

    def _calibrate(self, kind: str, losses: Iterable[float]) -> None:
        if finite := sorted(abs(loss) for loss in losses if math.isfinite(loss)):
            self._first.setdefault(kind, finite[-2] if len(finite) > 2 else finite[-1])

    def _alarm(self, kind: str, losses: Iterable[float]) -> str | None:
        ranked = [math.inf if math.isnan(loss) else loss for loss in losses]
        if kind not in self._first or not ranked:
            return None
        loss, first = statistics.median_low(ranked), self._first[kind]
        if loss / FACTOR <= max(first, 1.0):
            return None
        now = f"{loss:.3g}" if math.isfinite(loss) else "no longer finite"
        return f"the {kind} loss started at {first:.3g} and is {now}"


def advice(reason: str, last_good: int, head: int) -> str:
    """What to do about a run that has halted."""
    if SPENT in reason:
        return "A spent budget does not come back, so only other sites can train it further."
    back = f"go back with `fedstride rollback {last_good}`, and " if last_good != head else ""
    return (
        "Check the sites' data, or lower local.lr or algorithm.momentum; "
        f"then {back}run the same command to go on."
    )
