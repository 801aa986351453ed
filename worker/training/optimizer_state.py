"""Carries an optimiser's state to a site's next round, as a safetensors file with JSON metadata.

It does not use `load_state_dict`, which would bring back the old learning rates, and cast each
tensor to its parameter's dtype.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from fedstride.common.errors import SharedError
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.packing import TensorSpec
from fedstride.common.tensors.safetensors_file import encode
from fedstride.common.training.weights import as_bytes

_LAYOUT = "fedstride.optimizer"
"""The metadata's key. It holds each parameter's state, with a name in place of each tensor."""


class _Slot(NamedTuple):
    """Where one optimiser keeps the state of one parameter."""

    optimizer: Optimizer
    group: dict[str, Any]
    parameter: Tensor
    kind: str
    """The optimiser's class, and the settings that decide what its state holds."""


class OptimizerState:
    """The state of a new optimiser, and of those that it wraps, by the parameters' names."""

    def __init__(self, optimizer: object, model: nn.Module) -> None:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._slots = {
            f"{place}/{names[id(parameter)]}": _Slot(each, group, parameter, _kind(each, group))
            for place, each in _optimizers(optimizer)
            for group in each.param_groups
            for parameter in group["params"]
            if id(parameter) in names
        }

    def pack(self) -> list[Bytes]:
        """The file's bytes, or none if the optimiser has no state."""
        tensors: dict[str, Tensor] = {}
        layout = {
            name: [slot.kind, _to_json(state, tensors)]
            for name, slot in self._slots.items()
            if (state := slot.optimizer.state.get(slot.parameter))
        }
        specs = {
            name: TensorSpec((name,), str(t.dtype).removeprefix("torch."), tuple(t.shape), "buffer")
            for name, t in tensors.items()
        }
        data = {name: as_bytes(tensor) for name, tensor in tensors.items()}
        return encode(specs, data, {_LAYOUT: json.dumps(layout)}) if layout else []

    def restore(self, path: Path) -> None:
        """Load what `pack` gave. A parameter whose optimiser is of another kind starts afresh."""
        with safe_open(path, "pt") as file:
            layout = json.loads(file.metadata()[_LAYOUT])
            saved = {name: layout[name] for name in self._slots if name in layout}
            fitting = [name for name, (kind, _) in saved.items() if kind == self._slots[name].kind]
            for name in fitting:
                slot, state = self._slots[name], saved[name][1]
                slot.optimizer.state[slot.parameter] = _from_json(state, file.get_tensor, slot)
        if len(fitting) < len(saved):
            log.warning("the task's optimiser has changed, so its kept state starts afresh")


def _optimizers(holder: object, place: str = "") -> Iterator[tuple[str, Optimizer]]:
    """The optimiser, and those that it holds as attributes or in lists, as SAM holds its base."""
    if isinstance(holder, Optimizer):
        yield place, holder
    for name, value in vars(holder).items():
        for index, each in enumerate(value if isinstance(value, (list, tuple)) else [value]):
            if isinstance(each, Optimizer):
                yield from _optimizers(each, f"{place}.{name}.{index}")


def _kind(optimizer: Optimizer, group: dict[str, Any]) -> str:
    switches = (key for key, value in group.items() if value is True or key == "momentum")
    return " ".join([type(optimizer).__name__, *sorted(filter(group.get, switches))])


def _to_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Describe a value as JSON, and add the tensors within it to `tensors`."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Tensor(is_sparse=True):  # SGD's momentum, of a sparse gradient
            merged = value.coalesce()
            parts = [merged.indices(), merged.values(), list(merged.shape)]
            return {"sparse": [_to_json(part, tensors) for part in parts]}
        case Tensor():
            tensors[name := str(len(tensors))] = value.detach()
            return {"tensor": name}
        case list() | tuple():
            form = "list" if isinstance(value, list) else "tuple"
            return {form: [_to_json(each, tensors) for each in value]}
        case dict():
            return {"dict": [[_to_json(each, tensors) for each in pair] for pair in value.items()]}
    raise SharedError(
        f"local.keep_optimizer cannot store the {type(value).__name__} in the optimiser's state. "
        "It stores tensors, numbers and text, and lists, tuples and dicts of those."
    )


def _from_json(value: Any, read: Callable[[str], Tensor], slot: _Slot, key: object = None) -> Any:
    match value:
        case {"tensor": name}:
            return _placed(read(name), slot, key)
        case {"sparse": parts}:
            parts = [_from_json(part, read, slot) for part in parts]
            return torch.sparse_coo_tensor(*parts, check_invariants=True)
        case {"list": items}:
            return [_from_json(each, read, slot) for each in items]
        case {"tuple": items}:
            return tuple(_from_json(each, read, slot) for each in items)
        case {"dict": pairs}:
            return {_from_json(k, read, slot): _from_json(v, read, slot, k) for k, v in pairs}
    return value


def _placed(tensor: Tensor, slot: _Slot, key: object) -> Tensor:
    """A copy on the device where torch.optim expects it, with the strides that fused steps need."""
    if key == "step" and not (slot.group.get("fused") or slot.group.get("capturable")):
        return tensor.clone()
    if tensor.shape == slot.parameter.shape:
        return torch.empty_like(slot.parameter, dtype=tensor.dtype).copy_(tensor)
    return tensor.to(slot.parameter.device, copy=True)
