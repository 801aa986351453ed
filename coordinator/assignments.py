"""What a run asks of each seated worker. No I/O."""

from fedstride.common import limits
from fedstride.common.blobs import CHUNK, Blob
from fedstride.common.job import Job
from fedstride.common.manifest import Manifest
from fedstride.common.values import to_table
from fedstride.coordinator.round import Round
from fedstride.coordinator.run_state import RunState
from fedstride.coordinator.scores import HOLDOUT_LOSS
from fedstride.proto import federation_pb2 as pb


class Assignments:
    def __init__(
        self, job: Job, state: RunState, manifest: Manifest, update_size: int, *, has_tests: bool
    ) -> None:
        self._job, self._state, self.manifest = job, state, manifest
        self.update_size = update_size
        self.sites_evaluate = has_tests and not job.privacy.is_differential
        self._welcome = pb.Welcome(
            run=state.run,
            recipe=to_table(job.recipe()),
            manifest=manifest.to_proto(),
            frozen=state.model.frozen.to_proto(),
            lease_seconds=job.workers.lease,
            rounds=job.rounds,
        )
        self._recipe_digest = Blob.of([self._welcome.recipe.SerializeToString()]).digest

    @property
    def sites_probe(self) -> bool:
        """Whether sites may have to judge a model by their training data."""
        has_holdout = HOLDOUT_LOSS in self._state.metrics.reported
        return not (has_holdout or self._job.privacy.is_differential)

    def welcome(self, name: str, index: int) -> pb.Welcome:
        count = max(self._job.workers.count, index + 1)
        welcome = pb.Welcome(site=pb.Site(name=name, index=index, count=count))
        welcome.MergeFrom(self._welcome)
        return welcome

    def ticket(self, round_: Round, name: str) -> pb.Ticket:
        return pb.Ticket(
            run=self._state.run,
            lineage=self._state.lineage,
            round=round_.number,
            attempt=round_.seats[name].attempt,
            recipe=self._recipe_digest,
            scored=round_.scored.digest if round_.scored else "",
        )

    def of(self, round_: Round, name: str) -> pb.Assignment:
        state, member = self._state, self._state.members.sites.get(name)
        assignment = self.delivering(round_.scored or state.model.head.blob)
        assignment.MergeFrom(
            pb.Assignment(
                ticket=self.ticket(round_, name),
                train=round_.trains,
                evaluate=self.sites_evaluate,
                probe=self.sites_probe and not round_.trains,
                anchor=member.anchor.to_proto() if member and member.anchor else None,
                granted=self.is_small(self.update_size),
                numbers=state.algorithm.numbers,
            )
        )
        if round_.trains and (shared := state.algorithm.kept.get("shared")):
            assignment.shared.CopyFrom(shared.to_proto())
        return assignment

    def delivering(self, model: Blob) -> pb.Assignment:
        """An assignment that only brings a worker this model."""
        steps = self._state.model.steps if model == self._state.model.head.blob else []
        return pb.Assignment(start=model.to_proto(), steps=[step.to_proto() for step in steps])

    def named(self, directive: pb.Directive, digest: str) -> Blob | None:
        """The blob of this digest, if the directive lets its worker download it."""
        given = directive.end.result if directive.HasField("end") else directive.assignment
        blobs = [self._welcome.frozen, given.start, given.shared]
        blobs += [step.difference for step in given.steps]
        found = (Blob.if_named(blob) for blob in blobs if blob.digest == digest)
        return next(found, None) if given.HasField("start") else None

    def is_small(self, size: int) -> bool:
        """So small that a whole round's worth fits the memory set aside for transfers."""
        return size <= CHUNK and self._job.workers.chosen * size <= limits.TRANSFERS * CHUNK
