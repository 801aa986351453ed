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


class Budget:
    def __init__(self, path: Path, limit: Guarantee | None) -> None:
        self._path, self._limit = path, limit

    def spend(self, run: str, job: Guarantee, cost: tuple[Mechanism, int], digest: str) -> bool:
        """Durably, before the update leaves. False if the job's or the owner's limit forbids it."""
        state.refuse_loss(self._path)
        record = files.read_record(self._path, _Record) if self._path.exists() else _Record()
        if record.last == digest:
            return True
        record.total, record.last = record.total.plus(*cost), digest
        own = record.runs[run] = record.runs.get(run, Ledger()).plus(*cost)
        if not own.is_within(job) or (self._limit and not record.total.is_within(self._limit)):
            return False
        files.write_record(self._path, record)
        state.remember(self._path)
        log.info("epsilon %.3g of %g is spent", own.epsilon(job.delta), job.epsilon)
        return True
