"""An engagement whose model and training are a task's."""

from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from torch.nn import Parameter

from fedstride.common.accounting import Mechanism
from fedstride.common.blobs import Blob, Bytes
from fedstride.common.devices import DeviceChoice
from fedstride.common.errors import SharedError
from fedstride.common.loading import build
from fedstride.common.manifest import Manifest
from fedstride.common.site import Site
from fedstride.common.task import Task
from fedstride.common.weights import Weights, move
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.batch_norm import allow_lone_examples
from fedstride.worker.engagement import Engagement, read_recipe
from fedstride.worker.outbox import Parcel
from fedstride.worker.steering import Inputs
from fedstride.worker.training import Trainer

_Flags = list[tuple[Parameter, bool]]  # each parameter, with its requires_grad


class TaskEngagement(Engagement):
    """`trainer` holds a site's data. A worker takes one site, and a simulator many in turn."""

    trainer: Trainer
    has_dp_sgd = True

    def __init__(self, welcome: pb.Welcome, task_class: type[Task], device: DeviceChoice) -> None:
        expected = Manifest.from_proto(welcome.manifest)
        self.task, model = build(task_class, read_recipe(welcome))
        self._device = device.open(model)
        weights = Weights(move(model, self._device))
        places = "on this worker", "on the coordinator"
        if difference := _unfrozen(weights.own, expected).difference(expected, *places):
            raise SharedError(f"This worker's model is not the coordinator's: {difference}.")
        weights.manifest = expected
        self._has_batch_norm = allow_lone_examples(model)
        super().__init__(welcome, weights)
        self._first_flags = self._flags_now()
        self._flags: WeakKeyDictionary[Trainer, _Flags] = WeakKeyDictionary()

    def work(
        self,
        assignment: pb.Assignment,
        inputs: Inputs,
        save: Callable[[Iterable[Bytes]], Blob],
        check: Callable[[], None],
    ) -> Parcel:
        """Sites that share this model in a simulation each keep their own parameters frozen."""
        _set_flags(self._flags[self.trainer])
        try:
            return super().work(assignment, inputs, save, check)
        finally:
            self._flags[self.trainer] = self._flags_now()

    def take_site(self, site: Site) -> None:
        _set_flags(self._first_flags)
        parts = self.task, self._weights, self.recipe, site, self._device, self._has_batch_norm
        if guarantee := self.recipe.privacy.per_example:
            from fedstride.worker.private_training import PrivateTrainer

            self.trainer = PrivateTrainer(*parts)
            self.trainer.protect(guarantee, self.welcome.rounds)
        else:
            self.trainer = Trainer(*parts)
        self._flags[self.trainer] = self._flags_now()

    @property
    def cost(self) -> tuple[Mechanism, int] | None:
        return self.trainer.cost

    def _site_state(self) -> dict[str, list[Bytes]]:
        cursor = self.trainer.cursor
        return super()._site_state() | {"position": [cursor.position()] if cursor else []}

    def _flags_now(self) -> _Flags:
        return [(each, each.requires_grad) for each in self._weights.model.parameters()]


def _set_flags(flags: _Flags) -> None:
    for parameter, flag in flags:
        parameter.requires_grad = flag


def _unfrozen(own: Manifest, job: Manifest) -> Manifest:
    """`own`, with the job's role for each parameter that only this site has frozen."""
    trainable = {spec.names for spec in job.tensors if spec.role == "trainable"}
    return Manifest(
        tuple(
            spec._replace(role="trainable")
            if spec.role == "frozen" and spec.names in trainable
            else spec
            for spec in own.tensors
        )
    )
