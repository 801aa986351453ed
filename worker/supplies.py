"""The files that one assignment names: found on the disk, rebuilt from differences, or fetched."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fedstride.common.blobs import Blob, Bytes
from fedstride.common.compression import Codec
from fedstride.common.logs import log
from fedstride.common.manifest import Packing
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.store import GlobalStore
from fedstride.worker.training import Anchor


class Supplies:
    def __init__(
        self, store: GlobalStore, assignment: pb.Assignment, download: Callable[[Blob], Path]
    ) -> None:
        self._store, self._assignment, self._download = store, assignment, download
        self._start = Blob.from_proto(assignment.start)
        self._anchor = Blob.from_proto(assignment.anchor.blob) if assignment.anchor.round else None

    def start(self, packing: Packing, frozen: Blob) -> Path:
        """The round's global. What no assignment can name any more is deleted."""
        steps = self._assignment.steps
        path = self._rebuild(packing, self._start, steps) if steps else None
        self._store.keep_only(filter(None, [self._start, self._anchor, frozen]))
        return path or self._download(self._start)

    def anchor(self) -> Anchor | None:
        if not (self._anchor and self._assignment.train):
            return None
        number = self._assignment.ticket.round
        if path := self._store.find(self._anchor):
            return Anchor(path, gap=number - self._assignment.anchor.round)
        log.warning("the anchor is damaged or missing, so round %d is plain training", number)
        return None

    def residual(self) -> Path | None:
        if not self._assignment.anchor.HasField("residual"):
            return None
        path = self._store.find(Blob.from_proto(self._assignment.anchor.residual), self._anchor)
        if not path:
            log.warning("the residual of compression is damaged or missing, and starts again at 0")
        return path

    def save_residual(self, pieces: Iterable[Bytes]) -> Blob:
        return self._store.put(pieces, beside=self._start)

    def _rebuild(self, packing: Packing, wanted: Blob, steps: Sequence[pb.Step]) -> Path | None:
        """From the newest global held. The steps on offer are smaller than a whole one."""
        if (path := self._store.find(wanted)) or not steps:
            return path
        last = steps[-1]
        if base := self._rebuild(packing, Blob.from_proto(last.base), steps[:-1]):
            difference = self._download(Blob.from_proto(last.difference))
            self._store.put(Codec(packing, last.bits).apply(base, difference))
        return self._store.find(wanted)
