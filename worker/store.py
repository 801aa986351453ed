"""The globals on a worker's disk: the round's own, and the anchor.

Each is named by its digest, so one from another run or an abandoned round is never mistaken
for the one that an assignment names.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path

from fedstride.common import files
from fedstride.common.arrival import Arrival, Spares
from fedstride.common.blobs import Blob, Bytes, save
from fedstride.common.errors import SharedError


class GlobalStore:
    def __init__(self, folder: Path) -> None:
        self._folder = files.make_folder(folder)
        self._spares = Spares()
        self._mismatched: Blob | None = None
        self.durable: Future[None] = files.in_background(lambda: None)
        """Done when all that was obtained is on the disk; training need not wait for that."""

    def path(self, blob: Blob) -> Path:
        return self._folder / blob.digest

    def find(self, blob: Blob, beside: Blob | None = None) -> Path | None:
        """Only if it is whole."""
        path = self._folder / (_prefix(beside) + blob.digest)
        return path if blob.is_at(path) else None

    def put(self, pieces: Iterable[Bytes], beside: Blob | None = None) -> Blob:
        """What is put `beside` a global is kept for as long as that global is."""
        return save(self._folder, pieces, _prefix(beside))

    def obtain(self, blob: Blob, download: Callable[[int], Iterable[Bytes]]) -> Path:
        """`download` gives the chunks from an offset. What it gave before it raised is kept."""
        path = self.path(blob)
        is_whole = blob.is_at(path)
        while not is_whole:
            is_whole = self._complete(path.with_suffix(".part"), blob, download)
        self.durable.result()
        self.durable = files.in_background(lambda: files.sync(path, self._folder))
        return path

    def keep_only(self, blobs: Iterable[Blob]) -> None:
        self.durable.result()
        digests = {blob.digest for blob in blobs}
        self._spares.restock(path for path in self._folder.iterdir() if path.stem not in digests)

    def _complete(self, part: Path, blob: Blob, download: Callable[[int], Iterable[Bytes]]) -> bool:
        arrival, flusher = Arrival(part, blob.size, self._spares), files.Flusher(part)
        try:
            for chunk in download(arrival.resumed_at):
                arrival.add(chunk)
                flusher.note(len(chunk))
                if arrival.tally.size > blob.size:
                    break
        finally:
            arrival.settle()
            flusher.wait()
        if arrival.tally.blob() == blob:
            part.replace(part.with_suffix(""))
            self._mismatched = None
            return True
        part.unlink()
        # The first time, the damage may lie in what an earlier process had left on this disk.
        if not arrival.resumed_at or self._mismatched == blob:
            raise SharedError(
                "The global that the coordinator sent does not match its digest. Restart the "
                "coordinator, which will check its own copy."
            )
        self._mismatched = blob
        return False


def _prefix(beside: Blob | None) -> str:
    return f"{beside.digest}." if beside else ""
