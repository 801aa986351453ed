"""Lets a task write the result in a form of its own, such as a folder of adapters."""

from dataclasses import dataclass

from fedstride.common import files
from fedstride.common.blobs import Blob, map_file
from fedstride.common.errors import users_code
from fedstride.common.task import Task
from fedstride.common.weights import Weights
from fedstride.coordinator.store import RunStore


@dataclass
class Saver:
    task: Task
    weights: Weights
    store: RunStore

    def save(self, moving: Blob) -> None:
        """The folder appears whole or not at all."""
        weights, folder = self.weights, self.store.folder.saved
        weights.refresh()
        weights.load(weights.manifest.moving, map_file(self.store.path(moving)))
        draft = folder.with_name(f".{folder.name}.draft")
        for stale in (folder, draft):
            files.remove_folder(stale)
        files.make_folder(draft)
        with users_code():
            self.task.save(weights.model.eval(), draft)
        files.sync(*draft.rglob("*"), draft)
        draft.replace(folder)
        files.sync(folder.parent)
