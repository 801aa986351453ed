"""Keeps globals and site state on a worker's disk, and finds those that an assignment names.

Each is named by its digest, so one from another run or an abandoned round is never mistaken
for the one that an assignment names. Site state is always flushed to the disk, and a global only
if the coordinator might be unable to send it again.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from fedstride.common.errors import SharedError
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, Bytes, save
from fedstride.common.storage.partial_file import PartialFile, SpareFiles
from fedstride.common.tensors.compression import Codec
from fedstride.common.tensors.packing import Packing
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.training.hooks import Inputs

type Find = Callable[[Blob], Path | None]
"""Gives a blob that the site holds, if it is whole."""


class Lost(Exception):
    """The site no longer holds a model that it trained by itself."""


class GlobalStore:
    def __init__(self, state: WorkerFolder) -> None:
        self._state, self._folder = state, files.make_folder(state.globals)
        self._run = state.run.read_text() if state.run.exists() else ""
        self._spares = SpareFiles()
        self._mismatched: Blob | None = None
        self.durable: Future[None] = files.in_background(lambda: None)
        """Done when all that `flush` was given is on the disk; training need not wait for that."""

    def begin_run(self, run: str, frozen: Blob) -> None:
        """Delete what another run has left, but for its personal tensors and a shared base."""
        if (run := Blob.of([run.encode()]).digest) != self._run:
            if self._run:
                self.durable.result()
                files.keep_only(self._folder, {frozen.digest})
            files.write_file(self._state.run, run.encode())
            self._run = run

    def keep_personal(self, blob: Blob) -> None:
        """Move what only this site holds to where it outlasts other runs: this one may resume."""
        kept = files.make_folder(self._state.personal) / f"{self._run}.{blob.digest}"
        for path in self._folder.glob(f"*.{blob.digest}"):
            path.replace(kept)
            files.sync(kept.parent)

    def path(self, blob: Blob) -> Path:
        return self._folder / blob.digest

    def find(self, blob: Blob) -> Path | None:
        """The blob's file, if it is here and whole, by itself or beside any global."""
        if blob.is_at(path := self.path(blob)):
            return path
        return next(filter(blob.is_at, self.own_files(blob)), None)

    def own_files(self, blob: Blob) -> list[Path]:
        """The files of this digest that the site made itself. No download is among them."""
        folders = self._folder, self._state.personal
        return [path for folder in folders for path in folder.glob(f"*.{blob.digest}")]

    def put(self, pieces: Iterable[Bytes], beside: Blob | None = None) -> Blob:
        """Store a blob. One that is put `beside` a global is durable, and kept as long as that."""
        if beside:
            return save(self._folder, pieces, f"{beside.digest}.")
        return save(self._folder, pieces, flush="never")

    def obtain(self, blob: Blob, download: Callable[[int], Iterable[Bytes]]) -> Path:
        """The blob's file, completed by `download`, which gives the chunks from an offset."""
        path = self.path(blob)
        is_whole = blob.is_at(path)
        while not is_whole:
            is_whole = self._complete(path.with_suffix(".part"), blob, download)
        return path

    def flush(self, *paths: Path) -> None:
        """Begin to put these files on the disk."""
        self.durable.result()
        self.durable = files.in_background(files.sync, *paths, self._folder)

    def keep_only(self, blobs: Iterable[Blob]) -> None:
        self.durable.result()
        digests = {blob.digest for blob in blobs}
        paths = [*self._folder.iterdir(), *self._state.personal.glob(f"{self._run}.*")]
        self._spares.restock(path for path in paths if digests.isdisjoint(path.name.split(".")))

    def _complete(self, part: Path, blob: Blob, download: Callable[[int], Iterable[Bytes]]) -> bool:
        incoming = PartialFile(part, blob.size, self._spares)
        try:
            for chunk in download(incoming.resumed_at):
                incoming.add(chunk)
                if incoming.hasher.size > blob.size:
                    break
        finally:
            incoming.settle()
        if incoming.hasher.blob() == blob:
            part.replace(part.with_suffix(""))
            self._mismatched = None
            return True
        part.unlink()
        # The first time, the damage may lie in what an earlier process had left on this disk.
        if not incoming.resumed_at or self._mismatched == blob:
            raise SharedError(
                "The global that the coordinator sent does not match its digest. Restart the "
                "coordinator, which will check its own copy."
            )
        self._mismatched = blob
        return False


def find_inputs(
    assignment: pb.Assignment, start: Path, fetch: Callable[[Blob], Path], find: Find
) -> Inputs:
    """Look up the files that an assignment names. `fetch` gives one of the coordinator's."""

    def held(what: str, named: pb.Blob) -> Path | None:
        path = find(blob) if (blob := Blob.if_named(named)) else None
        if blob and not path:
            text = "the %s is damaged or missing, so round %d does without (%s)"
            log.warning(text, what, assignment.round_id.round, blob.digest)
        return path

    shared, arrays = (fetch(blob) if blob else None for blob in _sent(assignment))
    state = {name: held(name, blob) for name, blob in assignment.anchor.state.items()}
    state["personal"] = held("file of personal tensors", assignment.personal)
    if not state["personal"] and (initial := Blob.if_named(assignment.initial_personal)):
        state["personal"] = fetch(initial)
    if assignment.start_is_own and assignment.HasField("personal") and not state["personal"]:
        raise Lost
    found = {name: path for name, path in state.items() if path}
    return Inputs(start, held("anchor", assignment.anchor.blob), shared, found, arrays)


def download_anchor(anchor: pb.Anchor, download: Callable[[Blob], Path]) -> Path | None:
    """The anchor's file, downloaded again if it is lost or damaged. None if it cannot be."""
    if anchor.downloadable:
        with suppress(SharedError):  # the coordinator's copy is lost or damaged too
            return download(Blob.from_proto(anchor.blob))
    return None


def _sent(assignment: pb.Assignment) -> list[Blob | None]:
    """What the algorithm sends beside the global."""
    return [Blob.if_named(assignment.shared), Blob.if_named(assignment.arrays)]


class InputFiles:
    """Downloads or rebuilds what one assignment names, and saves the site's state beside it."""

    def __init__(
        self, store: GlobalStore, assignment: pb.Assignment, download: Callable[[Blob], Path]
    ) -> None:
        self._store, self._assignment, self._download = store, assignment, download
        self._start = Blob.from_proto(assignment.start)
        self._anchor = Blob.if_named(assignment.anchor.blob)

    def gather(self, packing: Packing, frozen: Blob) -> Inputs:
        """Get the files. Before training, delete those that no assignment can name any more."""
        assignment, store = self._assignment, self._store
        start = (
            self._rebuild(packing, self._start, assignment.deltas) if assignment.deltas else None
        )
        if assignment.start_is_own and not (start := store.find(self._start)):
            raise Lost
        if assignment.train:  # or else a round may still be open, and need all that is here
            personal = map(Blob.if_named, [assignment.initial_personal, *assignment.retained])
            named = self._start, self._anchor, frozen, *_sent(assignment), *personal
            store.keep_only(filter(None, named))
        start = start or self._download(self._start)
        inputs = find_inputs(assignment, start, self._download, self._find)
        if not assignment.start_is_kept:
            store.flush(start, *inputs.state.values())
        return inputs

    def save(self, pieces: Iterable[Bytes]) -> Blob:
        return self._store.put(pieces, beside=self._start)

    def _find(self, blob: Blob) -> Path | None:
        path = self._store.find(blob)
        if not path and blob == self._anchor:
            return download_anchor(self._assignment.anchor, self._download)
        return path

    def _rebuild(self, packing: Packing, wanted: Blob, deltas: Sequence[pb.Delta]) -> Path | None:
        """Apply deltas to the newest global held. Together they are smaller than a whole one."""
        if (path := self._store.find(wanted)) or not deltas:
            return path
        last = deltas[-1]
        if base := self._rebuild(packing, Blob.from_proto(last.base), deltas[:-1]):
            difference = self._download(Blob.from_proto(last.difference))
            self._store.put(Codec(packing, last.bits).apply(base, difference))
        return self._store.find(wanted)
