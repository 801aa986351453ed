"""A session whose model is a script's, and how that model is fitted to the job's."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fedstride.common.errors import SharedError
from fedstride.common.job.schema import Recipe
from fedstride.common.logs import log
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import TensorSpec
from fedstride.common.training.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.rpc.directives import Withdrawn
from fedstride.worker.training.hooks import Check, Inputs
from fedstride.worker.training.session import Session, read_recipe

# Each wrapper's class, and its attribute for the model inside. By name, since Opacus is an extra.
_WRAPPERS = {
    ("OptimizedModule", "_orig_mod"),
    ("DataParallel", "module"),
    ("DistributedDataParallel", "module"),
    ("DifferentiallyPrivateDistributedDataParallel", "module"),
    ("AbstractGradSampleModule", "_module"),
}
# Given a file without roles, their coordinator treats every tensor as a buffer.
_AVERAGING = "stride-plus", "stride", "fedavg", "fedprox"
_ADVICE = "A job's weights file should be written by fedstride.save_weights(model, path)"


class ScriptSession(Session):
    def __init__(self, run_info: pb.RunInfo, model: nn.Module) -> None:
        if run_info.describes:
            raise SharedError(
                "The job describes the sites' data, which takes its task, not a script."
            )
        weights, recipe = weights_of(model), read_recipe(run_info)
        adopt(weights, Manifest.from_proto(run_info.manifest), recipe)
        if recipe.privacy.per_example:
            raise SharedError(
                "The job sets privacy.per_example, which a loop of your own cannot give. Run its "
                "task with `fedstride worker`."
            )
        super().__init__(run_info, weights)


class RoundWork(NamedTuple):
    """An assignment, with all that the script needs to carry it out."""

    session: ScriptSession
    assignment: pb.Assignment
    inputs: Inputs
    check: Check = lambda: None

    def is_withdrawn(self) -> bool:
        try:
            self.check()
        except Withdrawn:
            return True
        return False


def save_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file that says which tensors are trainable, frozen, buffers or tied."""
    weights_of(model).save(Path(path))


def weights_of(model: nn.Module) -> Weights:
    if not isinstance(model, nn.Module):
        raise SharedError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    kinds = {type(each).__name__ for each in (*model.modules(), *model.parameters())}
    if kinds & {"DTensor", "FullyShardedDataParallel"}:
        raise SharedError("A sharded model cannot join. Use DistributedDataParallel.")
    return Weights(_Unwrapped(model))


def adopt(weights: Weights, manifest: Manifest, recipe: Recipe) -> None:
    """Take over the coordinator's manifest, whose roles and ties may be guesses from a file."""
    ours, theirs = weights.own.by_name, manifest.by_name
    averages = recipe.algorithm.name in _AVERAGING and recipe.transport.compression == "none"
    for name in ours | theirs:
        own, other = ours.get(name), theirs.get(name)
        if own and not other and any(alias in theirs for alias in own.names):
            continue  # the file has this tied tensor under another of its names
        if not (own and other and _fits_role(own, other, averages)):
            raise SharedError(
                f"This script's model is not the job's: tensor {name} is {own or 'absent'} here, "
                f"but {other or 'absent'} on the coordinator. {_ADVICE}."
            )
    moving = manifest.moving.tensors
    if wasted := sum(spec.size for spec in moving if ours[spec.name].role == "frozen"):
        log.warning(
            "%d bytes of frozen parameters travel in every round. If they are never unfrozen, "
            "freeze them before fedstride.save_weights(model, path) writes the job's weights.",
            wasted,
        )
    weights.manifest = manifest


def _fits_role(own: TensorSpec, other: TensorSpec, averages: bool) -> bool:
    """Whether the job's role suits it. A frozen one stays unchanged; buffers get no momentum."""
    is_alike = (own.dtype, own.shape) == (other.dtype, other.shape)
    is_safe = other.role == "personal" or own.role in (other.role, "frozen")
    is_safe |= (own.role, other.role) == ("buffer", "trainable") and averages
    return is_alike and is_safe and set(other.names) <= set(own.names)


class _Unwrapped(nn.Module):
    """The model under its own names, however DDP, torch.compile and Opacus wrap it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._plain = {name: _plain_name(model, name) for name in model.state_dict()}

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        state = self.model.state_dict(*arguments, **options)
        return {self._plain.get(name, name): tensor for name, tensor in state.items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any
    ) -> Any:
        wrapped = {name: state_dict[plain] for name, plain in self._plain.items()}
        return self.model.load_state_dict(wrapped, *arguments, **options)


def _plain_name(model: nn.Module, name: str) -> str:
    parts, owner = [], model
    for part in name.split("."):
        if not any((kind.__name__, part) in _WRAPPERS for kind in type(owner).__mro__):
            parts.append(part)
        owner = getattr(owner, part, owner)
    return ".".join(parts)
