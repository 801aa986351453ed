"""The round loop of a simulation. Every site is always up, and no time passes."""

from collections.abc import Iterator
from pathlib import Path

from fedstride.common import files
from fedstride.common.accounting import SPENT
from fedstride.common.blobs import map_file
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.moves import shares
from fedstride.common.site import Site
from fedstride.coordinator.assignments import Assignments
from fedstride.coordinator.decisions import Halt, Wait
from fedstride.coordinator.inspection import report_defect
from fedstride.coordinator.roster import Roster
from fedstride.coordinator.round import Round
from fedstride.coordinator.run import Run
from fedstride.proto import federation_pb2 as pb
from fedstride.simulator.crew import Crew
from fedstride.simulator.player import Answer, Part
from fedstride.simulator.shelf import Shelf


class Simulation:
    def __init__(self, run: Run, crew: Crew, data: list[Path]) -> None:
        self.run, self._crew, self._data = run, crew, data
        count = run.job.workers.count
        if len(run.progress.members) > count:
            raise FedstrideError(
                f"The run in {run.store.state.path} has more than workers.count = {count} sites. "
                "Use another --state folder for a new run."
            )
        self._assignments, self._roster = Assignments(run), Roster(run.job.workers.lease)
        for index in range(count):
            self._roster.join(f"site-{index}", index, now=0)
        self._shelf = Shelf(run)
        crew.engage(self._assignments.welcome("", 0).SerializeToString())

    def rounds(self) -> Iterator[Round]:
        """Pauses after each round."""
        run = self.run
        if run.progress.head.condemned:
            run.give_up(run.progress.head.condemned)
        run.begin(self._roster.members)
        while not run.is_trained:
            yield self._play(trains=True)
        if run.progress.unscored:
            yield self._play(trains=False)
        run.finish()

    def _play(self, *, trains: bool) -> Round:
        round_ = self.run.next_round(self._roster, None, trains=trains)
        while isinstance(decision := round_.advance(now=0), Wait):
            parts = [self._part(round_, name) for name in round_.unanswered]
            assert parts, decision.reason
            for part, answer in self._crew.play(parts):
                self._hear(round_, part.site.name, answer)
        if isinstance(decision, Halt):
            self.run.halt(round_, decision.reason)
        if self.run.needs_secure_sum(round_):
            self._round_off(round_)
        self.run.close(round_, self._roster.members)
        return round_

    def _part(self, round_: Round, name: str) -> Part:
        run, index = self.run, self._roster.members[name]
        assignment = self._assignments.of(round_, name)
        round_.bytes_down += _download_size(assignment)
        return Part(
            Site(name, self._data[index] if self._data else None, index, run.job.workers.count),
            assignment.SerializeToString(),
            self._shelf.inputs(assignment),
            run.store.path(run.progress.frozen),
            run.spool.path(round_.number, index),
            run.store.state.checkpoints,
        )

    def _hear(self, round_: Round, name: str, answer: Answer) -> None:
        update = pb.Update.FromString(answer.update)
        malformed = report_defect(update, self.run.manifest)
        if update.examples and not malformed:
            round_.bytes_up += self.run.spool.update_size
        if defect := malformed or answer.defect or self._charge(name, update, answer):
            round_.reject(name, defect, None if malformed else update)
            log.warning("round %d rejected the update of %s: %s", round_.number, name, defect)
        else:
            round_.accept(name, update)
            round_.seconds[name] = answer.seconds

    def _charge(self, name: str, update: pb.Update, answer: Answer) -> str | None:
        member, guarantee = self.run.progress.members[name], self.run.job.privacy.per_example
        if guarantee and answer.cost and update.examples:
            if not (ledger := member.ledger.plus(*answer.cost)).is_within(guarantee):
                return SPENT
            member.ledger = ledger
        return None

    def _round_off(self, round_: Round) -> None:
        """Put the updates into fixed point. Masks cancel exactly, so none need be made."""
        run, fixed = self.run, self.run.spool.fixed_point
        assert fixed
        examples = {name: update.examples for name, update in round_.accepted.items()}
        start = run.store.path(run.progress.head.blob)
        for name, share in shares(examples).items():
            if share:
                path = run.spool.path(round_.number, self._roster.members[name])
                words = b"".join(fixed.encode(start, [map_file(path)], share, []))
                files.write_file(path, words, durable=False)


def _download_size(assignment: pb.Assignment) -> int:
    """What a worker would fetch, whose newest global is its anchor."""
    size, steps = assignment.start.size, assignment.steps
    for index, step in enumerate(steps):
        if step.base == assignment.anchor.blob:
            size = sum(later.difference.size for later in steps[index:])
    return size + assignment.shared.size
