"""Records a site's jobs, and each thing that leaves the site before it does."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, Bytes, Hasher
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.audit.chain import Chain, Fields, hash_of
from fedstride.worker.audit.entries import describe_job, describe_upload
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.storage.outbox import Upload


class Audit:
    """The audit log of a locked folder. Threads may share one, and processes may each have one.

    Only `upload` uses another thread, so a process that calls the rest can still fork.
    """

    def __init__(self, folder: WorkerFolder) -> None:
        self._chain = Chain(folder.audit, folder.audit_head)
        self._run = ""  # empty if this process has no job open

    def job(self, run_info: pb.RunInfo, code: pb.Code | None, *, approval: str = "") -> None:
        """Record a job, unless it is the last one recorded. A script has no `code`."""
        entry, self._run = describe_job(run_info, code, approval), run_info.run
        self._record("job", entry, key=hash_of(repr(entry).encode())[:32])

    def message(self, kind: str, text: str) -> None:
        """Record a text that is about to leave. An empty one is not recorded."""
        if text := _encodable(text):
            blob = Blob.of([text.encode()])
            entry = {"run": self._run, "kind": kind, "size": blob.size, "digest": blob.digest}
            self._record("message", entry | {"text": text})

    def end(self, failure: str) -> None:
        """Record the job's end. `failure` is empty if the job is done."""
        self._record("end", {"run": self._run, "failure": _encodable(failure)})
        self._run = ""

    @contextmanager
    def upload(self, upload: Upload, *, is_resend: bool = False) -> Iterator[RecordedUpload]:
        """Record an upload, and put the chain's head into its update. Send it within this."""
        recorded = RecordedUpload(self._chain, upload, is_resend)
        try:
            yield recorded
        finally:
            recorded.close()

    def _record(self, event: str, entry: Fields, key: str = "") -> None:
        if self._chain.append(event, lambda _: entry, key):
            self._chain.sync(fully=True)


def _encodable(text: str) -> str:
    """A file's name may hold lone surrogates, which JSON readers refuse."""
    return text.encode(errors="replace").decode()


class RecordedUpload:
    """An upload whose entry is written. Its tensors are hashed once, for the log and the wire.

    Masked tensors are made as they are sent, so their digest follows in an entry of its own.
    """

    def __init__(self, chain: Chain, upload: Upload, is_resend: bool) -> None:
        self._chain, self._tensors = chain, upload.tensors
        self._sent, self._lock = 0, threading.Lock()
        self._is_pending = not isinstance(upload.tensors, Sequence)
        self.blob = Blob.of(upload.tensors) if upload.tensors and not self._is_pending else None
        """Of the tensors. That of masked ones is known once they have been read to their end."""
        self.durable: Future[None] = Future()
        """Done when the entry is on the disk. Only the closing part waits for that."""

        def describe(head: str) -> Fields:
            if upload.first.HasField("update"):
                upload.first.update.audit = head
            self._entry = describe_upload(upload, self.blob) | {"resend": is_resend}
            return self._entry

        chain.append("upload", describe)
        if upload.tensors:
            self.durable = files.in_background(chain.sync)
        else:
            chain.sync()
            self.durable.set_result(None)

    def tensors(self) -> Iterable[Bytes]:
        return self._hash_in_passing() if self._is_pending else self._tensors

    def close(self) -> None:
        """Record how much was read of masked tensors that never reached their end."""
        self._record_tensors(None)
        self.durable.result()

    def _hash_in_passing(self) -> Iterator[Bytes]:
        hasher = Hasher()
        for piece in self._tensors:
            hasher.add(piece)
            self._sent = max(self._sent, hasher.size)
            yield piece
        self._record_tensors(hasher.blob())

    def _record_tensors(self, blob: Blob | None) -> None:
        """This may run on a thread of gRPC's, so a failure is raised by `durable`."""
        with self._lock:
            if not self._is_pending or self.durable.exception():
                return
            entry = {key: self._entry[key] for key in ("run", "round", "attempt", "kind")}
            entry |= {"size": self._sent, "digest": blob and blob.digest}

            def write() -> None:
                self._chain.append("tensors", lambda _: entry)
                self._chain.sync()

            self.durable = files.in_background(write)
            self.blob, self._is_pending = blob, False
