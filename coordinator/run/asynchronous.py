"""Asynchronous rounds (FedBuff, Nguyen et al. 2022): a new global after every few updates. No I/O.

A site gets its next assignment as soon as its update is stored. One commit holds both, so after a
crash an update has either counted, or is asked for again in the very same words.
"""

import math
from collections.abc import Iterable

from fedstride.common.algorithm import Contributor, GlobalRound
from fedstride.common.logs import listing
from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.rounds import admission
from fedstride.coordinator.rounds.buffer import OpenRound
from fedstride.coordinator.rounds.round import Wait
from fedstride.coordinator.rounds.scheduler import Steps
from fedstride.coordinator.run import actions, recording
from fedstride.coordinator.run.actions import Commit, Diverged, NextGlobal, Notify
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.scores import TRAIN_LOSS, Score, has_losses
from fedstride.coordinator.run.scoring import Failure
from fedstride.coordinator.run.state import Held, Turn


def age_factor(periods: float) -> float:
    """What multiplies an update's share, given its age in units of an average site's.

    A fast site counts more often, so each of its updates counts for less. A stale one is discounted
    gently, as its site is seldom heard. The anchor's momentum m is of the whole move since a site's
    last turn, so with no factor above 1, that of all sites together is at most m, at any speeds.
    """
    return min(periods, math.pow(periods, -0.25))


class AsynchronousRun(Run):
    def _next_round(self) -> Steps[None]:
        """Take in updates until the buffer is full, and then make the next global of them."""
        open_, buffer, size = self._open_round(), self.state.buffer, self.job.workers.buffer or 0
        while len(buffer.held) < size:
            yield from self._give_turns(open_)
            if name := next(iter(open_.accepted), None):
                yield from self._hold(open_, name)
            elif open_.unanswered:
                yield Wait(open_.waiting(len(buffer.held), size, self.scheduler.now))
            elif open_.rejected:
                why = [f"{name} ({reason})" for name, reason in sorted(open_.rejected.items())]
                raise Failure(f"{open_} can get no more updates. Rejected: {listing(why, most=3)}")
            else:
                self._require_examples(self.job.rounds)
                yield Wait(f"{open_} is waiting for more workers to be invited and join")
        yield from self._close_buffer(open_)

    def _open_round(self) -> OpenRound:
        """The round that is open, or else one with the turns that were committed."""
        scheduler, buffer = self.scheduler, self.state.buffer
        if not isinstance(open_ := scheduler.round, OpenRound):
            open_ = scheduler.round = OpenRound(0, self.job.workers, scheduler.roster)
            scheduler.roster.dismissed, self.state.members.dismissed = set(), []
            recipe = scheduler.assignments.recipe_digest
            buffer.turns = {name: x for name, x in buffer.turns.items() if x.recipe == recipe}
            if buffer.held and buffer.held[0].turn.recipe != recipe:  # their sums may not fit
                buffer.held = []
        open_.number = self.state.round + 1
        return open_

    def _give_turns(self, open_: OpenRound) -> Steps[None]:
        """Commit a turn for each site that has none, and only then tell those sites."""
        state, roster, turns = self.state, self.scheduler.roster, self.state.buffer.turns
        self._follow_roster()
        for name in (turns.keys() | open_.given.keys()) - roster.members.keys():
            turns.pop(name, None)
            open_.release(name)
        for name in roster.declined.keys() & set(open_.unanswered):
            open_.reject(name, roster.declined[name])
        busy = (name for name, member in state.members.sites.items() if member.examples != 0)
        if not (untold := [name for name in busy if name not in open_.given]):
            return
        for name in (name for name in untold if name not in turns):
            repeat = sum(x.site == name and x.turn.round == open_.number for x in state.buffer.held)
            turns[name] = Turn.of(self.scheduler.assignments.turn(name, repeat))
            state.members.sites[name].was_asked = True
        yield Commit()
        for name in untold:
            open_.give(name, turns[name].assignment, self.scheduler.now)
        yield Notify(untold)

    def _hold(self, open_: OpenRound, name: str) -> Steps[None]:
        state, update = self.state, open_.accepted[name]
        turn, member = state.buffer.turns[name], state.members.sites[name]
        if outlier := self._find_outliers_of(open_).get(name):
            del open_.accepted[name], open_.reports[name], open_.moves[name]
            open_.reject(name, outlier)
            return
        if update.examples:
            blob: Blob = yield actions.KeepModel(turn.round, member.index)
            state.buffer.held.append(Held.of(name, turn, update, blob))
            admission.note_moves([open_.moves[name]], state.metrics)
        member.count(update, turn.start, open_.number)
        del state.buffer.turns[name]
        open_.release(name)

    def _find_outliers_of(self, open_: OpenRound) -> dict[str, str]:
        """Among each site's latest update."""
        return admission.find_outliers(open_.reports, open_.moves, self.state.metrics)

    def _close_buffer(self, open_: OpenRound) -> Steps[None]:
        state, held = self.state, self.state.buffer.held
        updates = {each.site: each.update for each in held}
        total, sites = self._federation_size()
        contributors = [
            Contributor(each.update.examples, max(1, each.update.steps)) for each in held
        ]
        part = len(held) / sites
        closing = GlobalRound(open_.number, self.job.local.lr, contributors, total, 1, part=part)
        shares = list(self._shares(held, total, part))
        following: NextGlobal | Diverged = yield actions.Aggregate(
            actions.Stale(held, shares), closing
        )
        state.buffer.held = []
        if isinstance(following, Diverged):
            raise self.selection.diverged(str(following))
        losses = {x: Score(y.train_loss, y.examples) for x, y in updates.items() if has_losses(y)}
        following.checkpoint.scores.columns |= {TRAIN_LOSS: losses} if losses else {}
        self.selection.admit(following.checkpoint, None)
        state.algorithm = following.algorithm
        for name in updates.keys() & state.members.sites.keys():
            state.members.sites[name].keep_personal(state.model.kept())
        recording.open_lines(state, open_, updates, self._seconds_since_close())
        line = state.metrics.unscored
        assert line
        line.workers, line.missing = [each.site for each in held], []
        line.ages = [open_.number - each.turn.round for each in held]
        open_.bytes_up = open_.bytes_down = 0
        for name in list(open_.rejected):  # each may try again from the new global
            state.buffer.turns.pop(name, None)
            open_.release(name)
        yield from self.selection.commit()
        self.selection.ranking.require_metric(is_over=False)

    def _shares(self, held: Iterable[Held], total: float, part: float) -> Iterable[float]:
        for each in held:
            rounds = self.state.round + 2 - each.turn.round
            yield each.update.examples / total * age_factor(rounds * part)
