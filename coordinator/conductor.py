"""The round loop: hands the clock and the workers' news to each Round, and acts on its decision."""

import time

from fedstride.common.errors import Halted
from fedstride.common.logs import log
from fedstride.coordinator.assignments import Assignments
from fedstride.coordinator.decisions import Close, Decision, Halt, Retry
from fedstride.coordinator.hall import Hall
from fedstride.coordinator.roster import Roster
from fedstride.coordinator.round import Round
from fedstride.coordinator.run import Run
from fedstride.coordinator.secure_sum import SecureSum
from fedstride.coordinator.sites import Sites
from fedstride.coordinator.threads import in_thread
from fedstride.proto import federation_pb2 as pb


class Conductor:
    def __init__(self, run: Run, sites: Sites) -> None:
        self.run, self.assignments = run, Assignments(run)
        self._roster = Roster(run.job.workers.lease)
        for name, member in run.progress.members.items():
            self._roster.join(name, member.index, time.monotonic())
        self.hall = Hall(sites, self._roster, run.progress.dismissed)
        self.round: Round | None = None
        self.sum: SecureSum | None = None

    async def conduct(self) -> None:
        self.review()
        try:
            await self._train()
        except Halted as halt:
            await self.hall.dismiss(pb.End(failure=halt.reason))
            raise
        await self.hall.dismiss(pb.End())
        self.run.progress.dismissed = sorted(self.hall.dismissed)
        await in_thread(self.run.commit)

    def directive(self, name: str) -> pb.Directive:
        if self.hall.end is not None:
            return pb.Directive(end=self.hall.end)
        if self.round and self.round.wants(name):
            return pb.Directive(assignment=self.assignments.of(self.round, name))
        if self.sum and self.sum.wants(name):
            ticket = self.assignments.ticket(self.sum.round, name)
            return pb.Directive(summing=self.sum.question(name, ticket))
        return pb.Directive(idle=pb.Idle())

    def review(self) -> None:
        asking = self.sum or self.round
        self.hall.review(asking.unanswered if asking else [])

    async def _train(self) -> None:
        run = self.run
        if run.progress.head.condemned:
            await in_thread(run.give_up, run.progress.head.condemned)
        if not run.progress.members:
            await self.hall.assemble(run.job.workers.count)
            await in_thread(run.begin, dict(self._roster.members))
        while not run.is_trained:
            await self._play(trains=True)
        # After an early end nothing is unscored, yet scripts still want the final model.
        if run.progress.unscored or (run.job.weights and not run.progress.dismissed):
            await self._play(trains=False)
        await in_thread(run.finish)

    async def _play(self, *, trains: bool) -> None:
        """One attempt at the next round. Only secure aggregation ever needs another."""
        round_ = self.round = self.run.next_round(self._roster, self.round, trains=trains)
        decision: Close | Halt | Retry = await self._gather(round_)
        members = dict(self._roster.members)
        if isinstance(decision, Close) and self.run.needs_secure_sum(round_):
            decision = await self._sum_securely(round_)
        if isinstance(decision, Retry):
            log.warning("%s; nothing was opened, and it starts again", decision.reason)
            await in_thread(self.run.spool.recycle)
        elif isinstance(decision, Halt):
            await in_thread(self.run.halt, round_, decision.reason)
        else:
            await in_thread(self.run.close, round_, members)

    async def _gather(self, round_: Round) -> Close | Halt:
        told: set[str] = set()

        def advance(now: float) -> Decision:
            decision = round_.advance(now)
            self.hall.tell(round_.seats.keys() - told)
            told.update(round_.seats)
            return decision

        decision: Close | Halt = await self.hall.until(advance)
        for name in round_.unanswered:
            excuse = round_.excuse(name, time.monotonic())
            log.warning("round %d went on without %s (%s)", round_.number, name, excuse)
        await self.hall.call_off(told - round_.accepted.keys() - round_.rejected.keys())
        return decision

    async def _sum_securely(self, round_: Round) -> Close | Halt | Retry:
        secure = self.sum = SecureSum(round_, self._roster, self.run.job.workers.deadline)
        for phase in (pb.SHARE, pb.MASK, pb.REVEAL):
            if phase == pb.REVEAL:  # from here on, the round may only ever open over these
                await in_thread(self.run.record_survivors, secure.survivors)
            self.hall.tell(secure.begin(phase, time.monotonic()))
            decision: Close | Halt | Retry = await self.hall.until(secure.advance)
            await self.hall.call_off(secure.unanswered)
            if not isinstance(decision, Close):
                break
        else:
            decision = await in_thread(secure.open)
        self.sum = None
        return decision
