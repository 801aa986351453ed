"""A task and its model, made ready for one run, and the updates that they give."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from pydantic import ValidationError

from fedstride.common.blobs import Blob, Bytes, map_file
from fedstride.common.compression import Codec
from fedstride.common.errors import FedstrideError, users_code
from fedstride.common.job import Recipe
from fedstride.common.loading import build, imported_algorithm
from fedstride.common.manifest import Manifest
from fedstride.common.site import Site
from fedstride.common.task import Task
from fedstride.common.values import from_table
from fedstride.common.weights import Weights, move
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.batch_norm import allow_lone_examples
from fedstride.worker.orders import Withdrawn
from fedstride.worker.outbox import Parcel
from fedstride.worker.steering import Inputs, Steering
from fedstride.worker.training import Trainer


class Engagement:
    """`trainer` holds a site's data. A worker takes one site, and a simulator many in turn."""

    trainer: Trainer

    def __init__(self, welcome: pb.Welcome, task_class: type[Task], device: torch.device) -> None:
        self.welcome, self._device = welcome, device
        self.digest = Blob.of([welcome.SerializeToString()]).digest
        self.frozen = Blob.from_proto(welcome.frozen)
        self._recipe, expected = _read_recipe(welcome), Manifest.from_proto(welcome.manifest)
        self.task, model = build(task_class, self._recipe)
        self._weights = Weights(move(model, device))
        manifest = self._weights.manifest
        if difference := manifest.difference(expected, "on this worker", "on the coordinator"):
            raise FedstrideError(f"This worker's model is not the coordinator's: {difference}.")
        self.packing = manifest.moving
        self.codec = Codec.named(self._recipe.transport.compression, self.packing)
        self.has_frozen = self._holds_frozen()
        self._has_trained = False
        self._has_batch_norm = allow_lone_examples(model)
        algorithm = imported_algorithm(self._recipe.algorithm)
        self._steering = Steering(self._weights, algorithm, self._recipe.local.lr)

    def take_site(self, site: Site) -> None:
        self.trainer = Trainer(
            self.task, self._weights, self._recipe, site, self._device, self._has_batch_norm
        )

    def load_frozen(self, path: Path) -> None:
        self._weights.load(self._weights.manifest.frozen, map_file(path))
        self.has_frozen = True

    def work(
        self,
        assignment: pb.Assignment,
        inputs: Inputs,
        save: Callable[[Iterable[Bytes]], Blob],
        check: Callable[[], None],
    ) -> Parcel:
        """`save` stores what the site carries to its next round, durably.

        The parcel's tensors may be the model's own memory, valid until the next call.
        """
        try:
            update = self.trainer.work(assignment, inputs, self._steering, check)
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
        with users_code():
            memory = self._steering.finish()
        if memory:
            update.memory.CopyFrom(save(memory).to_proto())
        tensors = list(self._weights.pack(self.packing))
        if self.codec:
            tensors, residual = self.codec.encode(inputs.start, tensors, inputs.residual, save)
            update.residual.CopyFrom(residual.to_proto())
        return Parcel(update, tensors)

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
