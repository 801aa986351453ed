"""A session whose model and training are a task's."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn import Parameter
from torch.nn.modules.batchnorm import _BatchNorm

from fedstride.common.errors import SharedError
from fedstride.common.privacy.accounting import Mechanism
from fedstride.common.site import Site
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.training.devices import DeviceChoice
from fedstride.common.training.loading import build
from fedstride.common.training.task import Task
from fedstride.common.training.weights import Weights, move
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.training.session import Session, read_recipe
from fedstride.worker.training.trainer import Trainer

_Flags = list[tuple[Parameter, bool]]  # each parameter, with its requires_grad


class TaskSession(Session):
    """Builds the task's model. A worker takes one site, and a simulator many in turn."""

    trainer: Trainer
    seeds_training = True

    def __init__(self, run_info: pb.RunInfo, task_class: type[Task], device: DeviceChoice) -> None:
        expected = Manifest.from_proto(run_info.manifest)
        self.task, model = build(task_class, read_recipe(run_info))
        self._device = device.open(model)
        weights = Weights(move(model, self._device))
        places = "on this worker", "on the coordinator"
        if difference := _unfrozen(weights.own, expected).difference(expected, *places):
            raise SharedError(f"This worker's model is not the coordinator's: {difference}.")
        weights.manifest = expected
        self._has_batch_norm = allow_lone_examples(model)
        super().__init__(run_info, weights)
        self._first_flags = self._flags_now()
        self._flags: WeakKeyDictionary[Trainer, _Flags] = WeakKeyDictionary()

    @contextmanager
    def own_freezing(self) -> Iterator[None]:
        """Give this site its own frozen parameters, in a model that simulated sites share."""
        _set_flags(self._flags[self.trainer])
        yield
        self._flags[self.trainer] = self._flags_now()

    def take_site(self, site: Site) -> None:
        _set_flags(self._first_flags)
        parts = self.task, self.weights, self.recipe, site, self._device, self._has_batch_norm
        if guarantee := self.recipe.privacy.per_example:
            from fedstride.worker.privacy.dp_sgd import PrivateTrainer

            self.trainer = PrivateTrainer(*parts)
            self.trainer.protect(guarantee, self.run_info.rounds)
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
        return [(each, each.requires_grad) for each in self.weights.model.parameters()]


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


def allow_lone_examples(model: nn.Module) -> bool:
    """Normalise a batch of one by the running statistics. Says if the model has BatchNorm."""
    layers = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    paused: list[nn.Module] = []

    def before(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs and inputs[0].numel() == inputs[0].shape[1]:
            paused.append(layer.eval())

    def after(*_: object) -> None:
        while paused:
            paused.pop().train()

    for layer in layers:
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after)
    return bool(layers)
