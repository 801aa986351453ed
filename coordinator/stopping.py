"""Ends a run early, at a target or on a plateau."""

import math
import re

from fedstride.common.errors import Halted
from fedstride.common.job import Stop
from fedstride.coordinator.history import Line

LOWER_IS_BETTER = re.compile(r"loss|err|perplexity|(^|[^a-z])(r?mse|mae|mape|nll|[wc]er)\b")


class Stopping:
    def __init__(self, rule: Stop, sites_evaluate: bool) -> None:
        self.reason = ""
        """Why the run should stop at the last round seen, if it should."""
        self._offered: list[str] = []
        self._sites_evaluate = sites_evaluate
        self._rule, self._best, self._best_round = rule, -math.inf, 0
        is_lower = LOWER_IS_BETTER.search(rule.metric.lower())
        self._sign = -1 if rule.better == "lower" or (is_lower and not rule.better) else 1

    def check_metric(self) -> None:
        """Which scores a task gives is known only once it has given some."""
        if self._offered and self._rule.metric.lower() not in self._offered:
            raise Halted(
                f"stop.metric is {self._rule.metric}, which the task does not report",
                f"It reports: {', '.join(self._offered)}. Set one, and run the same command.",
            )

    def see(self, line: Line) -> None:
        if not self._rule.is_set:
            return
        rule, self.reason = self._rule, ""
        scores = {name.lower(): value for name, value in (line.test | line.holdout).items()}
        if scores or not self._sites_evaluate:  # or else no chosen site had test data
            scores = {"loss": line.train_loss, "train_loss": line.train_loss} | scores
            self._offered = sorted({*self._offered, *scores})
        if (value := scores.get(rule.metric.lower())) is None:
            return
        if self._sign * value > self._best + rule.min_change:
            self._best, self._best_round = self._sign * value, line.round
        if rule.target is not None and self._sign * value >= self._sign * rule.target:
            self.reason = f"{rule.metric} is {value:.4g}, and the target was {rule.target:g}"
        elif rule.patience and line.round - self._best_round >= rule.patience:
            self.reason = f"{rule.metric} has not improved since round {self._best_round}"
