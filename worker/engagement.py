"""A worker's task, model and data, made ready for one run, and the updates that they give."""

from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import ValidationError

from fedstride.common.blobs import Blob, map_file
from fedstride.common.compression import Codec
from fedstride.common.errors import FedstrideError
from fedstride.common.job import Recipe
from fedstride.common.loading import build
from fedstride.common.manifest import Manifest
from fedstride.common.site import Site
from fedstride.common.task import Task
from fedstride.common.values import from_table
from fedstride.common.weights import Weights, move
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.orders import Withdrawn
from fedstride.worker.outbox import Parcel
from fedstride.worker.training import Anchor, Trainer


class Engagement:
    def __init__(
        self, welcome: pb.Welcome, task_class: type[Task], data: Path | None, device: torch.device
    ) -> None:
        self.welcome = welcome
        self.digest = Blob.of([welcome.SerializeToString()]).digest
        self.frozen = Blob.from_proto(welcome.frozen)
        recipe, expected = _read_recipe(welcome), Manifest.from_proto(welcome.manifest)
        task, model = build(task_class, recipe)
        self._weights = Weights(move(model, device))
        manifest = self._weights.manifest
        if difference := manifest.difference(expected, "on this worker", "on the coordinator"):
            raise FedstrideError(f"This worker's model is not the coordinator's: {difference}.")
        self.packing = manifest.moving
        self.codec = Codec.named(recipe.transport.compression, self.packing)
        self.has_frozen = self._holds_frozen()
        self._has_trained = False
        site = Site(welcome.site.name, data, welcome.site.index, welcome.site.count)
        self._trainer = Trainer(task, self._weights, recipe, site, device)

    def load_frozen(self, path: Path) -> None:
        self._weights.load(self._weights.manifest.frozen, map_file(path))
        self.has_frozen = True

    def work(
        self,
        assignment: pb.Assignment,
        start: Path,
        anchor: Anchor | None,
        check: Callable[[], None],
    ) -> Parcel:
        """The parcel's tensors are the model's own memory, valid until the next call."""
        try:
            update = self._trainer.work(assignment, start, anchor, check)
        except Withdrawn:
            self._weights.refresh()
            raise
        if not update.examples or update.defect:
            return Parcel(update, [])
        if not self._has_trained and not self._holds_frozen():
            raise FedstrideError(
                "Training changed a parameter with requires_grad=False, and those never travel "
                "back. Make it a buffer, with register_buffer, to have it averaged."
            )
        self._has_trained = True
        return Parcel(update, list(self._weights.pack(self.packing)))

    def _holds_frozen(self) -> bool:
        return Blob.of(self._weights.pack(self._weights.manifest.frozen)) == self.frozen


def _read_recipe(welcome: pb.Welcome) -> Recipe:
    try:
        return Recipe.model_validate(from_table(welcome.recipe))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise FedstrideError(
            f"This worker does not understand the job's {key}. Give it the coordinator's version "
            "of fedstride."
        ) from None
