"""What simulated sites would keep on their own disks. It is in the run's store, each thing once."""

from pathlib import Path

from fedstride.common.blobs import Blob
from fedstride.common.logs import log
from fedstride.coordinator.run import Run
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.steering import Inputs


class Shelf:
    def __init__(self, run: Run) -> None:
        self._store, self._is_anchored = run.store, run.succession.anchored
        self._unchecked = set(run.progress.held_for_sites(anchors=self._is_anchored))
        """What an earlier process left."""

    def inputs(self, assignment: pb.Assignment) -> Inputs:
        anchor = assignment.anchor
        return Inputs(
            self._store.path(Blob.from_proto(assignment.start)),
            self._find(anchor.blob) if self._is_anchored else None,
            *map(self._find, (anchor.residual, anchor.memory, assignment.shared)),
        )

    def _find(self, named: pb.Blob) -> Path | None:
        if not (blob := Blob.if_named(named)):
            return None
        path = self._store.path(blob)
        if blob in self._unchecked and not blob.is_at(path):
            log.warning("%s is damaged or missing, so a site does without it for a round", path)
            return None
        self._unchecked.discard(blob)
        return path
