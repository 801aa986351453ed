"""The globals on a worker's disk: the round's own, and the anchor.

Each is named by its digest, so one from another run or an abandoned round is never mistaken
for the one that an assignment names.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from fedstride.common import files
from fedstride.common.blobs import CHUNK, Blob, Bytes, Tally, read_chunks, save
from fedstride.common.errors import FedstrideError


class GlobalStore:
    def __init__(self, folder: Path) -> None:
        self._folder = files.make_folder(folder)
        self._flusher = ThreadPoolExecutor(1)
        self._flushes: list[Future[None]] = []

    def find(self, blob: Blob, beside: Blob | None = None) -> Path | None:
        """Only if it is whole."""
        path = self._folder / (_prefix(beside) + blob.digest)
        return path if blob.is_at(path) else None

    def put(self, pieces: Iterable[Bytes], beside: Blob | None = None) -> Blob:
        """What is put `beside` a global is kept for as long as that global is."""
        return save(self._folder, pieces, _prefix(beside))

    def obtain(self, blob: Blob, download: Callable[[int], Iterable[bytes]]) -> Path:
        """`download` gives the chunks from an offset. What it gave before it raised is kept."""
        path = self._folder / blob.digest
        is_whole = blob.is_at(path)
        while not is_whole:
            is_whole = self._complete(path.with_suffix(".part"), blob, download)
        self._flushes += [self._flusher.submit(files.sync, each) for each in (path, self._folder)]
        return path

    def wait_until_durable(self) -> None:
        """A global must be on the disk before an update can make it the anchor."""
        while self._flushes:
            self._flushes.pop().result()

    def keep_only(self, blobs: Iterable[Blob]) -> None:
        self.wait_until_durable()
        digests = {blob.digest for blob in blobs}
        for path in self._folder.iterdir():
            if path.stem not in digests:
                path.unlink()

    def _complete(self, part: Path, blob: Blob, download: Callable[[int], Iterable[bytes]]) -> bool:
        tally = Tally()
        with files.open_private(part, "ab") as file:
            resumed_at = file.truncate(file.tell() - file.tell() % CHUNK)
            for chunk in read_chunks(part):
                tally.add(chunk)
            for chunk in download(resumed_at):
                tally.add(chunk)
                if tally.size > blob.size:
                    break
                file.write(chunk)
        if tally.blob() == blob:
            part.replace(part.with_suffix(""))
            return True
        part.unlink()
        if not resumed_at:
            raise FedstrideError(
                "The global that the coordinator sent does not match its digest. Restart the "
                "coordinator, which will check its own copy."
            )
        return False


def _prefix(beside: Blob | None) -> str:
    return f"{beside.digest}." if beside else ""
