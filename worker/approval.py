"""The jobs that wait for a site's owner, and what the owner has decided. It imports no torch."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from fedstride.common.errors import FedstrideError
from fedstride.common.job.bundle import Bundle
from fedstride.common.storage import files
from fedstride.worker.folder import WorkerFolder

_SHORTEST = 8  # characters of a digest that an owner must give


class Request(BaseModel):
    """All that an approval covers."""

    name: str
    run: str
    rounds: int
    recipe: dict[str, Any]
    describes: bool
    shares_tracebacks: bool
    task: str
    code_digest: str
    data: str | None
    is_brought: bool
    """Whether the code came from the coordinator, and is not the site's own."""
    is_adapted: bool
    source: Bundle | None
    """None for an installed module."""

    @property
    def digest(self) -> str:
        """SHA-256. The comments of the site's own files may change, but no byte of brought ones."""
        content = self.model_dump_json(exclude=None if self.is_brought else {"source"})
        return hashlib.sha256(content.encode()).hexdigest()


class _Decision(BaseModel):
    digest: str
    verdict: Literal["approved", "rejected"]


class Approvals:
    def __init__(self, folder: WorkerFolder) -> None:
        self._folder = folder.approvals
        self._pending, self._last = self._folder / "pending.json", self._folder / "approved.json"
        self._decision = self._folder / "decision.json"
        self.for_review = self._folder / "pending"
        """The files of the job that waits."""
        self.approved_code = self._folder / "code"

    def pending(self) -> Request | None:
        request = _read(self._pending, Request)
        return None if not request or self.verdict(request) else request

    def last_approved(self) -> Request | None:
        return _read(self._last, Request)

    def verdict(self, request: Request) -> str | None:
        decision, last = _read(self._decision, _Decision), self.last_approved()
        if decision and decision.digest == request.digest:
            return decision.verdict
        return "approved" if last and last.digest == request.digest else None

    def ask(self, request: Request) -> None:
        files.make_folder(self._folder)
        if request.source and request.is_brought:
            request.source.unpack(self.for_review)
        files.write_record(self._pending, request)

    def withdraw(self) -> None:
        """The job is over, or has changed. One that was rejected may be asked for again."""
        for path in (self._pending, self._decision):
            path.unlink(missing_ok=True)
        files.remove_folder(self.for_review)

    def decide(self, digest: str, verdict: Literal["approved", "rejected"]) -> Request:
        if not (request := self.pending()):
            raise FedstrideError("No job is waiting for approval. A worker asks under --ask.")
        if len(digest) < _SHORTEST or not request.digest.startswith(digest.lower()):
            raise FedstrideError(
                f"{digest} is not the digest of the job that waits, which may have changed. Read "
                f"it with `fedstride pending`, and give at least {_SHORTEST} characters."
            )
        if verdict == "approved":
            files.write_record(self._last, request)
        files.write_record(self._decision, _Decision(digest=request.digest, verdict=verdict))
        return request


def _read[Record: BaseModel](path: Path, kind: type[Record]) -> Record | None:
    """None if it is missing or damaged, which can only lead to asking again."""
    with suppress(FileNotFoundError, FedstrideError):
        return files.read_record(path, kind)
    return None
