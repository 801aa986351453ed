"""A site's own privacy budget, on its own disk, whatever the coordinator remembers or claims."""

from pathlib import Path

from pydantic import BaseModel

from fedstride.common import files, state
from fedstride.common.accounting import Ledger, Mechanism
from fedstride.common.logs import log
from fedstride.common.privacy_settings import Guarantee


class _Record(BaseModel):
    total: Ledger = Ledger()
    runs: dict[str, Ledger] = {}
    last: str = ""
    """The digest of the update that was charged last, which is free to send again."""

    def of(self, run: str) -> Ledger:
        return self.runs.get(run, Ledger())

    def plus(self, run: str, cost: tuple[Mechanism, int]) -> "_Record":
        runs = self.runs | {run: self.of(run).plus(*cost)}
        return _Record(total=self.total.plus(*cost), runs=runs)


class Budget:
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
        files.write_record(self._path, record)
        state.remember(self._path)
        log.info("epsilon %.3g of %g is spent", record.of(run).epsilon(job.delta), job.epsilon)
        return True

    def has_paid_for(self, digest: str) -> bool:
        return self._read().last == digest

    def epsilon(self, run: str, delta: float) -> float:
        return self._read().of(run).epsilon(delta)

    def _read(self) -> _Record:
        state.refuse_loss(self._path)
        return files.read_record(self._path, _Record) if self._path.exists() else _Record()
