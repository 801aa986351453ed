"""The round loop: hands the clock and the workers' news to each Round, and acts on its decision."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial

from fedstride.common import limits
from fedstride.common.errors import Halted
from fedstride.common.logs import listing, log
from fedstride.coordinator.assignments import Assignments
from fedstride.coordinator.gate import Caller, Gate
from fedstride.coordinator.roster import Roster
from fedstride.coordinator.round import Close, Decision, Halt, Round, Wait
from fedstride.coordinator.run import Run
from fedstride.coordinator.sites import Sites
from fedstride.coordinator.threads import in_thread
from fedstride.proto import federation_pb2 as pb


class Conductor:
    def __init__(self, run: Run, sites: Sites) -> None:
        self.run, self.sites = run, sites
        self.assignments = Assignments(run)
        self.gate = Gate(sites, self.fail)
        self.roster = Roster(run.job.workers.lease)
        self.round: Round | None = None
        self.end: pb.End | None = None
        self.waiting = ""
        self.attendees: dict[str, asyncio.Event] = {}
        """For each connected worker, set when its directive may have changed."""
        self._news = asyncio.Event()
        self._failure: Exception | None = None
        self.dismissed = set(run.progress.dismissed)
        for name, member in run.progress.members.items():
            self.roster.join(name, member.index, time.monotonic())

    async def conduct(self) -> None:
        self.review()
        try:
            await self._train()
        except Halted as halt:
            await self._dismiss(pb.End(failure=halt.reason))
            raise
        await self._dismiss(pb.End())
        self.run.progress.dismissed = sorted(self.dismissed)
        await in_thread(self.run.commit)

    async def _train(self) -> None:
        run = self.run
        if run.progress.head.condemned:
            await in_thread(run.give_up, run.progress.head.condemned)
        if not run.progress.members:
            await self._until(self._assembled)
            await in_thread(run.begin, dict(self.roster.members))
        while not run.is_trained:
            await self._play(trains=True)
        # After an early end nothing is unscored, yet scripts still want the final model.
        if run.progress.unscored or (run.job.weights and not run.progress.dismissed):
            await self._play(trains=False)
        await in_thread(run.finish)

    async def _play(self, *, trains: bool) -> None:
        job, number = self.run.job, self.run.progress.head.round + 1
        round_ = self.round = Round(number, job.workers, job.seed, self.roster, trains=trains)
        told: set[str] = set()

        def advance(now: float) -> Decision:
            decision = round_.advance(now)
            self._tell(round_.seats.keys() - told)
            told.update(round_.seats)
            return decision

        decision = await self._until(advance)
        members = dict(self.roster.members)
        await self._call_off(round_, told - round_.accepted.keys() - round_.rejected.keys())
        if isinstance(decision, Halt):
            await in_thread(self.run.halt, round_, decision.reason)
        await in_thread(self.run.close, round_, members)

    async def _call_off(self, round_: Round, late: set[str]) -> None:
        for name in round_.unanswered:
            excuse = round_.excuse(name, time.monotonic())
            log.warning("round %d went on without %s (%s)", round_.number, name, excuse)
        self._tell(late)
        if transfers := self.gate.end_transfers(late, "the round has closed"):
            await asyncio.wait(transfers)  # so that none is still writing to the spool

    async def _dismiss(self, end: pb.End) -> None:
        self.end = end
        self._tell(self.attendees)
        await self._until(partial(self._all_know, time.monotonic()))

    async def _until(self, decide: Callable[[float], Decision]) -> Decision:
        while not self._failure:
            self._news.clear()
            decision = decide(time.monotonic())
            self.waiting = decision.reason if isinstance(decision, Wait) else ""
            if not self.waiting:
                return decision
            await self._news.wait()
        raise self._failure

    def _assembled(self, now: float) -> Decision:
        joined, count = self.roster.members, self.run.job.workers.count
        if len(joined) >= count:
            return Close()
        invited = [
            f"{entry.name} ({self.roster.absence(entry.name, now) or 'loading its task'})"
            for entry in self.sites.entries
            if entry.name not in joined and not entry.revoked
        ]
        if (uninvited := count - len(joined) - len(invited)) > 0:
            invited.append(f"{uninvited} not yet invited")
        return Wait(f"{len(joined)} of {count} workers have joined; waiting for {listing(invited)}")

    def _all_know(self, since: float, now: float) -> Decision:
        if now - since > self.roster.lease:  # a worker may be alive, yet stuck in its task
            return Close()
        unaware = [
            name
            for name in self.roster.members | self.attendees
            if name not in self.dismissed and not self.roster.absence(name, now)
        ]
        return (
            Wait(f"the run has ended; waiting to tell {listing(unaware)}") if unaware else Close()
        )

    def _tell(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.roster.members:
                self.gate.refill(self.roster.members[name])
            if name in self.attendees:
                self.attendees[name].set()

    def directive(self, name: str) -> pb.Directive:
        if self.end is not None:
            return pb.Directive(end=self.end)
        if self.round and self.round.wants(name):
            return pb.Directive(assignment=self.assignments.of(self.round, name))
        return pb.Directive(idle=pb.Idle())

    def hear(self, caller: Caller, heartbeat: pb.Heartbeat) -> None:
        name, now = caller.name, time.monotonic()
        self.roster.hear(name, now)
        if heartbeat.dismissed and self.end is not None:
            self.dismissed.add(name)
        elif reason := heartbeat.leaving[: limits.REASON_LENGTH]:
            self.roster.leave(name, reason)
            log.warning("%s left: %s", name, reason)
        elif heartbeat.ready and name not in self.roster.members:
            self.roster.join(name, caller.index, now)
            log.info("%s joined", name)
        else:
            return
        self.wake()

    def review(self) -> None:
        """Take in what no message announces: revocations, and the passing of time."""
        self.sites.refresh()
        self.gate.end_revoked()
        for name, index in list(self.roster.members.items()):
            if self.sites.entries[index].key is None:
                self.roster.remove(name)
                log.warning("%s was revoked", name)
        now, awaited = time.monotonic(), self.round.unanswered if self.round else []
        gone = [name for name in awaited if self.roster.absence(name, now)]
        self.gate.end_transfers(gone, "its lease ran out")  # others may be queueing behind them
        self.wake()

    def wake(self) -> None:
        self._news.set()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self.wake()
