"""An engagement whose model and training are a task's."""

import torch

from fedstride.common.accounting import Mechanism
from fedstride.common.errors import FedstrideError
from fedstride.common.loading import build
from fedstride.common.manifest import Manifest
from fedstride.common.site import Site
from fedstride.common.task import Task
from fedstride.common.weights import Weights, move
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.batch_norm import allow_lone_examples
from fedstride.worker.engagement import Engagement, read_recipe
from fedstride.worker.training import Trainer


class TaskEngagement(Engagement):
    """`trainer` holds a site's data. A worker takes one site, and a simulator many in turn."""

    trainer: Trainer
    has_dp_sgd = True

    def __init__(self, welcome: pb.Welcome, task_class: type[Task], device: torch.device) -> None:
        self._device, expected = device, Manifest.from_proto(welcome.manifest)
        self.task, model = build(task_class, read_recipe(welcome))
        weights = Weights(move(model, device))
        places = "on this worker", "on the coordinator"
        if difference := weights.manifest.difference(expected, *places):
            raise FedstrideError(f"This worker's model is not the coordinator's: {difference}.")
        self._has_batch_norm = allow_lone_examples(model)
        super().__init__(welcome, weights)

    def take_site(self, site: Site) -> None:
        parts = self.task, self._weights, self.recipe, site, self._device, self._has_batch_norm
        if guarantee := self.recipe.privacy.per_example:
            from fedstride.worker.private_training import PrivateTrainer

            self.trainer = PrivateTrainer(*parts)
            self.trainer.protect(guarantee, self.welcome.rounds)
        else:
            self.trainer = Trainer(*parts)

    @property
    def cost(self) -> tuple[Mechanism, int] | None:
        return self.trainer.cost
