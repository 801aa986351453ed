"""A session whose model and training are a task's."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedstride.common import allocator
from fedstride.common.errors import SharedError
from fedstride.common.loading import import_algorithm
from fedstride.common.site import Site
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.training.devices import DeviceChoice, use_device
from fedstride.common.training.loading import build, find_task
from fedstride.common.training.task import Task, overrides, save_whole
from fedstride.common.training.weights import Weights, move
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.training.hooks import AlgorithmHooks
from fedstride.worker.training.personal import load_inputs
from fedstride.worker.training.session import Session, Work, read_recipe
from fedstride.worker.training.trainer import Trainer


class Host(NamedTuple):
    """Which code trains here, and on what. The coordinator has no say in any of it."""

    task: str
    folder: Path
    """Where a relative task file is."""
    device: str = "auto"
    threads: int | None = None
    algorithm: str | None = None
    """Where a user's own algorithm is."""
    turn: int = 0
    """This process's place among those that share the host's accelerators."""

    def prepare(self) -> tuple[type[Task], DeviceChoice]:
        """Set this process up for training, and import the task and the algorithm."""
        allocator.reuse_freed_buffers()
        device = use_device(self.device, self.threads, self.turn)
        task_class = find_task(self.task, self.folder)
        if self.algorithm:
            import_algorithm(self.algorithm, self.folder)
        return task_class, device


class TaskSession(Session):
    """Builds the task's model. A worker takes one site, and a simulator many in turn."""

    trainer: Trainer
    seeds_training = True

    def __init__(self, run_info: pb.RunInfo, task_class: type[Task], device: DeviceChoice) -> None:
        expected = Manifest.from_proto(run_info.manifest)
        self.task, model = build(task_class, read_recipe(run_info), run_info.findings)
        self._device = device.open(model)
        weights = Weights(move(model, self._device))
        places = "on this worker", "on the coordinator"
        if difference := _with_jobs_roles(weights.own, expected).difference(expected, *places):
            raise SharedError(f"This worker's model is not the coordinator's: {difference}.")
        weights.manifest = expected
        self._has_batch_norm = allow_lone_examples(model)
        super().__init__(run_info, weights)

    def take_site(self, site: Site) -> None:
        parts = self.task, self.weights, self.recipe, site, self._device, self._has_batch_norm
        if guarantee := self.recipe.privacy.per_example:
            from fedstride.worker.privacy.dp_sgd import PrivateTrainer

            self.trainer = PrivateTrainer(*parts, self.run_info.rounds)
            self.trainer.spread_budget(guarantee)
        else:
            self.trainer = Trainer(*parts, self.run_info.rounds)

    def finish(self, work: Work, folder: Path) -> None:
        if overrides(self.task, "save"):
            load_inputs(self.weights, work.inputs)
            save_whole(self.task, self.weights.model, folder)

    def site_state(self, hooks: AlgorithmHooks) -> dict[str, list[Bytes]]:
        return super().site_state(hooks) | self.trainer.take_state()


def _with_jobs_roles(own: Manifest, job: Manifest) -> Manifest:
    """`own`, with the job's role for what is personal, or what only this site has frozen."""
    roles = {spec.names: spec.role for spec in job.tensors}
    return Manifest(
        tuple(
            spec._replace(role=role)
            if (role := roles.get(spec.names)) == "personal"
            or (role == "trainable" and spec.role == "frozen")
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
