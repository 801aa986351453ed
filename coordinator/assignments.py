"""What a run asks of each seated worker."""

from fedstride.common import limits
from fedstride.common.blobs import CHUNK, Blob
from fedstride.common.values import to_table
from fedstride.coordinator.round import Round
from fedstride.coordinator.run import Run
from fedstride.proto import federation_pb2 as pb


class Assignments:
    def __init__(self, run: Run) -> None:
        self._run, self._progress = run, run.progress
        self._welcome = pb.Welcome(
            run=run.progress.run,
            recipe=to_table(run.job.recipe()),
            manifest=run.manifest.to_proto(),
            frozen=run.progress.frozen.to_proto(),
            lease_seconds=run.job.workers.lease,
            rounds=run.job.rounds if run.job.privacy.per_example else 0,
        )
        self._recipe_digest = Blob.of([self._welcome.recipe.SerializeToString()]).digest

    def welcome(self, name: str, index: int) -> pb.Welcome:
        count = max(self._run.job.workers.count, index + 1)
        welcome = pb.Welcome(site=pb.Site(name=name, index=index, count=count))
        welcome.MergeFrom(self._welcome)
        return welcome

    def ticket(self, round_: Round, name: str) -> pb.Ticket:
        return pb.Ticket(
            run=self._progress.run,
            lineage=self._progress.lineage,
            round=round_.number,
            attempt=round_.seats[name].attempt,
            recipe=self._recipe_digest,
        )

    def of(self, round_: Round, name: str) -> pb.Assignment:
        progress, member = self._progress, self._progress.members.get(name)
        # Only the last scores are of the model itself, where that is not the global.
        start = progress.head.blob if round_.trains else progress.head.model
        shared = progress.kept.get("shared") if round_.trains else None
        return pb.Assignment(
            ticket=self.ticket(round_, name),
            start=start.to_proto(),
            train=round_.trains,
            evaluate=self._run.sites_evaluate,
            anchor=member.anchor.to_proto() if member and member.anchor else None,
            steps=[step.to_proto() for step in progress.steps if start == progress.head.blob],
            granted=self._is_small(self._run.spool.update_size),
            shared=shared.to_proto() if shared else None,
            numbers=progress.numbers,
        )

    def enclosure(self, assignment: pb.Assignment) -> bytes:
        """The one blob that the assignment's worker needs, if that is known and small."""
        blob = Blob.from_proto(assignment.start)
        if assignment.steps:
            if assignment.anchor.round != assignment.ticket.round - 1:
                return b""
            blob = Blob.from_proto(assignment.steps[-1].difference)
        return self._run.store.path(blob).read_bytes() if self._is_small(blob.size) else b""

    def offered(self, digest: str) -> Blob | None:
        return next((blob for blob in self._progress.offered() if blob.digest == digest), None)

    def _is_small(self, size: int) -> bool:
        """So small that a whole round's worth fits the memory set aside for transfers."""
        chosen = self._run.job.workers.chosen
        return size <= CHUNK and chosen * size <= limits.TRANSFERS * CHUNK
