"""All that the coordinator must remember between rounds: the content of run.json."""

from typing import Any, NamedTuple

from pydantic import BaseModel

from fedstride.common.accounting import Ledger
from fedstride.common.blobs import Blob
from fedstride.coordinator.history import Line, SiteLine, SiteLines
from fedstride.proto import federation_pb2 as pb

RECENT_CHECKPOINTS = 5


class Checkpoint(BaseModel):
    round: int
    """The round that produced it; 0 for the initial weights."""
    blob: Blob
    served: Blob | None = None
    """The model, where that is not the global itself, but an average or the point behind it."""
    merit: tuple[float, ...] | None = None
    condemned: str = ""
    """Why the run stopped, if this global had diverged or begun to."""

    @property
    def model(self) -> Blob:
        return self.served or self.blob


class Anchor(BaseModel):
    round: int
    """The round that started from it."""
    blob: Blob
    residual: Blob | None = None
    memory: Blob | None = None
    """These two are the worker's own; only their names are kept here."""

    @classmethod
    def after(cls, update: pb.Update, start: Blob) -> "Anchor":
        residual, memory = Blob.if_named(update.residual), Blob.if_named(update.memory)
        return cls(round=update.ticket.round, blob=start, residual=residual, memory=memory)

    def to_proto(self) -> pb.Anchor:
        residual, memory = (b.to_proto() if b else None for b in (self.residual, self.memory))
        return pb.Anchor(
            round=self.round, blob=self.blob.to_proto(), residual=residual, memory=memory
        )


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
    ledger: Ledger = Ledger()
    """What a simulated site has spent. A real one keeps its own."""


class Carried(NamedTuple):
    """What one round leaves for the coordinator's next, besides the global."""

    residual: Blob | None
    kept: dict[str, Blob]
    numbers: dict[str, float]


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
    kept: dict[str, Blob] = {}
    numbers: dict[str, float] = {}
    """With `kept`, the algorithm's state."""
    ledger: Ledger = Ledger()
    """The privacy spent, in abandoned rounds too."""
    release: Blob | None = None
    """The next round's noised mean, once it has been drawn."""
    survivors: list[str] = []
    """Who is in that release, or in a secure sum that has begun to be opened."""
    members: dict[str, Member] = {}
    first_losses: dict[str, float] = {}
    """The untrained model's losses, against which divergence is judged."""
    unscored: Line | None = None
    """The last round's line, while it waits for the sites' test scores."""
    unscored_sites: dict[str, SiteLine] = {}
    metrics_size: int = 0
    metrics_tail: list[Line] = []
    """metrics.jsonl is its first `metrics_size` bytes and then these, whatever a crash left."""
    site_metrics_size: int = 0
    site_metrics_tail: list[SiteLines] = []
    """Likewise for sites.jsonl."""
    dismissed: list[str] = []
    """Who knows that the job is done."""

    @property
    def head(self) -> Checkpoint:
        return self.checkpoints[-1]

    @property
    def best(self) -> Checkpoint:
        return max(reversed(self.sound_checkpoints()), key=lambda each: each.merit or ())

    @property
    def carried(self) -> Carried:
        return Carried(self.residual, self.kept, self.numbers)

    def sound_checkpoints(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self.checkpoints if not checkpoint.condemned]

    def offered(self) -> list[Blob]:
        """What workers may download."""
        shared = [self.kept["shared"]] if "shared" in self.kept else []
        differences = [step.difference for step in self.steps]
        return [self.head.blob, self.head.model, self.frozen, *shared, *differences]

    def blobs(self) -> list[Blob]:
        models = [blob for each in self.checkpoints for blob in (each.blob, each.served)]
        return list(
            filter(
                None, [*self.offered(), *models, *self.kept.values(), self.residual, self.release]
            )
        )

    def held_for_sites(self, *, anchors: bool) -> list[Blob]:
        """What workers keep on their own disks, and so what a simulator must keep for them."""
        held = filter(None, (member.anchor for member in self.members.values()))
        carried = ((each.blob if anchors else None, each.residual, each.memory) for each in held)
        return [blob for blobs in carried for blob in blobs if blob]

    def add(self, checkpoint: Checkpoint, step: Step | None, carried: Carried) -> None:
        self.residual, self.kept, self.numbers = carried
        self.release, self.survivors = None, []
        self.steps = [*self.steps, step] if step else []
        while self.steps and sum(s.difference.size for s in self.steps) >= checkpoint.blob.size:
            del self.steps[0]
        best, oldest = self.best, checkpoint.round - RECENT_CHECKPOINTS + 1
        kept = [each for each in self.checkpoints if each is best or each.round >= oldest]
        self.checkpoints = [*kept, checkpoint]

    def record(self, *, is_comparable: bool) -> None:
        """Give the current global the lines that were waiting."""
        line = self.unscored
        assert line and line.round == self.head.round
        self.head.merit = line.merit() if is_comparable else None
        self.metrics_tail.append(line)
        self.site_metrics_tail.append(SiteLines(round=line.round, sites=self.unscored_sites))
        self.unscored, self.unscored_sites = None, {}
