"""What a run asks of each seated worker. No I/O."""

from typing import NamedTuple

from fedstride.common import limits
from fedstride.common.job.conflicts import (
    ANALYSIS,
    NAMED_SUMS,
    SITE_STATE,
    TALLIES,
    worker_features,
)
from fedstride.common.job.schema import Job
from fedstride.common.job.wire import to_table
from fedstride.common.storage.blobs import CHUNK, Blob
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.sums import NO_SUMS, Sums
from fedstride.coordinator.rounds.requests import Asked, OwnTraining, Request, Scoring
from fedstride.coordinator.rounds.round import Round
from fedstride.coordinator.run.scores import HOLDOUT_LOSS
from fedstride.coordinator.run.state import OwnModel, RunState
from fedstride.proto import federation_pb2 as pb


class Disclosure(NamedTuple):
    """What the job's privacy lets the coordinator learn from a site."""

    statistics: bool
    """Its size, losses, scores and the length of its move, which no noise covers."""
    update: bool
    """Its own tensors, as against their sum with others'."""
    epsilon: bool
    """What it has spent of a budget of its own."""


class Assignments:
    def __init__(
        self,
        job: Job,
        state: RunState,
        manifest: Manifest,
        update_size: int,
        *,
        has_tests: bool,
        sums: Sums = NO_SUMS,
        keeps_memory: bool = False,
        has_own_scores: bool = False,
        name: str = "",
        findings: bytes | None = None,
        sent: Job | None = None,
        is_fitted: bool = False,
    ) -> None:
        """`findings` is empty while the data is being described, and None if it never is.

        `sent` is the job without the task's default scores, which each site adds for itself.
        """
        self._job, self._state, self.manifest = job, state, manifest
        self._trains = job.rounds > 0 and not is_fitted
        self._keeps_anchors = not job.workers.are_sampled  # or there could be one for each site
        self.update_size, self.sums, self._sums = update_size, sums, sums.manifest.to_proto()
        uses = {NAMED_SUMS: sums.size, SITE_STATE: keeps_memory}
        self.worker_features = {name: "the algorithm" for name in uses if uses[name]}
        self.worker_features |= {TALLIES: "pooled_metrics()"} if has_own_scores else {}
        if findings is not None:
            self.worker_features |= dict.fromkeys((ANALYSIS, TALLIES), "the description")
        self.worker_features |= worker_features(job)
        privacy = job.privacy
        self.discloses = Disclosure(
            not privacy.is_differential, not privacy.secure_aggregation, bool(privacy.per_example)
        )
        self.sites_evaluate = has_tests and self.discloses.statistics
        self.sites_tally = self.sites_evaluate and bool(
            job.scores or has_own_scores or findings == b""
        )
        self.scores_apart = self.sites_tally and not self.discloses.update
        """Whether sites score in rounds of their own, and not before they train."""
        self._run_info = pb.RunInfo(
            run=state.run,
            recipe=to_table((sent or job).recipe()),
            manifest=manifest.to_proto(),
            frozen=state.model.frozen.to_proto(),
            lease_seconds=job.workers.lease,
            rounds=job.rounds,
            name=name,
            describes=findings is not None,
            findings=findings or b"",
        )
        if job.task and (code := state.code).digest:
            task = pb.Code(name=code.name, digest=code.digest, algorithm=code.algorithm)
            self._run_info.MergeFrom(pb.RunInfo(task=task, files=_named(code.source)))
        recipe = self._run_info.recipe.SerializeToString()
        rounds = str(job.rounds).encode()  # a schedule or a task may train by it
        digests = f"{state.code.digest}{state.code.algorithm}".encode()
        self.recipe_digest = Blob.of([recipe, sums.manifest.encoded, rounds, digests]).digest

    @property
    def sites_probe(self) -> bool:
        """Whether sites may have to judge a model by their training data."""
        has_holdout = HOLDOUT_LOSS in self._state.metrics.reported
        return self.discloses.statistics and self._trains and not has_holdout

    def run_info(self, name: str, index: int) -> pb.RunInfo:
        count = max(self._job.workers.count, index + 1)
        run_info = pb.RunInfo(site=pb.Site(name=name, index=index, count=count))
        run_info.MergeFrom(self._run_info)
        return run_info

    def round_id(self, round_: Round, name: str) -> pb.RoundId:
        if name in round_.given:
            return round_.given[name].round_id
        round_id = self._round_id(round_.number, round_.seats[name].attempt)
        round_id.scored = _digest(round_.request, name) if round_.request else ""
        return round_id

    def turn(self, name: str, repeat: int) -> pb.Assignment:
        """An asynchronous assignment. Its anchor counts as one round old, whatever has passed."""
        assignment, number = self._training(name), self._state.round + 1
        assignment.round_id.CopyFrom(self._round_id(number, repeat + 1))
        assignment.evaluate, assignment.repeat = False, repeat
        if assignment.HasField("anchor"):
            assignment.anchor.round = number - 1
        return assignment

    def _round_id(self, number: int, attempt: int) -> pb.RoundId:
        run, lineage, recipe = self._state.run, self._state.lineage, self.recipe_digest
        return pb.RoundId(run=run, lineage=lineage, round=number, attempt=attempt, recipe=recipe)

    def of(self, round_: Round, name: str) -> pb.Assignment:
        if name in round_.given:
            return round_.given[name]
        match request := round_.request:
            case None:
                assignment = self._training(name)
            case Asked(question):
                assignment = self.delivering(self._state.model.head.blob)
                assignment.question = question
            case OwnTraining():
                assignment = self._model(request.model, request.round, name)
                assignment.own.rounds.extend(request.rounds.get(name, ()))
                assignment.own.share = request.share
            case Scoring(own=own) if own is not None:
                model = own.get(name)
                assignment = _own_model(model) if model else self._model(request.model, 0, name)
                assignment.evaluate, assignment.grid = model is not None, request.grid
            case Scoring():
                assignment = self._model(request.model, request.round, name)
                assignment.evaluate, assignment.grid = self.sites_evaluate, request.grid
                assignment.probe = self.sites_probe
        assignment.round_id.CopyFrom(self.round_id(round_, name))
        return assignment

    def ending(self, end: pb.End, name: str) -> pb.End:
        """The run's End, with what this site's final models are made of."""
        if not end.HasField("result"):
            return end
        result = self._model(Blob.from_proto(end.result.start), end.round, name)
        kinds = self._state.own.models.items()
        own = {kind: _own_model(x.by_site[name]) for kind, x in kinds if name in x.by_site}
        return pb.End(result=result, round=end.round, own=own)

    def _training(self, name: str) -> pb.Assignment:
        state, member = self._state, self._state.members.sites.get(name)
        shared, arrays = state.algorithm.kept.get("shared"), state.algorithm.arrays
        assignment = pb.Assignment(
            train=True,
            evaluate=self.sites_evaluate and not self.scores_apart,
            anchor=member.anchor.to_proto() if member and member.anchor else None,
            start_is_kept=self._keeps_anchors,
            granted=self.is_small(self.update_size),
            numbers=state.algorithm.numbers,
            shared=_named(shared),
            arrays=_named(arrays),
            sums=self._sums if self.sums.size else None,
            retained=[blob.to_proto() for blob in member.personal.values()] if member else [],
        )
        assignment.MergeFrom(self._model(state.model.head.blob, state.round, name))
        if member and member.anchor:
            is_kept = self._keeps_anchors or member.anchor.blob in state.model.blobs()
            assignment.anchor.downloadable = is_kept
        return assignment

    def kept_anchors(self) -> set[Blob]:
        """The globals that the coordinator keeps so that workers need not flush their copies."""
        return {each.blob for each in self._state.members.anchors() if self._keeps_anchors}

    def _model(self, model: Blob, number: int, name: str) -> pb.Assignment:
        """Brings the model, with the site's personal tensors as they were after that round."""
        member = self._state.members.sites.get(name)
        assignment = pb.Assignment(
            personal=_named(member.personal_after(number)) if member else None,
            initial_personal=_named(self._state.model.personal),
        )
        assignment.MergeFrom(self.delivering(model))
        return assignment

    def delivering(self, model: Blob) -> pb.Assignment:
        """An assignment that only brings a worker this model."""
        steps = self._state.model.steps if model == self._state.model.head.blob else []
        return pb.Assignment(start=model.to_proto(), deltas=[step.to_proto() for step in steps])

    def named(self, directive: pb.Directive, digest: str) -> Blob | None:
        """The blob of this digest, if the directive lets its worker download it."""
        given = directive.end.result if directive.HasField("end") else directive.assignment
        blobs = [self._run_info.frozen, given.initial_personal, given.shared, given.arrays]
        blobs += [] if given.start_is_own else [given.start]
        blobs += [given.anchor.blob] if given.anchor.downloadable else []
        blobs += [delta.difference for delta in given.deltas]
        found = (Blob.if_named(blob) for blob in blobs if blob.digest == digest)
        return next(found, None) if given.HasField("start") else None

    def is_small(self, size: int) -> bool:
        """Whether it is so small that a round's worth fits the memory kept for transfers."""
        return size <= CHUNK and self._job.workers.chosen * size <= limits.TRANSFERS * CHUNK


def _named(blob: Blob | None) -> pb.Blob | None:
    return blob.to_proto() if blob else None


def _own_model(model: OwnModel) -> pb.Assignment:
    start, personal = model.blob.to_proto(), _named(model.personal)
    return pb.Assignment(start=start, personal=personal, start_is_own=True)


def _digest(request: Request, name: str) -> str:
    """Tells this request from any other that the site may get after the same round."""
    if isinstance(request, Asked):
        return Blob.of([request.question]).digest
    if isinstance(request, OwnTraining):
        asked: object = list(request.rounds.get(name, ()))
    else:
        asked = request.grid, request.own is not None and request.own.get(name)
    return Blob.of([repr((request.model, request.round, asked)).encode()]).digest
