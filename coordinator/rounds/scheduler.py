"""A run's dealings with its workers: who is asked for what, and which answers count. No I/O.

Events come in through its methods. Its generators each hold one exchange, and yield what the
driver must do meanwhile.
"""

import math
from collections.abc import Collection, Generator
from typing import Any

from fedstride.common import limits
from fedstride.common.errors import Halted
from fedstride.common.job.schema import Job
from fedstride.common.logs import listing, log
from fedstride.common.storage.blobs import Blob
from fedstride.common.tensors.deltas import Lengths
from fedstride.coordinator.rounds.admission import screen
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.rounds.roster import Roster
from fedstride.coordinator.rounds.round import Close, Halt, Retry, Round, Wait
from fedstride.coordinator.rounds.secure_sum import SecureSum
from fedstride.coordinator.run.actions import Action, Commit, Notify, Unmask, Withdraw
from fedstride.coordinator.run.state import RunState
from fedstride.proto import federation_pb2 as pb

type Steps[Result] = Generator[Action, Any, Result]

TICK = 0.25
"""Seconds. A driver hands in the time this often, so a lease or deadline is late by no more."""
_PAUSE = 3 * TICK
_RECONNECTING = 2.0  # seconds: the longest that a worker waits between tries
UNWANTED = pb.Verdict(outcome=pb.Verdict.UNWANTED)


class Scheduler:
    def __init__(
        self, job: Job, state: RunState, assignments: Assignments, *, is_simulated: bool
    ) -> None:
        """With `is_simulated`, no lease runs out and no keys are exchanged: masks would cancel."""
        self._job, self._state, self.assignments = job, state, assignments
        self.roster = Roster(math.inf if is_simulated else job.workers.lease)
        self.exchanges_keys = not (assignments.discloses.update or is_simulated)
        self.roster.dismissed.update(state.members.dismissed)
        for name, member in state.members.sites.items():
            self.roster.join(name, member.index, now=0)
        self.now = 0.0
        """Seconds for which the coordinator has been running, its own pauses left out."""
        self.round: Round | None = None
        self.sum: SecureSum | None = None
        self.end: pb.End | None = None
        self.time: float | None = None
        """The last that was handed in."""
        self._ending_since = 0.0
        self._outdated: dict[str, str] = {}
        """Why each worker that lacks a feature is refused."""

    # Events

    def tick(self, time: float) -> None:
        """Take in a monotonic time. A long gap was the coordinator's pause, and not a worker's."""
        gap, self.time = 0 if self.time is None else time - self.time, time
        if gap > max(_PAUSE, self.roster.lease / 3):  # long enough to have broken connections
            self.roster.renew_leases(self.now, _RECONNECTING)
        self.now += min(gap, _PAUSE)

    def check_features(self, name: str, features: Collection[str]) -> None:
        """Refuse a worker whose version lacks what the job needs, until it connects again."""
        self._outdated.pop(name, None)
        needs = self.assignments.worker_features.items()
        if lacks := [f"{each} (for {user})" for each, user in needs if each not in features]:
            reason = f"the fedstride of {name} lacks {' and '.join(lacks)}, and must be upgraded"
            self._outdated[name] = reason
            self.roster.leave(name, reason)
            log.warning("%s", reason)

    def hear(self, name: str, index: int, heartbeat: pb.Heartbeat) -> bool:
        """Take in a heartbeat, and say whether it may change a decision."""
        if name in self._outdated:
            return False
        roster, reason = self.roster, heartbeat.leaving[: limits.REASON_LENGTH]
        roster.hear(name, self.now)
        self._note_activity(name, heartbeat)
        if heartbeat.dismissed and self.end is not None:
            roster.dismissed.add(name)
        elif reason and roster.declined.get(name) != reason:
            roster.failures[name] = reason, heartbeat.traceback[-limits.TRACEBACK_LENGTH :]
            if heartbeat.declines:
                roster.declined[name] = reason
            else:
                roster.leave(name, reason)
            log.warning("%s %s: %s", name, "gave up" if heartbeat.declines else "left", reason)
        elif heartbeat.ready and (name not in roster.members or name in roster.declined):
            roster.declined.pop(name, None)
            roster.join(name, index, self.now)
            log.info("%s joined%s", name, ", with an adapted task" * bool(roster.code.get(name)))
        else:
            return False
        return True

    def _note_activity(self, name: str, heartbeat: pb.Heartbeat) -> None:
        roster, own, wanted = self.roster, heartbeat.task, self._state.code
        roster.waiting.pop(name, None)
        if heartbeat.waiting:
            roster.waiting[name] = heartbeat.waiting[: limits.REASON_LENGTH]
        if heartbeat.asks:
            roster.askers.add(name)
        if heartbeat.HasField("progress") and self.assignments.discloses.statistics:
            roster.note_progress(
                name, heartbeat.progress.step, heartbeat.progress.batches, self.now
            )
        if heartbeat.ready and self._job.task:
            roster.code[name] = own.digest[:64]
            if own.digest == wanted.digest and own.algorithm in ("", wanted.algorithm):
                del roster.code[name]

    def revoke(self, name: str) -> None:
        if name in self.roster.members:
            self.roster.remove(name)
            log.warning("%s was revoked", name)

    def note_download(self, size: int) -> None:
        self._ending_since = self.now  # the end waits for a script that is fetching the result
        if self.round and self.end is None:
            self.round.bytes_down += size

    def offer(self, name: str, update: pb.Update) -> pb.Verdict | None:
        """Judge a report. With no verdict yet, `accept` or `reject` it after its tensors."""
        round_, privacy = self.round, self._state.privacy
        if not (round_ and round_.wants(name)):
            return UNWANTED
        if update.round_id != self.assignments.round_id(round_, name):
            return UNWANTED
        if malformed := screen(update, self.assignments, round_, needs_keys=self.exchanges_keys):
            return self.reject(name, malformed)
        if self.assignments.discloses.epsilon and update.epsilon > 0:
            privacy.example_epsilon = max(update.epsilon, privacy.example_epsilon or 0)
        if update.defect:
            return self.reject(name, update.defect[: limits.REASON_LENGTH], update)
        return None

    def refuse(self, name: str, refusal: pb.Refusal) -> pb.Verdict:
        """Take a worker's refusal to train as a report that holds nothing but a defect."""
        report = pb.Update(round_id=refusal.round_id, epsilon=refusal.epsilon)
        report.defect = refusal.reason or "it refused"
        return self.offer(name, report) or UNWANTED

    def accept(self, name: str, update: pb.Update, move: Lengths | None = None) -> pb.Verdict:
        if not (self.round and self.round.wants(name)):
            return UNWANTED
        self.round.accept(name, update, move)
        self.round.seconds[name] = self.now - self.round.seats[name].since
        return pb.Verdict(outcome=pb.Verdict.ACCEPTED)

    def reject(self, name: str, reason: str, report: pb.Update | None = None) -> pb.Verdict:
        if not (self.round and self.round.wants(name)):
            return UNWANTED
        self.round.reject(name, reason, report)
        return pb.Verdict(outcome=pb.Verdict.REJECTED, reason=reason)

    # What workers are told

    def directive(self, name: str) -> pb.Directive:
        if self.end is not None:
            return pb.Directive(end=self.assignments.ending(self.end, name))
        if name in self._outdated:
            return pb.Directive(end=pb.End(failure=self._outdated[name]))
        if self.round and self.round.wants(name):
            return pb.Directive(assignment=self.assignments.of(self.round, name))
        if self.sum and self.sum.wants(name):
            round_id = self.assignments.round_id(self.sum.round, name)
            return pb.Directive(secure_sum_request=self.sum.question(name, round_id))
        return pb.Directive(idle=pb.Idle())

    def downloadable(self, name: str, digest: str) -> Blob | None:
        """The blob of this digest, if the worker may download it now."""
        if (source := self._state.code.source) and source.digest == digest:
            return source if name in self.roster.askers else None
        return self.assignments.named(self.directive(name), digest)

    def lapsed(self) -> list[str]:
        """Those whose answers are awaited, but whose leases have run out."""
        awaited = asking.unanswered if (asking := self.sum or self.round) else []
        return [name for name in awaited if self.roster.absence(name, self.now)]

    # Exchanges

    def assemble(self, count: int) -> Steps[None]:
        roster, workers = self.roster, self._job.workers
        while len(roster.members) < count:
            absent = [name for name in roster.invited if name not in roster.members]
            failed = [
                f"{name} ({roster.declined[name]})" for name in absent if name in roster.declined
            ]
            if failed and (possible := max(count, len(roster.invited)) - len(failed)) < count:
                if possible < (
                    least := workers.quorum or workers.buffer or workers.chosen // 2 + 1
                ):
                    raise Halted(
                        f"it needs {least} workers, and failed at {listing(failed, most=3)}"
                    )
                if len(roster.members) >= possible:
                    self._state.members.declined = sorted(roster.declined)
                    return
            missing = [f"{name} ({self._why_not_ready(name)})" for name in absent]
            if (uninvited := count - len(roster.members) - len(missing)) > 0:
                missing.append(f"{uninvited} not yet invited")
            joined = f"{len(roster.members)} of {count} workers have joined"
            yield Wait(f"{joined}; waiting for {listing(missing)}")

    def _why_not_ready(self, name: str) -> str:
        roster = self.roster
        known = roster.declined.get(name) or roster.absence(name, self.now)
        return known or roster.waiting.get(name, "loading its task")

    def gather(self, **rules: Any) -> Steps[tuple[Round, Close | Halt]]:
        """Ask the workers for one Round, which is built with these keyword arguments."""
        number, last, job = self._state.round + 1, self.round, self._job
        attempt = last.attempt if last and last.number == number else 0
        round_ = Round(number, job.workers, job.seed, self.roster, attempt=attempt, **rules)
        self.round, self.roster.dismissed, self._state.members.dismissed = round_, set(), []
        told: set[str] = set()
        while isinstance(decision := round_.advance(self.now), Wait):
            is_new, attempt = round_.attempt != attempt, round_.attempt  # as it is at each seating
            seated = [name for name in round_.seats if name not in told] if is_new else []
            told.update(seated)
            for name in seated:
                self.roster.progress.pop(name, None)
            yield Notify(seated) if seated else decision
        for name in round_.unanswered:
            log.warning("%s went on without %s (%s)", round_, name, round_.excuse(name, self.now))
        for name, update in round_.accepted.items():
            self._state.code.note_site(name, self.roster.code.get(name))
            if update.audit:
                self._state.members.audit[name] = update.audit[:64]
        yield Withdraw([*told - round_.accepted.keys() - round_.rejected.keys()])
        return round_, decision

    def sum_securely(self, round_: Round) -> Steps[Close | Halt | Retry]:
        secure = self.sum = SecureSum(round_, self.roster, self._job.workers.deadline)
        for phase in secure.phases:
            if phase == pb.REVEAL and round_.trains:  # it may only ever open over these
                self._state.privacy.survivors = secure.survivors
                yield Commit(is_between_rounds=False)
            yield Notify(secure.begin(phase, self.now))
            while isinstance(decision := secure.advance(self.now), Wait):
                yield decision
            yield Withdraw(secure.unanswered)
            if not isinstance(decision, Close):
                break
        else:
            decision = yield Unmask(secure)
        self.sum = None
        return decision

    def dismiss(self, end: pb.End) -> Steps[None]:
        """Tell the workers, and wait up to a lease for them: one may be stuck in its task."""
        self.end, self._ending_since, roster = end, self.now, self.roster
        yield Notify([*roster.connected])
        while self.now - self._ending_since <= roster.lease and (unaware := self._unaware()):
            yield Wait(f"the run has ended; waiting to tell {listing(unaware)}")

    def _unaware(self) -> list[str]:
        roster = self.roster
        names = sorted({*roster.members, *roster.connected} - roster.dismissed)
        return [name for name in names if not roster.absence(name, self.now)]
