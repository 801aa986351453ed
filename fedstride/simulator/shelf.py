"""What simulated sites would keep on their own disks. It is in the run's store, each thing once."""

from pathlib import Path

from fedstride.common.blobs import Blob
from fedstride.common.logs import log
from fedstride.coordinator.executor import Executor
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.steering import Inputs


class Shelf:
    def __init__(self, executor: Executor) -> None:
        self._store, self._is_anchored = executor.store, executor.succession.anchored
        self._unchecked = set(executor.run.state.members.blobs(anchored=self._is_anchored))
        """What an earlier process left."""

    def inputs(self, assignment: pb.Assignment) -> Inputs:
        anchor = assignment.anchor
        state = {name: self._find(blob) for name, blob in anchor.state.items()}
        return Inputs(
            self._store.path(Blob.from_proto(assignment.start)),
            self._find(anchor.blob) if self._is_anchored else None,
            self._find(assignment.shared),
            {name: path for name, path in state.items() if path},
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
