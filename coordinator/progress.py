"""All that the coordinator must remember between rounds: the content of run.json."""

import math
from typing import Any

from pydantic import BaseModel

from fedstride.common.blobs import Blob
from fedstride.proto import federation_pb2 as pb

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
    condemned: str = ""
    """Why the run stopped, if this global had diverged or begun to."""


class Anchor(BaseModel):
    round: int
    """The round that started from it."""
    blob: Blob
    residual: Blob | None = None
    """The worker's own; only its name is kept here."""

    def to_proto(self) -> pb.Anchor:
        residual = self.residual.to_proto() if self.residual else None
        return pb.Anchor(round=self.round, blob=self.blob.to_proto(), residual=residual)


class Step(BaseModel):
    """The compressed difference from one global to the next."""

    base: Blob
    difference: Blob
    bits: int

    def to_proto(self) -> pb.Step:
        base, difference = self.base.to_proto(), self.difference.to_proto()
        return pb.Step(base=base, difference=difference, bits=self.bits)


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
    steps: list[Step] = []
    """Those that lead to the current global, as far back as they are smaller than it."""
    residual: Blob | None = None
    members: dict[str, Member] = {}
    first_losses: dict[str, float] = {}
    """The untrained model's losses, against which divergence is judged."""
    unscored: Line | None = None
    """The last round's line, while it waits for the sites' test scores."""
    metrics_size: int = 0
    metrics_tail: list[Line] = []
    """metrics.jsonl is its first `metrics_size` bytes and then these, whatever a crash left."""
    dismissed: list[str] = []
    """Who knows that the job is done."""

    @property
    def head(self) -> Checkpoint:
        return self.checkpoints[-1]

    @property
    def best(self) -> Checkpoint:
        return max(reversed(self.sound_checkpoints()), key=lambda each: each.merit or ())

    def sound_checkpoints(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self.checkpoints if not checkpoint.condemned]

    def offered(self) -> list[Blob]:
        """What workers may download."""
        return [self.head.blob, self.frozen, *(step.difference for step in self.steps)]

    def blobs(self) -> list[Blob]:
        kept = [*self.offered(), *(checkpoint.blob for checkpoint in self.checkpoints)]
        return [*kept, self.residual] if self.residual else kept

    def add(self, checkpoint: Checkpoint, step: Step | None, residual: Blob | None) -> None:
        self.steps, self.residual = [*self.steps, step] if step else [], residual
        while self.steps and sum(s.difference.size for s in self.steps) >= checkpoint.blob.size:
            del self.steps[0]
        best, oldest = self.best, checkpoint.round - RECENT_CHECKPOINTS + 1
        kept = [each for each in self.checkpoints if each is best or each.round >= oldest]
        self.checkpoints = [*kept, checkpoint]

    def record(self, line: Line) -> None:
        """Give the current global its line."""
        assert line.round == self.head.round
        # Where no chosen site had test data, a training loss must not compete with test losses.
        is_comparable = line.test or line.holdout or self.unscored is None
        self.head.merit = line.merit() if is_comparable else None
        self.metrics_tail.append(line)
        self.unscored = None
