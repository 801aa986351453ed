"""The coordinator's side of one attempt at secure aggregation (Bonawitz et al. 2017). No I/O.

It follows a closed Round, whose reports brought public keys in place of tensors or tallies. Its
phases each ask those who answered the one before: SHARE their secrets, send the MASKed numbers,
CONFIRM the survivors if a site pins its peers, and REVEAL the shares that cancel the masks. Below
the threshold the attempt is given up, and nothing opens.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

from fedstride.common import limits
from fedstride.common.logs import listing, log
from fedstride.common.privacy import demands, masks, shamir
from fedstride.common.privacy.masks import KEY_BYTES, Mask, weight
from fedstride.coordinator.rounds.roster import Roster
from fedstride.coordinator.rounds.round import Close, Halt, Retry, Round, Wait
from fedstride.proto import federation_pb2 as pb

_WANTED = {
    pb.SHARE: "key shares",
    pb.MASK: "masked updates",
    pb.CONFIRM: "confirmations",
    pb.REVEAL: "unmasking shares",
}
_SHARE_SIZES = {
    pb.SHARE: 2 * shamir.SHARE_BYTES + 16,
    pb.CONFIRM: 64,
    pb.REVEAL: shamir.SHARE_BYTES,
}


class SecureSum:
    def __init__(self, round_: Round, roster: Roster, deadline: float | None) -> None:
        self.round, self._roster, self._deadline = round_, roster, deadline
        # An empty site adds nothing, and so hides nothing.
        updates = {name: each for name, each in round_.accepted.items() if each.HasField("keys")}
        self.peers = {
            name: pb.Peer(index=roster.members[name], examples=weight(update), keys=update.keys)
            for name, update in sorted(updates.items(), key=lambda item: roster.members[item[0]])
        }
        empty = len(round_.accepted) - len(updates)
        self.threshold = _threshold(round_, empty, len(roster.members))
        self._demanded_by = ""
        """The site whose demand takes more updates than the round has, if any does."""
        self._meet_demands(updates, round_.quorum - empty)
        self._quorum = max(self.threshold, round_.quorum - empty)
        self._missing = max(0, self.threshold - len(updates))
        """How many more updates the round should have had before it closed."""
        self._listed = pb.Peers(threshold=self.threshold, peers=self.peers.values())
        self.phase, self._since = pb.PHASE_UNSPECIFIED, 0.0
        self._asked: dict[str, None] = {} if self._missing else dict.fromkeys(self.peers)
        self._answers: dict[pb.Phase.ValueType, dict[str, pb.Shares]] = defaultdict(dict)
        self._dropped: dict[str, str] = {}
        self._refusals: dict[str, str] = {}
        self._was_absent: set[str] = set()
        self._is_open = False

    def _meet_demands(self, updates: Mapping[str, pb.Update], quorum: int) -> None:
        """Raise the threshold to what the sites' owners require, as far as these peers allow."""
        peers, round_ = list(self.peers.values()), self.round
        wanted = {name: demands.least_threshold(peers, x.demand) for name, x in updates.items()}
        met = [each for each in wanted.values() if each <= len(peers)]
        self.threshold = max([self.threshold, *met])
        # The other sites will refuse. If the sum needs them, wait for the workers that may help.
        most = len(peers) + len(round_.unanswered)
        within_reach = [(each, name) for name, each in wanted.items() if len(peers) < each <= most]
        if within_reach and round_.trains and len(met) < max(self.threshold, quorum):
            needed, self._demanded_by = min(within_reach)
            self.threshold = max(self.threshold, needed)

    @property
    def phases(self) -> list[pb.Phase.ValueType]:
        is_pinned = any(peer.keys.pins for peer in self.peers.values())
        return [pb.SHARE, pb.MASK, *[pb.CONFIRM] * is_pinned, pb.REVEAL]

    @property
    def survivors(self) -> list[str]:
        """Those whose masked updates came."""
        return [name for name in self.peers if name in self._answers[pb.MASK]]

    @property
    def unanswered(self) -> list[str]:
        return [name for name in self._asked if name not in self._answers[self.phase]]

    def begin(self, phase: pb.Phase.ValueType, now: float) -> list[str]:
        """Start a phase, and return the names of those who are asked."""
        if self.phase:
            self._asked = dict.fromkeys(self._answers[self.phase])
        self.phase, self._since, self._is_open = phase, now, True
        if phase == pb.CONFIRM:  # a site with no key has nothing to add, and may be too old to ask
            keyless = (name for name in self._asked if not self.peers[name].keys.signer)
            self._answers[phase] = {name: pb.Shares() for name in keyless}
        return self.unanswered

    def wants(self, name: str) -> bool:
        is_awaited = name not in self._answers[self.phase] and name not in self._dropped
        return self._is_open and name in self._asked and is_awaited

    def question(self, name: str, round_id: pb.RoundId) -> pb.SecureSumRequest:
        question = pb.SecureSumRequest(round_id=round_id, phase=self.phase)
        index = self.peers[name].index
        if self.phase == pb.SHARE:
            question.peers.CopyFrom(self._listed)
        elif self.phase == pb.MASK:
            for sender, sealed in self._answers[pb.SHARE].items():
                question.inbox.shares[self.peers[sender].index] = sealed.shares[index]
        else:
            question.survivors.extend(self.peers[each].index for each in self.survivors)
            for signed in self._answers[pb.CONFIRM].values() if self.phase == pb.REVEAL else ():
                question.signatures.MergeFrom(signed)
        return question

    def take(self, name: str, reply: pb.SecureSumAnswer) -> None:
        """Record an answer. In the MASK phase, call it once the update is spooled."""
        assert self.wants(name) and reply.phase == self.phase
        subjects = {
            pb.SHARE: [*self.peers],
            pb.MASK: [],
            pb.CONFIRM: [name],
            pb.REVEAL: [*self._answers[pb.SHARE]],
        }
        expected = {
            self.peers[each].index: _SHARE_SIZES[self.phase] for each in subjects[self.phase]
        }
        if reply.restarted:
            self._dropped[name] = "it restarted"
        elif reply.refusal:
            self._refuse(name, reply.refusal[: limits.REASON_LENGTH])
        elif {index: len(share) for index, share in reply.shares.shares.items()} != expected:
            self._refuse(name, "its shares are malformed")
        else:
            self._answers[self.phase][name] = reply.shares

    def _refuse(self, name: str, reason: str) -> None:
        self._dropped[name] = self._refusals[name] = reason

    def advance(self, now: float) -> Wait | Close | Halt | Retry:
        """Drop the absent and the late, then decide. Close means that the phase is over."""
        if self._missing:
            return self._without_enough(now)
        has_updates = self.phase in (pb.CONFIRM, pb.REVEAL)
        least = self.threshold if has_updates else self._quorum
        lacks = least - len(self._answers[self.phase])
        # As in a plain round, the deadline binds only once there are enough without the late.
        is_late = lacks <= 0 and now - self._since > (self._deadline or math.inf)
        for name in filter(self.wants, self._asked):
            excuse = self._roster.absence(name, now) if name in self._roster.members else "revoked"
            if (excuse := excuse or self._roster.declined.get(name)) or is_late:
                self._dropped[name] = excuse or "past the deadline"
        awaited = list(filter(self.wants, self._asked))
        is_enough = self.phase == pb.REVEAL and lacks <= 0
        wanted = _WANTED[self.phase]
        if awaited and not is_enough and len(awaited) >= lacks:
            return Wait(f"{self.round} is waiting for {wanted} from {listing(awaited)}")
        self._is_open = False
        if lacks <= 0:
            return Close()
        # Another attempt would meet the same refusals.
        is_hopeless = len(self.peers) - len(self._refusals) < least
        if masks.OPENED in self._refusals.values() and (is_hopeless or has_updates):
            self._answers[self.phase].clear()  # nobody is asked again, and `open` forgoes the sum
            return Close()
        lost = listing([f"{name} ({why})" for name, why in sorted(self._dropped.items())], most=3)
        reason = f"{self.round} cannot get the {least} {wanted} it needs, without {lost}"
        return Halt(reason) if is_hopeless else Retry(reason)

    def _without_enough(self, now: float) -> Wait | Halt | Retry:
        """Decide on a round that has its quorum, but too few updates to withstand colluders."""
        round_, others = self.round, self.round.unanswered
        needs = f"{round_} needs {self.threshold} updates for its secure sum"
        needs += f", as {self._demanded_by} requires" if self._demanded_by else ""
        if not round_.trains:
            return Halt(f"{round_} needs the tallies of {self.threshold} sites for its secure sum")
        if len(others) < self._missing:
            rejected = [f"{name} ({why})" for name, why in sorted(round_.rejected.items())]
            return Halt(f"{needs}, and can never get them. Rejected: {listing(rejected, most=3)}")
        if absent := [name for name in others if self._roster.absence(name, now)]:
            self._was_absent.update(absent)
            if len(others) - len(absent) < self._missing:
                return Wait(f"{needs}, and is waiting for {listing(absent)}")
        late = [
            name for name in others if name not in self._was_absent and round_.excuse(name, now)
        ]
        if len(others) - len(late) < self._missing:  # they would be late in every attempt
            return Halt(f"{needs}, and did not wait for {listing(late)}; raise workers.quorum")
        return Retry(needs)

    def open(self) -> Close | Halt:
        """Leave the round with its survivors alone, and with what cancels their masks."""
        revealed = sorted(self._answers[pb.REVEAL].items())[: self.threshold]
        if len(revealed) < self.threshold:
            return self._close_empty()
        survivors = {name: self.peers[name] for name in self.survivors}
        context, residue = masks.context_of(self._listed), []
        for name in self._answers[pb.SHARE]:
            peer = self.peers[name]
            secret = shamir.combine(
                {self.peers[holder].index: each.shares[peer.index] for holder, each in revealed}
            )
            if name in survivors and masks.commitment(secret) == peer.keys.commitment:
                residue.append(Mask(secret, -1))
            elif name not in survivors and masks.public(secret) == peer.keys.mask:
                # The dropout's own masks are just the opposite of those left uncancelled.
                residue += masks.pair_masks(peer.index, secret, survivors.values(), context)
            else:
                return Halt(f"the shares of the secret of {name} do not fit together")
        for name in self.peers.keys() - survivors.keys():
            del self.round.accepted[name]
            log.warning("%s went on without %s (%s)", self.round, name, self._dropped[name])
        self.round.residue = residue
        return Close()

    def _close_empty(self) -> Close:
        """Close with no update, since no attempt could open: after a rollback and a revocation."""
        why = "its sum was opened before, over other workers"
        outcome = "leaves the global as it is" if self.round.trains else "pools nothing"
        log.warning("%s %s: %s", self.round, outcome, why)
        self.round.accepted.clear()
        self.round.rejected |= dict.fromkeys(self.peers, "a second sum of this round was refused")
        return Close()


def _threshold(round_: Round, empty: int, members: int) -> int:
    """How many shares give a secret: over half of the round's workers, whether they came or not."""
    # A replacement takes another's place, so only the first draw counts.
    first = min(seat.attempt for seat in round_.seats.values())
    size = max(sum(seat.attempt == first for seat in round_.seats.values()), len(round_.accepted))
    # After a restart only the survivors are seated, and the quorum is all of them.
    return max((size - empty) // 2 + 1, min(round_.quorum - empty, members // 2 + 1))


def keys_defect(keys: pb.Keys) -> str | None:
    """Say why keys are malformed. One bad key would make every other worker refuse."""
    try:
        for key in (keys.sealing, keys.mask):
            masks.agree(bytes(KEY_BYTES), key, b"")
    except ValueError:
        return "it has no keys for secure aggregation"
    return None if len(keys.commitment) == KEY_BYTES else "its keys are malformed"
