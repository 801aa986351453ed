"""All that the coordinator must remember between rounds: the content of run.json."""

import math
from typing import Any

from pydantic import BaseModel

from fedstride.common.blobs import Blob

RECENT_CHECKPOINTS = 5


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

    def to_json(self) -> str:
        return self.model_dump_json(exclude_defaults=True) + "\n"

    def summary(self) -> str:
        scores = {"train loss": self.train_loss}
        scores |= {f"test {name}": value for name, value in self.test.items()}
        scores |= {f"holdout {name}": value for name, value in self.holdout.items()}
        shown = [f"{name} {value:.4g}" for name, value in scores.items() if value is not None]
        return ", ".join([*shown[:7], f"{len(self.workers)} updates", f"{self.seconds:.2f} s"])

    def merit(self) -> tuple[float, ...] | None:
        """Higher is better: accuracy then loss, on the holdout data or else at the sites."""
        scores = self.holdout or self.test
        loss, accuracy = scores.get("loss", self.train_loss), scores.get("accuracy")
        merit = None if loss is None else (accuracy or 0.0, -loss)
        return merit if merit and all(map(math.isfinite, merit)) else None


class Checkpoint(BaseModel):
    round: int
    """The round that produced it; 0 for the initial weights."""
    blob: Blob
    merit: tuple[float, ...] | None = None


class Anchor(BaseModel):
    round: int
    """The round that started from it."""
    blob: Blob


class Member(BaseModel):
    index: int
    anchor: Anchor | None = None
    examples: int | None = None


class Progress(BaseModel):
    run: str
    lineage: int = 0
    job: dict[str, Any]
    frozen: Blob
    checkpoints: list[Checkpoint]
    """Oldest first. The last is the current global."""
    members: dict[str, Member] = {}
    first_losses: dict[str, float] = {}
    """The untrained model's losses, against which divergence is judged."""
    unscored: Line | None = None
    """The last round's line, while it waits for the sites' test scores."""
    metrics_size: int = 0
    metrics_tail: str = ""
    """metrics.jsonl is its first `metrics_size` bytes and then this, whatever a crash left."""
    dismissed: list[str] = []
    """Who knows that the job is done."""

    @property
    def head(self) -> Checkpoint:
        return self.checkpoints[-1]

    @property
    def best(self) -> Checkpoint:
        return max(reversed(self.checkpoints), key=lambda checkpoint: checkpoint.merit or ())

    def add(self, checkpoint: Checkpoint) -> None:
        best = self.best
        self.checkpoints.append(checkpoint)
        older, recent = (
            self.checkpoints[:-RECENT_CHECKPOINTS],
            self.checkpoints[-RECENT_CHECKPOINTS:],
        )
        self.checkpoints = [best] * (best in older) + recent

    def record(self, line: Line) -> None:
        """Give the current global its line."""
        assert line.round == self.head.round
        self.head.merit = line.merit()
        self.metrics_tail += line.to_json()
        self.unscored = None
