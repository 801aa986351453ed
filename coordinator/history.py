"""What is recorded of each round: its lines in metrics.jsonl and sites.jsonl."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from fedstride.common.errors import FedstrideError

Kind = TypeVar("Kind", bound=BaseModel)

Key = tuple[str, str]
"""Where a score comes from, and its name: ("test", "accuracy")."""


class SiteLine(BaseModel):
    """A site may have only trained in a round, or only scored the global that it produced."""

    examples: int | None = None
    seconds: float | None = None
    """From its assignment to its answer."""
    train_loss: float | None = None
    test_examples: int | None = None
    test: dict[str, float | None] = {}


class SiteLines(BaseModel):
    """One line of sites.jsonl."""

    round: int
    sites: dict[str, SiteLine]


class Line(BaseModel):
    """One line of metrics.jsonl. A score that is not finite is written as null."""

    round: int
    seconds: float
    workers: list[str]
    rejected: dict[str, str]
    missing: list[str]
    bytes_up: int
    bytes_down: int
    train_loss: float | None
    test: dict[str, float | None] = {}
    holdout: dict[str, float | None] = {}
    epsilon: float | None = None
    """Spent so far, under differential privacy."""

    def summary(self) -> str:
        scores = {"train loss": self.train_loss}
        scores |= {f"test {name}": value for name, value in self.test.items()}
        scores |= {f"holdout {name}": value for name, value in self.holdout.items()}
        scores["epsilon"] = self.epsilon
        shown = [f"{name} {value:.4g}" for name, value in scores.items() if value is not None]
        return ", ".join([*shown[:7], f"{len(self.workers)} updates", f"{self.seconds:.2f} s"])

    def scores(self) -> dict[Key, float]:
        """Those that are finite."""
        found = {("holdout", name): value for name, value in self.holdout.items()}
        found |= {("test", name): value for name, value in self.test.items()}
        found |= {("train", "loss"): self.train_loss, ("privacy", "epsilon"): self.epsilon}
        return {key: x for key, x in found.items() if x is not None and math.isfinite(x)}

    def outcomes(self) -> dict[str, list[str]]:
        return {"counted": self.workers, "rejected": [*self.rejected], "missing": self.missing}

    def figures(self) -> dict[str, object]:
        """For logs, with counts in place of lists that may hold thousands of names."""
        counts = {outcome: len(names) for outcome, names in self.outcomes().items()}
        return self.model_dump(exclude={"workers", *counts}, exclude_defaults=True) | counts

    def merit(self) -> tuple[float, ...] | None:
        """Higher is better: accuracy then loss, on the holdout data or else at the sites."""
        scores = self.holdout or self.test
        loss, accuracy = scores.get("loss", self.train_loss), scores.get("accuracy")
        merit = None if loss is None else (accuracy or 0.0, -loss)
        return merit if merit and all(map(math.isfinite, merit)) else None


def read_lines(path: Path, kind: type[Kind]) -> Iterator[Kind]:
    """Whole lines only, since the coordinator may be writing the last."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                if text.endswith(b"\n"):
                    yield kind.model_validate_json(text)
            except ValidationError:
                raise FedstrideError(f"Line {number} of {path} is damaged.") from None
