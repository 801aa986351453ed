"""Takes a worker's update or tally through a secure sum."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedstride.common.logs import log
from fedstride.common.privacy import masks
from fedstride.common.privacy.masks import Mask, weight
from fedstride.common.scoring.tally import Tally
from fedstride.common.storage.blobs import Blob, Bytes, map_file
from fedstride.common.tensors.deltas import lengths, shares
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.privacy.masking import Masker, Unsafe
from fedstride.worker.privacy.opened_sums import OpenedSums, subjects_of
from fedstride.worker.privacy.peers import PeerChecks
from fedstride.worker.privacy.policy import SitePolicy
from fedstride.worker.privacy.signing import SigningKey
from fedstride.worker.privacy.views import AgreedFiles, Views, scores_own_model
from fedstride.worker.storage.outbox import Payload, Upload
from fedstride.worker.storage.store import GlobalStore, download_anchor
from fedstride.worker.training.session import Make, Session, Work

_ROUNDING = 1e-3  # of a move's length: updates that are closer count as the same


class Masking:
    """The update filters of secure aggregation, and the answers to its later phases."""

    def __init__(self, store: GlobalStore, state: WorkerFolder, policy: SitePolicy) -> None:
        self._store, self._openings = store, OpenedSums(state.openings)
        self._checks = PeerChecks(SigningKey.read(state), policy)
        self._views, self._agreed = Views(store), AgreedFiles(store) if policy.pins else None
        self._masked: MaskedUpdate | None = None

    def vet(
        self, session: Session, assignment: pb.Assignment, download: Callable[[Blob], Path]
    ) -> pb.Assignment:
        """The assignment, with no file that the site's pinned peers would not have agreed to."""
        initial = Blob.if_named(assignment.initial_personal)
        if initial and self._checks.signs and session.fixed_point:
            download(initial)  # for its digest, even if the site has personal tensors by now
        if not self._agreed or scores_own_model(session, assignment):
            return assignment
        download_anchor(assignment.anchor, download)  # first, so that its mark is checked too
        return self._agreed.restrict(assignment)

    def reseed(self, work: Work, make: Make) -> Payload:
        """Train again by other draws if another run opened this update, so it can join any sum."""
        opened, round_id, start = make(), work.assignment.round_id, work.inputs.start
        if not self._openings.is_of_another_run(round_id, start, opened):
            return opened
        first = self._store.find(work.save(opened.tensors))
        assert first
        opened = Payload(opened.update, [map_file(first)])
        again = work.session.train(work, f"{round_id.run} {work.session.run_info.site.index}")
        if not again.tensors:
            return again
        apart = lengths(work.session.packing, first, again.tensors)["trainable"]
        return again if apart > _ROUNDING * work.length(opened) else opened

    def note_view(self, work: Work, make: Make) -> Payload:
        """Note in the report what it was made from, so that one which is resent still says so."""
        payload = make()
        is_masked = payload.tensors or (payload.update.tally.layout and not work.assignment.train)
        if self._checks.signs and is_masked and not payload.update.keys.HasField("view"):
            payload.update.keys.view.CopyFrom(self._views.of(work))
        return payload

    def announce(self, work: Work, make: Make) -> Payload:
        """Hold the tensors or the tally back, and report public keys in their place."""
        masked, round_id = self._masked, work.assignment.round_id
        if not masked or masked.is_used or masked.round_id != round_id:
            self.forget()
            payload = self.note_view(work, make)  # one may be saved from before it had a key
            if work.assignment.train:  # no tally may leave beside an update, where nothing masks it
                payload.update.ClearField("tally")
            if not (payload.tensors or payload.update.tally.layout):
                return payload
            start = self._store.path(Blob.from_proto(work.assignment.start))
            masked = self._masked = MaskedUpdate(payload, start, work, self._checks)
        return masked.announcement()

    def answer(self, question: pb.SecureSumRequest) -> Upload:
        if self._masked and self._masked.can_answer(question):
            return self._masked.answer(question, self._openings, self._agreed)
        lost = pb.SecureSumAnswer(round_id=question.round_id, phase=question.phase, restarted=True)
        return Upload(pb.UploadPart(secure_sum_answer=lost))

    def forget(self) -> None:
        self._masked = None


class MaskedUpdate:
    """One update or tally, with the secrets of one attempt at its sum."""

    def __init__(self, payload: Payload, start: Path, work: Work, checks: PeerChecks) -> None:
        session, self.round_id = work.session, work.assignment.round_id
        assert session.fixed_point
        self._report, self._index = payload.update, session.run_info.site.index
        self._trained_from, self._demand = start if payload.tensors else None, checks.demand
        self._encode: Callable[[float, Sequence[Mask]], Iterator[Bytes]]
        if payload.tensors:
            encode = session.fixed_point.encode
            self._encode = partial(encode, start, payload.tensors, sums=work.sums)
            self._subjects = subjects_of(self.round_id, start, payload)
        else:
            self._encode = partial(_masked_tally, payload.update.tally)
            # Whatever the bins, since finer ones add up to coarser ones.
            model = f"{start.name} {work.assignment.personal.digest}"
            self._subjects = [f"{self.round_id.run} tally {model}"]
        self._masker = Masker(self._index, weight(self._report), checks, self._report.keys.view)

    @property
    def is_used(self) -> bool:
        """Whether its keys have been shared, so that they serve no other attempt."""
        return self._masker.peers is not None

    def announcement(self) -> Payload:
        update = pb.Update(demand=self._demand if self._demand.ByteSize() else None)
        update.MergeFrom(self._report)
        update.keys.CopyFrom(self._masker.keys)
        if update.tally.words:
            update.tally.ClearField("words")
        return Payload(update, [])

    def can_answer(self, question: pb.SecureSumRequest) -> bool:
        """Whether the question is for these keys, and not those of an earlier process."""
        is_listed = any(peer.keys == self._masker.keys for peer in question.peers.peers)
        return question.round_id == self.round_id and (is_listed or self.is_used)

    def answer(
        self, question: pb.SecureSumRequest, openings: OpenedSums, agreed: AgreedFiles | None
    ) -> Upload:
        reply, tensors = pb.SecureSumAnswer(round_id=self.round_id, phase=question.phase), None
        masker, survivors = self._masker, set(question.survivors)
        try:
            if question.phase == pb.SHARE:
                reply.shares.CopyFrom(masker.share(question.peers))
            elif question.phase == pb.MASK:
                # Once it is sent, the others can open the sum without this worker's consent.
                senders = set(question.inbox.shares)
                openings.check(self._subjects, senders, masker.signers(senders))
                own_masks = masker.masks(question.inbox)
                if agreed and self._trained_from:
                    agreed.mark(self._report, self.round_id.round, self._trained_from)
                reply.shares.SetInParent()
                tensors = _Regenerated(partial(self._encode, self._share(), own_masks))
            elif question.phase == pb.CONFIRM:
                reply.shares.CopyFrom(masker.confirm(survivors))
            else:
                revealed = masker.reveal(survivors, question.signatures.shares)
                openings.record(self._subjects, survivors, masker.signers(survivors))
                reply.shares.CopyFrom(revealed)
        except Unsafe as refusal:
            reply.refusal = str(refusal)
            log.warning("round %d: this site refuses the sum: %s", self.round_id.round, refusal)
        return Upload(pb.UploadPart(secure_sum_answer=reply), tensors or ())

    def _share(self) -> float:
        assert self._masker.peers is not None
        examples = {peer.index: peer.examples for peer in self._masker.peers.peers}
        return shares(examples)[self._index]


def _masked_tally(tally: pb.Tally, _: float, own_masks: Sequence[Mask]) -> Iterator[Bytes]:
    words = Tally.unpack(tally.layout, tally.words).words.astype("u8")
    masks.apply(own_masks, 0, words)
    yield words.view("u1").data


@dataclass(frozen=True)
class _Regenerated:
    """Bytes that are made a block at a time as they are sent, and anew if they are sent again."""

    make: Callable[[], Iterator[Bytes]]

    def __iter__(self) -> Iterator[Bytes]:
        return self.make()
