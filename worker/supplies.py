"""The files that one assignment names: found on the disk, rebuilt from differences, or fetched."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fedstride.common.blobs import Blob, Bytes
from fedstride.common.compression import Codec
from fedstride.common.logs import log
from fedstride.common.packing import Packing
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.steering import Inputs
from fedstride.worker.store import GlobalStore


class Supplies:
    def __init__(
        self, store: GlobalStore, assignment: pb.Assignment, download: Callable[[Blob], Path]
    ) -> None:
        self._store, self._assignment, self._download = store, assignment, download
        self._start = Blob.from_proto(assignment.start)
        self._anchor = Blob.if_named(assignment.anchor.blob)

    def gather(self, packing: Packing, frozen: Blob) -> Inputs:
        """Before training, what no assignment can name any more is deleted."""
        steps, shared = self._assignment.steps, Blob.if_named(self._assignment.shared)
        rebuilt = self._rebuild(packing, self._start, steps) if steps else None
        if not self._assignment.train:  # a round may still be open, and need all that is here
            return Inputs(rebuilt or self._download(self._start))
        self._store.keep_only(filter(None, [self._start, self._anchor, frozen, shared]))
        start, carried = rebuilt or self._download(self._start), self._assignment.anchor
        state = {name: self._held(name, blob, self._anchor) for name, blob in carried.state.items()}
        return Inputs(
            start,
            self._held("anchor", carried.blob, None),
            self._download(shared) if shared else None,
            {name: path for name, path in state.items() if path},
        )

    def save(self, pieces: Iterable[Bytes]) -> Blob:
        return self._store.put(pieces, beside=self._start)

    def _held(self, what: str, named: pb.Blob, beside: Blob | None) -> Path | None:
        if not (blob := Blob.if_named(named)):
            return None
        if not (path := self._store.find(blob, beside)):
            number = self._assignment.ticket.round
            log.warning("the %s is damaged or missing, so round %d does without", what, number)
        return path

    def _rebuild(self, packing: Packing, wanted: Blob, steps: Sequence[pb.Step]) -> Path | None:
        """From the newest global held. The steps on offer are smaller than a whole one."""
        if (path := self._store.find(wanted)) or not steps:
            return path
        last = steps[-1]
        if base := self._rebuild(packing, Blob.from_proto(last.base), steps[:-1]):
            difference = self._download(Blob.from_proto(last.difference))
            self._store.put(Codec(packing, last.bits).apply(base, difference))
        return self._store.find(wanted)
