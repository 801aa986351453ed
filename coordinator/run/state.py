"""All that the coordinator must remember between rounds: the content of run.json.

Each part has one owner. It knows its blobs, and what a rollback or a changed job does to it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from fedstride.common.privacy.accounting import Ledger
from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.run.metrics import FinalScores, History, Line, SiteLine
from fedstride.coordinator.run.scores import BySite, Scores
from fedstride.proto import federation_pb2 as pb

RECENT_CHECKPOINTS = 5


class Checkpoint(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    round: int
    """The round that produced it; 0 for the initial weights."""
    blob: Blob
    served: Blob | None = None
    """The model, where that is not the global itself, but an average or the point behind it."""
    scores: Scores = Scores()
    doubt: str = ""
    """Why its weights look ruined. That counts only if nothing can score it."""
    ruined: str = Field("", alias="condemned")
    """Why the run stopped, if this model is ruined."""

    @property
    def model(self) -> Blob:
        return self.served or self.blob


class Delta(BaseModel):
    """The compressed difference from one global to the next."""

    base: Blob
    difference: Blob
    bits: int

    def to_proto(self) -> pb.Delta:
        base, difference = self.base.to_proto(), self.difference.to_proto()
        return pb.Delta(base=base, difference=difference, bits=self.bits)


class ModelState(BaseModel):
    manifest: Blob
    frozen: Blob
    personal: Blob | None = None
    """The initial values of the personal tensors."""
    findings: Blob | None = None
    """What the description of the data found, on which the model may depend."""
    initial: Blob | None = None
    """The untrained model, from which each site trains alone for a baseline."""
    checkpoints: list[Checkpoint]
    """Oldest first. The last is the current global."""
    best: Checkpoint | None = None
    """Kept however old it is. Its model is the one that was scored."""
    confirmed: Checkpoint | None = None
    """The best that every site has scored, kept in case a later best is only a sample's luck."""
    steps: list[Delta] = []
    """Those that lead to the current global, as far back as they are smaller than it."""
    residual: Blob | None = None
    basis: str = ""
    """A digest of the code and the options by which the checkpoints were scored."""
    published: FinalScores | None = None
    published_after: int | None = None
    """Of model.safetensors: its scores, and how many rounds had finished when it was written."""

    @property
    def head(self) -> Checkpoint:
        return self.checkpoints[-1]

    def kept(self) -> list[Checkpoint]:
        """One for each round, oldest first."""
        by_round = {each.round: each for each in self._all()}
        return [by_round[number] for number in sorted(by_round)]

    def sound(self) -> list[Checkpoint]:
        """Those that are kept and not ruined."""
        return [checkpoint for checkpoint in self.kept() if not checkpoint.ruined]

    def best_or_last(self) -> Checkpoint:
        return self.best or self.sound()[-1]

    def add(self, checkpoint: Checkpoint, step: Delta | None, *, keep_untrained: bool) -> None:
        self.steps = [*self.steps, step] if step else []
        while self.steps and sum(s.difference.size for s in self.steps) >= checkpoint.blob.size:
            del self.steps[0]
        oldest = checkpoint.round - RECENT_CHECKPOINTS + 1
        self.checkpoints = [
            each
            for each in [*self.checkpoints, checkpoint]
            if each.round >= oldest or (keep_untrained and not each.round)
        ]

    def set_scores(self, checkpoint: Checkpoint, scores: Scores) -> None:
        for each in [checkpoint, *self._all()]:
            if (each.round, each.model) == (checkpoint.round, checkpoint.model):
                each.scores = scores

    def adopt_basis(self, basis: str) -> bool:
        """Say whether it has changed. If so, the sites must score any final model again."""
        has_changed, self.basis = self.basis not in ("", basis), basis
        for each in self._all() if has_changed else ():
            each.scores.are_complete, each.scores.final_for = False, None
        return has_changed

    def mark_ruined(self, number: int, reason: str) -> None:
        """Bar the models of this round and later ones from being published."""
        self.checkpoints = self.kept()
        for checkpoint in self.checkpoints:
            if checkpoint.round >= number and not checkpoint.ruined:
                checkpoint.ruined = reason
        self.forget_ranks(lambda each: each.round >= number)

    def forget_ranks(self, is_gone: Callable[[Checkpoint], bool]) -> None:
        if self.best and is_gone(self.best):
            self.best = None
        if self.confirmed and is_gone(self.confirmed):
            self.confirmed = None

    def _all(self) -> list[Checkpoint]:
        return [each for each in (self.confirmed, self.best, *self.checkpoints) if each]

    def staleness(self) -> str:
        """A warning if model.safetensors is older than the run, or else empty."""
        if not self.published or self.published_after == self.head.round:
            return ""
        return (
            f"model.safetensors is of round {self.published.round}, and so older than the run, "
            f"which has finished round {self.head.round}. `fedstride export last` gives that one."
        )

    def blobs(self) -> Iterator[Blob | None]:
        yield from (self.frozen, self.personal, self.findings, self.initial, self.residual)
        yield from (step.difference for step in self.steps)
        for checkpoint in self._all():
            yield from (checkpoint.blob, checkpoint.served)

    def roll_back(self, target: Checkpoint) -> None:
        self.checkpoints = [*(each for each in self.kept() if each.round < target.round), target]
        self.forget_ranks(lambda each: each.round > target.round)
        self.steps, self.residual = [], None


class AlgorithmState(BaseModel):
    kept: dict[str, Blob] = {}
    numbers: dict[str, float] = {}
    arrays: Blob | None = None
    kept_arrays: Blob | None = None

    def blobs(self) -> Iterator[Blob | None]:
        yield from (*self.kept.values(), self.arrays, self.kept_arrays)


class PrivacyState(BaseModel):
    ledger: Ledger = Ledger()
    """What has been spent per site, in abandoned rounds too."""
    site_epsilon: float | None = None
    example_epsilon: float | None = None
    """What that comes to, and the most that any site has spent per example."""
    release: Blob | None = None
    """The next round's noised mean, once it has been drawn."""
    survivors: list[str] = []
    """Who is in that release, or in a secure sum that has begun to be opened."""

    def blobs(self) -> Iterator[Blob | None]:
        yield self.release

    def epsilons(self) -> tuple[float | None, float | None]:
        """What has been spent under the job's one kind of privacy, or else under each."""
        if self.site_epsilon is None:
            return self.example_epsilon, None
        return self.site_epsilon, self.example_epsilon

    def close_round(self) -> None:
        """Forget the round under way. A rollback does only this, since it refunds nothing."""
        self.release, self.survivors = None, []


class Anchor(BaseModel):
    """A site's last round that counted."""

    round: int
    blob: Blob
    """The global that the round started from."""
    state: dict[str, Blob] = {}
    """What the site has carried since. It stays on the site's disk; only its name is here."""

    @classmethod
    def after(cls, update: pb.Update, start: Blob) -> Anchor:
        state = {name: Blob.from_proto(blob) for name, blob in sorted(update.state.items())}
        state.pop("personal", None)  # which outlasts a rollback, so its Member keeps it
        return cls(round=update.round_id.round, blob=start, state=state)

    def to_proto(self) -> pb.Anchor:
        state = {name: blob.to_proto() for name, blob in self.state.items()}
        return pb.Anchor(round=self.round, blob=self.blob.to_proto(), state=state)


class Member(BaseModel):
    index: int
    anchor: Anchor | None = None
    examples: int | None = None
    ledger: Ledger = Ledger()
    """What a simulated site has spent. A real one keeps its own."""
    was_asked: bool = False
    """Whether a round has asked it for an update."""
    personal: dict[int, Blob] = {}
    """Names its personal tensors after each round that a kept checkpoint needs."""

    def count(self, update: pb.Update, start: Blob, number: int) -> None:
        """Take in an update that counts in round `number`."""
        self.examples, self.anchor = update.examples, Anchor.after(update, start)
        if "personal" in update.state:
            self.personal[number] = Blob.from_proto(update.state["personal"])

    def personal_after(self, number: int) -> Blob | None:
        return self.personal.get(self._last_trained(number))

    def keep_personal(self, checkpoints: Iterable[Checkpoint]) -> None:
        needed = {self._last_trained(each.round) for each in checkpoints}
        self.personal = {number: x for number, x in self.personal.items() if number in needed}

    def _last_trained(self, until: int) -> int:
        return max((number for number in self.personal if number <= until), default=0)


class MemberState(BaseModel):
    sites: dict[str, Member] = {}
    awaited: int = 0
    """The workers.count that the run last waited for."""
    dismissed: list[str] = []
    """Who knows that the job is done."""
    declined: list[str] = []
    """Those that gave the job up before they had joined."""
    audit: dict[str, str] = {}
    """The last hash that each site gave of its audit log."""

    def follow(self, members: Mapping[str, int]) -> list[Member]:
        """Take these as the members, by name and index. Returns those that are gone."""
        for name, index in members.items():
            if name not in self.sites:
                self.sites[name] = Member(index=index)
        return [self.sites.pop(name) for name in self.sites.keys() - members.keys()]

    def never_counted(self) -> list[str]:
        """Those that were asked, and of whose data the model has seen nothing."""
        asked = {*self.declined, *(name for name, each in self.sites.items() if each.was_asked)}
        return sorted(asked - {name for name, x in self.sites.items() if x.examples is not None})

    def anchors(self) -> Iterator[Anchor]:
        return filter(None, (member.anchor for member in self.sites.values()))

    def blobs(self, *, anchored: bool) -> Iterator[Blob]:
        for anchor in self.anchors():
            if anchored:
                yield anchor.blob
            yield from anchor.state.values()
        for member in self.sites.values():
            yield from member.personal.values()

    def roll_back(self, kept: list[Checkpoint]) -> None:
        self.dismissed = []
        for member in self.sites.values():
            member.anchor = None
            member.keep_personal(kept)


class Turn(BaseModel):
    """A site's assignment in asynchronous rounds, as it was told."""

    text: str
    """In hexadecimal."""

    @classmethod
    def of(cls, assignment: pb.Assignment) -> Turn:
        return cls(text=assignment.SerializeToString().hex())

    @cached_property
    def assignment(self) -> pb.Assignment:
        return pb.Assignment.FromString(bytes.fromhex(self.text))

    @property
    def round(self) -> int:
        return self.assignment.round_id.round

    @property
    def recipe(self) -> str:
        return self.assignment.round_id.recipe

    @property
    def start(self) -> Blob:
        return Blob.from_proto(self.assignment.start)

    @property
    def arrays(self) -> Blob | None:
        return Blob.if_named(self.assignment.arrays)


class Held(BaseModel):
    """An update in the buffer."""

    site: str
    turn: Turn
    report: str
    """In hexadecimal."""
    blob: Blob

    @classmethod
    def of(cls, site: str, turn: Turn, update: pb.Update, blob: Blob) -> Held:
        return cls(site=site, turn=turn, report=update.SerializeToString().hex(), blob=blob)

    @property
    def update(self) -> pb.Update:
        return pb.Update.FromString(bytes.fromhex(self.report))


class BufferState(BaseModel):
    turns: dict[str, Turn] = {}
    held: list[Held] = []

    def blobs(self) -> Iterator[Blob | None]:
        for turn in self.turns.values():
            yield from (turn.start, turn.arrays)
        for each in self.held:
            yield from (each.turn.start, each.blob)


class CodeState(BaseModel):
    """The job's task, and any other code that has had a part in the run."""

    name: str = ""
    digest: str = ""
    algorithm: str = ""
    source: Blob | None = None
    """Its files, for the sites whose owners approve each job."""
    earlier: dict[int, str] = {}
    """The digest of each earlier version, by the last round that it trained."""
    adapted: dict[str, str] = {}
    """The digest of each site's task that differed."""
    unchecked: list[str] = []
    """The sites that gave none: scripts, and workers of the first version."""

    def note_site(self, name: str, digest: str | None) -> None:
        if digest:
            self.adapted[name] = digest
        elif digest is not None and name not in self.unchecked:
            self.unchecked = sorted([*self.unchecked, name])

    def blobs(self) -> Iterator[Blob | None]:
        yield self.source

    def roll_back(self, number: int) -> None:
        by_last = sorted(self.earlier.items(), reverse=True)
        self.earlier = {min(last, number): digest for last, digest in by_last if number}


class OwnModel(BaseModel):
    """Names a model that a site has trained by itself, and that stays on its disk."""

    blob: Blob
    personal: Blob | None = None
    shared: Blob | None = None
    """The coordinator's copy, if the site sent one for the cross-site table."""


class OwnModels(BaseModel):
    by_site: dict[str, OwnModel]
    absent: list[str] = []
    """The sites that were away, and are asked again when the job is run again."""
    scores: Scores = Scores()


class OwnState(BaseModel):
    """What the sites made by themselves, beside the result of this round, under this recipe."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    round: int = 0
    model: Blob | None = None
    recipe: str = ""
    models: dict[str, OwnModels] = {}
    """By kind: "alone" or "finetuned"."""
    cross_site: dict[str, dict[str, BySite]] = {}
    """By the model's site and then the data's, each score by name."""
    is_done: bool = False

    def is_of(self, result: Checkpoint) -> bool:
        return (self.round, self.model) == (result.round, result.model)

    def all(self) -> Iterator[OwnModel]:
        return (model for models in self.models.values() for model in models.by_site.values())

    def blobs(self) -> Iterator[Blob | None]:
        return (model.shared for model in self.all())


class Plateau(BaseModel):
    """The last round that gained more than stop.min_change."""

    round: int
    scores: Scores


class MetricState(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    untrained: Scores = Scores()
    first_losses: dict[str, float] = {}
    """The untrained model's loss at a typical site, against which divergence is judged."""
    lengths: dict[str, float] = {}
    longest_moves: dict[str, float] = {}
    """By the tensors' role: of the initial model, and of any update that counted."""
    reported: list[str] = []
    """The key of every score that the task has given."""
    ranked_by: str = ""
    """What `plateau` and the best checkpoint were chosen by."""
    plateau: Plateau | None = None
    train_losses: BySite = {}
    """Each site's latest, where a target goes by them."""
    unscored: Line | None = None
    """The last round's line, while it waits for the sites' test scores."""
    unscored_sites: dict[str, SiteLine] = {}
    history: History = History()

    def roll_back(self, number: int) -> None:
        self.ranked_by, self.longest_moves, self.train_losses = "", {}, {}
        if self.unscored and self.unscored.round > number:
            self.unscored, self.unscored_sites = None, {}


class RunState(BaseModel):
    run: str
    lineage: int = 0
    job: dict[str, Any]
    """As it was in the last round that was trained, but for `rounds` and `stop`."""
    model: ModelState
    algorithm: AlgorithmState = AlgorithmState()
    privacy: PrivacyState = PrivacyState()
    members: MemberState = MemberState()
    metrics: MetricState = MetricState()
    own: OwnState = OwnState()
    code: CodeState = CodeState()
    buffer: BufferState = BufferState()

    @property
    def round(self) -> int:
        """How many rounds have finished."""
        return self.model.head.round

    def blobs(self) -> list[Blob]:
        parts = self.model, self.algorithm, self.privacy, self.own, self.code, self.buffer
        return [blob for part in parts for blob in part.blobs() if blob]

    def site_blobs(self, *, anchored: bool) -> list[Blob]:
        """What workers keep on their own disks, and so what a simulator must keep for them."""
        own = (blob for model in self.own.all() for blob in (model.blob, model.personal) if blob)
        return [*self.members.blobs(anchored=anchored), *own]

    def reset_algorithm(self) -> None:
        """Reset it here and at the sites, since the coordinator's state may be a sum of theirs."""
        self.algorithm = AlgorithmState()
        for anchor in self.members.anchors():
            anchor.state.pop("memory", None)

    def roll_back(self, target: Checkpoint) -> None:
        self.lineage += 1
        self.model.roll_back(target)
        self.algorithm = AlgorithmState()
        self.privacy.close_round()
        self.members.roll_back(self.model.kept())
        self.own, self.buffer = OwnState(), BufferState()
        self.code.roll_back(target.round)
        self.metrics.roll_back(target.round)
