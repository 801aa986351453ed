"""Initial weights in a safetensors file, which by itself says nothing of roles or ties."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from fedstride.common import files
from fedstride.common.errors import FedstrideError
from fedstride.common.packing import Role
from fedstride.common.weights import Weights

_KEY = "fedstride.tensors"  # in the metadata: each tensor's names, and its role
_Roles = list[tuple[list[str], Role]]


def write_weights(weights: Weights, path: Path) -> None:
    specs = weights.own.tensors
    roles = json.dumps([(spec.names, spec.role) for spec in specs])
    # Copies, since a strict load wants every name and safetensors refuses shared memory.
    tensors = {
        name: weights[name].detach().to("cpu", copy=True).contiguous()
        for spec in specs
        for name in spec.names
    }
    try:
        with files.replacing(path) as draft:
            save_file(tensors, draft, metadata={"format": "pt", _KEY: roles})
    except SafetensorError as error:
        raise FedstrideError(f"Cannot write {path}: {error}.") from None


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise FedstrideError(f"The weights file {path} does not exist.")
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        roles = _recorded(metadata) if _KEY in metadata else _presumed(tensors, metadata)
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
    return TypeAdapter(_Roles).validate_json(metadata[_KEY])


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
