"""Initial weights in a safetensors file, which by itself says nothing of roles or ties."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedstride.common.errors import FedstrideError
from fedstride.common.tensors.packing import Role
from fedstride.common.tensors.safetensors_file import ROLES, write_model
from fedstride.common.training.weights import Weights, as_bytes

_Roles = list[tuple[list[str], Role]]


def write_weights(weights: Weights, path: Path) -> None:
    tensors = {
        spec.name: as_bytes(weights[spec.name].detach().clone()) for spec in weights.own.tensors
    }
    write_model(path, weights.own, tensors)


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise FedstrideError(f"The weights file {path} does not exist.")
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        roles = _recorded(metadata) if ROLES in metadata else _presumed(tensors, metadata)
        state: dict[str, Tensor] = {}
        for names, role in roles:
            tensor = tensors[names[0]]
            held = tensor if role == "buffer" else nn.Parameter(tensor, role == "trainable")
            state |= {name.replace("_orig_mod.", ""): held for name in names}
    except (SafetensorError, ValidationError, LookupError, RuntimeError) as error:
        raise FedstrideError(
            f"{path} is not a safetensors file of weights ({error!s:.100}). Write it with "
            "fedstride.save_weights(model, path)."
        ) from None
    return Weights(_Stored(state))


def _recorded(metadata: dict[str, str]) -> _Roles:
    return TypeAdapter(_Roles).validate_json(metadata[ROLES])


def _presumed(tensors: dict[str, Tensor], metadata: dict[str, str]) -> _Roles:
    """Each worker checks this against its own model, which knows better."""
    ties = {name: [name] for name in tensors}
    for dropped, kept in sorted(metadata.items()):  # as safetensors' save_model notes them
        if kept in tensors and dropped not in tensors and dropped != "format":
            ties[kept].append(dropped)

    def role(name: str) -> Role:
        is_real = tensors[name].is_floating_point() or tensors[name].is_complex()
        is_statistic = name.endswith(("running_mean", "running_var"))
        return "trainable" if is_real and not is_statistic else "buffer"

    return [(names, role(name)) for name, names in ties.items()]


class _Stored(nn.Module):
    """A state dict with no code behind it."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        self._stored = state

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return dict(self._stored)
