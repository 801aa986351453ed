"""What a run asks of each seated worker. No I/O."""

from typing import NamedTuple

from fedstride.common import limits
from fedstride.common.job.conflicts import NAMED_SUMS, SITE_STATE, worker_features
from fedstride.common.job.schema import Job
from fedstride.common.job.wire import to_table
from fedstride.common.storage.blobs import CHUNK, Blob
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.sums import NO_SUMS, Sums
from fedstride.coordinator.rounds.round import Round
from fedstride.coordinator.run.scores import HOLDOUT_LOSS
from fedstride.coordinator.run.state import RunState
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
    ) -> None:
        self._job, self._state, self.manifest = job, state, manifest
        self.update_size, self.sums, self._sums = update_size, sums, sums.manifest.to_proto()
        uses = {NAMED_SUMS: sums.size, SITE_STATE: keeps_memory}
        self.worker_features = {name: "the algorithm" for name in uses if uses[name]}
        self.worker_features |= worker_features(job)
        privacy = job.privacy
        self.discloses = Disclosure(
            not privacy.is_differential, not privacy.secure_aggregation, bool(privacy.per_example)
        )
        self.sites_evaluate = has_tests and self.discloses.statistics
        self._run_info = pb.RunInfo(
            run=state.run,
            recipe=to_table(job.recipe()),
            manifest=manifest.to_proto(),
            frozen=state.model.frozen.to_proto(),
            lease_seconds=job.workers.lease,
            rounds=job.rounds,
        )
        recipe = self._run_info.recipe.SerializeToString()
        rounds = str(job.rounds).encode()  # a schedule or a task may train by it
        self._recipe_digest = Blob.of([recipe, sums.manifest.encoded, rounds]).digest

    @property
    def sites_probe(self) -> bool:
        """Whether sites may have to judge a model by their training data."""
        return self.discloses.statistics and HOLDOUT_LOSS not in self._state.metrics.reported

    def run_info(self, name: str, index: int) -> pb.RunInfo:
        count = max(self._job.workers.count, index + 1)
        run_info = pb.RunInfo(site=pb.Site(name=name, index=index, count=count))
        run_info.MergeFrom(self._run_info)
        return run_info

    def round_id(self, round_: Round, name: str) -> pb.RoundId:
        return pb.RoundId(
            run=self._state.run,
            lineage=self._state.lineage,
            round=round_.number,
            attempt=round_.seats[name].attempt,
            recipe=self._recipe_digest,
            scored=round_.scored.digest if round_.scored else "",
        )

    def of(self, round_: Round, name: str) -> pb.Assignment:
        state, member = self._state, self._state.members.sites.get(name)
        shared, arrays = state.algorithm.kept.get("shared"), state.algorithm.arrays
        assignment = pb.Assignment(
            round_id=self.round_id(round_, name),
            train=round_.trains,
            evaluate=self.sites_evaluate,
            probe=self.sites_probe and not round_.trains,
            anchor=member.anchor.to_proto() if member and member.anchor else None,
            granted=self.is_small(self.update_size),
            numbers=state.algorithm.numbers,
            shared=shared.to_proto() if shared and round_.trains else None,
            arrays=arrays.to_proto() if arrays and round_.trains else None,
            sums=self._sums if self.sums.size and round_.trains else None,
        )
        assignment.MergeFrom(self.delivering(round_.scored or state.model.head.blob))
        return assignment

    def delivering(self, model: Blob) -> pb.Assignment:
        """An assignment that only brings a worker this model."""
        steps = self._state.model.steps if model == self._state.model.head.blob else []
        return pb.Assignment(start=model.to_proto(), deltas=[step.to_proto() for step in steps])

    def named(self, directive: pb.Directive, digest: str) -> Blob | None:
        """The blob of this digest, if the directive lets its worker download it."""
        given = directive.end.result if directive.HasField("end") else directive.assignment
        blobs = [self._run_info.frozen, given.start, given.shared, given.arrays]
        blobs += [delta.difference for delta in given.deltas]
        found = (Blob.if_named(blob) for blob in blobs if blob.digest == digest)
        return next(found, None) if given.HasField("start") else None

    def is_small(self, size: int) -> bool:
        """Whether it is so small that a round's worth fits the memory kept for transfers."""
        return size <= CHUNK and self._job.workers.chosen * size <= limits.TRANSFERS * CHUNK
