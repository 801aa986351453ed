"""The filters that an update passes before it leaves its site, and which of them a job uses.

What each needs of a job, and rules out, is declared in `common.job.conflicts`.
"""

import copy
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedstride.common.job.schema import Guarantee, withhold
from fedstride.common.privacy.accounting import SPENT, Mechanism
from fedstride.common.storage.blobs import Blob, Bytes
from fedstride.common.tensors.compression import Codec
from fedstride.common.tensors.deltas import require_moves
from fedstride.worker.privacy.policy import Budget, require_still_buffers
from fedstride.worker.privacy.secure_sum import Masking
from fedstride.worker.storage.outbox import Outbox, Payload
from fedstride.worker.training.session import Make, Refused, Session, UpdateFilter, Work


def filters_for(
    session: Session, budget: Budget, outbox: Outbox | None = None, masking: Masking | None = None
) -> list[UpdateFilter]:
    """List a job's filters, in order. A simulated site has no `outbox` and no `masking`."""
    recipe, packing, privacy = session.recipe, session.packing, session.recipe.privacy
    masking = masking if privacy.secure_aggregation else None
    codec = Codec.named(recipe.transport.compression, packing)
    is_of_moves = privacy.secure_aggregation or recipe.algorithm.is_robust
    checks = [
        partial(require_still_buffers, packing) if privacy.is_differential else None,
        partial(require_moves, packing) if is_of_moves else None,
        session.fixed_point.defect if session.fixed_point else None,
    ]
    validate = Validate([check for check in checks if check])
    filters: list[UpdateFilter | None] = [
        masking.reseed if masking and session.seeds_training else None,
        Charge(privacy.per_example, budget, outbox, validate) if privacy.per_example else None,
        withhold_statistics if privacy.is_differential else None,
        validate,
        partial(compress, codec) if codec else None,
        masking.note_view if masking else None,
        partial(resend, outbox) if outbox and not privacy.per_example else None,
        masking.announce if masking else None,
    ]
    return [each for each in filters if each]


def withhold_statistics(work: Work, make: Make) -> Payload:
    """Keep at the site all that no noise covers, whatever the coordinator asks for."""
    work.assignment.probe = False
    work.assignment.ClearField("sums")
    withhold((payload := make()).update)
    return payload


@dataclass
class Validate:
    """Withholds tensors that have a defect. A check returns it, or raises if it is permanent."""

    checks: Sequence[Callable[[Path, Iterable[Bytes]], str | None]]

    def __call__(self, work: Work, make: Make) -> Payload:
        payload = make()
        if payload.tensors and (defect := self.defect(work, payload)):
            payload.update.defect = defect
            return Payload(payload.update, [])
        return payload

    def defect(self, work: Work, payload: Payload) -> str | None:
        defects = (check(work.inputs.start, payload.tensors) for check in self.checks)
        sums = work.sums.read(payload.tensors, work.session.packing.size)
        return next(filter(None, defects), None) or work.sums.defect(sums)


def compress(codec: Codec, work: Work, make: Make) -> Payload:
    """Send the difference from the global, and carry what it misses to the next round."""
    update, tensors = make()
    if tensors and work.assignment.train:
        start, owed = work.inputs.start, work.inputs.state.get("residual")
        difference, residual = codec.encode(start, tensors, owed, work.save)
        tensors = [*difference, work.sums.read(tensors, work.session.packing.size)]
        update.state["residual"].CopyFrom(residual.to_proto())
    return Payload(update, tensors)


def resend(outbox: Outbox, work: Work, make: Make) -> Payload:
    """Give the last update again if nothing at all has changed, but for the attempt."""
    assignment = copy.copy(work.assignment)
    assignment.round_id.attempt = 0
    key = _digest(work.session.digest, assignment.SerializeToString(deterministic=True))
    if payload := outbox.find(key):
        return payload
    outbox.clear()
    _, began = work.inputs, time.monotonic()  # downloads are kept, so their time does not count
    outbox.put(key, payload := make(), time.monotonic() - began)
    return payload


@dataclass
class Charge:
    """Pays for a round from the site's budget: once, whatever settings change while it is open."""

    guarantee: Guarantee
    budget: Budget
    outbox: Outbox | None
    validate: Validate

    def __call__(self, work: Work, make: Make) -> Payload:
        cost = work.session.trainer.cost
        payload = self._paid(work, make, cost) if cost and work.assignment.train else make()
        epsilon = self.budget.epsilon(work.assignment.round_id.run, self.guarantee.delta)
        if not payload:
            raise Refused(SPENT, epsilon)
        payload.update.epsilon = epsilon
        return payload

    def _paid(self, work: Work, make: Make, cost: tuple[Mechanism, int]) -> Payload | None:
        """An update that is paid for, or None if the budget does not allow one."""
        budget, outbox, guarantee = self.budget, self.outbox, self.guarantee
        round_id, recipe = work.assignment.round_id, work.session.recipe
        run, start = round_id.run, work.assignment.start.digest
        round_ = _digest(run, round_id.lineage, round_id.round, start)
        training = recipe.seed, recipe.options, recipe.local, recipe.algorithm, guarantee
        key = f"{round_}-{_digest(*training)}"
        saved = outbox.find_paid(f"{round_}-*") if outbox else None
        if outbox and not saved:
            saved = outbox.find_paid_in_format_1(round_id, work.session.packing.size)
        if outbox and saved and budget.has_paid_for(Blob.of(saved.tensors).digest):
            if not budget.allows(run, guarantee, None):  # a limit was lowered since
                return None
            # One that can never count gives way, if other settings may make a better one.
            is_sound = not self.validate.defect(work, saved) and math.isfinite(work.length(saved))
            if is_sound or outbox.find_paid(key):
                return saved
        if not budget.allows(run, guarantee, cost):
            return None
        if (trained := make()).tensors and outbox:
            outbox.put_paid(key, trained)
        is_paid = budget.spend(run, guarantee, cost, Blob.of(trained.tensors).digest)
        return trained if is_paid else None


def _digest(*parts: object) -> str:
    return Blob.of([repr(parts).encode()]).digest
