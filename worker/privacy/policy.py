"""What a site's owner requires of a job, and the privacy budget that the site keeps itself."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedstride.common.errors import SharedError
from fedstride.common.job.schema import Guarantee, Privacy
from fedstride.common.logs import log
from fedstride.common.privacy.accounting import Ledger, Mechanism
from fedstride.common.storage import files, folder
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.packing import Packing


@dataclass(frozen=True)
class SitePolicy:
    secure_aggregation: bool = False
    per_example: Guarantee | None = None
    """The limit on all jobs of this state folder together."""
    allows_cross_site: bool = False
    """Whether the model that the site trains alone may travel to the others."""
    pins: frozenset[bytes] = frozenset()
    """The signing keys of the only sites that count as its peers in a secure sum."""
    min_peers: int = 0
    """The fewest sites in a secure sum, itself included."""
    shares_tracebacks: bool = False
    """Whether the coordinator is sent the whole traceback of a failure, which may quote data."""

    def check(self, offered: Privacy) -> None:
        if (
            self.secure_aggregation or self.pins or self.min_peers
        ) and not offered.secure_aggregation:
            raise SharedError(
                "This site requires secure aggregation, and the job does not set "
                "privacy.secure_aggregation = true."
            )
        wanted, given = self.per_example, offered.per_example
        if wanted and not (
            given and given.epsilon <= wanted.epsilon and given.delta <= wanted.delta
        ):
            has = f"epsilon = {given.epsilon:g} and delta = {given.delta:g}" if given else "none"
            raise SharedError(
                f"This site requires privacy.per_example with epsilon at most {wanted.epsilon:g} "
                f"and delta at most {wanted.delta:g}, and the job has {has}."
            )


NO_POLICY = SitePolicy()


def require_still_buffers(packing: Packing, start: Path, update: Iterable[Bytes]) -> None:
    """Raise if training changed a buffer: no noise covers those, so it must not leave the site."""
    for span, piece in packing.split(update):
        if span.role == "buffer" and piece != (before := span.read(start)):
            first = int((np.frombuffer(piece, "u1") != np.frombuffer(before, "u1")).argmax())
            name = packing.name_at(span, first * span.numbers // span.size)
            raise SharedError(changed_buffer(name))


def changed_buffer(name: str) -> str:
    return (
        f"Training changed the buffer {name}, which differential privacy cannot cover. In place of "
        "BatchNorm, use GroupNorm or LayerNorm."
    )


class _Record(BaseModel):
    total: Ledger = Ledger()
    runs: dict[str, Ledger] = {}
    last: str = ""
    """The digest of the update that was charged last, which is free to send again."""

    def of(self, run: str) -> Ledger:
        return self.runs.get(run, Ledger())

    def plus(self, run: str, cost: tuple[Mechanism, int]) -> _Record:
        runs = self.runs | {run: self.of(run).plus(*cost)}
        return _Record(total=self.total.plus(*cost), runs=runs)


class Budget:
    """What the site has spent, on its disk. `limit` is its owner's, for all runs together."""

    def __init__(self, path: Path, limit: Guarantee | None) -> None:
        self._path, self._limit = path, limit

    def allows(self, run: str, job: Guarantee, cost: tuple[Mechanism, int] | None) -> bool:
        """Whether the job's limit and the owner's would both hold after this `cost`."""
        record = self._read().plus(run, cost) if cost else self._read()
        is_within_limit = not self._limit or record.total.is_within(self._limit)
        return is_within_limit and record.of(run).is_within(job)

    def spend(self, run: str, job: Guarantee, cost: tuple[Mechanism, int], digest: str) -> bool:
        """Charge for an update, durably, before it leaves. False if a limit forbids it."""
        if not self.allows(run, job, cost):
            return False
        record = self._read().plus(run, cost)
        record.last = digest
        self._write(record, run, job)
        return True

    def has_paid_for(self, digest: str) -> bool:
        return self._read().last == digest

    def epsilon(self, run: str, delta: float) -> float:
        return self._read().of(run).epsilon(delta)

    def _read(self) -> _Record:
        folder.refuse_loss(self._path)
        return files.read_record(self._path, _Record) if self._path.exists() else _Record()

    def _write(self, record: _Record, run: str, job: Guarantee) -> None:
        files.write_record(self._path, record)
        folder.remember(self._path)
        log.info("epsilon %.3g of %g is spent", record.of(run).epsilon(job.delta), job.epsilon)


class SimulatedBudget(Budget):
    """Of one run, in memory. The simulator stores its `ledger` in run.json."""

    def __init__(self, run: str, ledger: Ledger) -> None:
        self._run, self.ledger, self._limit = run, ledger, None

    def _read(self) -> _Record:
        return _Record(runs={self._run: self.ledger})

    def _write(self, record: _Record, run: str, job: Guarantee) -> None:
        self.ledger = record.of(run)
