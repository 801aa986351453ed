"""A model's torch tensors: to and from their packed bytes, and their differences.

Those follow the rule on infinities in `common.tensors.deltas`.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedstride.common.errors import FedstrideError
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import Packing, Role, TensorSpec
from fedstride.common.tensors.safetensors_file import write_model


class Weights:
    """A model's state, as its manifest describes it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        size_observers(model)
        self._state = model.state_dict(keep_vars=True)
        self.own = self.manifest = Manifest(_describe(self._state))
        """What the model is, and how it travels. A site may differ from the job in roles."""
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._has_derived_state = not all(id(tensor) in own for tensor in self._state.values())
        self._footprint = _footprint(self._state)
        self._memory: dict[Packing, list[memoryview | None]] = {}
        self._defect: str | None = None

    def refresh(self) -> str | None:
        """Find the tensors again, since a forward pass may replace them. Says what changed form."""
        state = self.model.state_dict(keep_vars=True)
        if (footprint := _footprint(state)) != self._footprint:
            self._state.update(state)
            self._footprint, self._memory = footprint, {}
            # Freezing and unfreezing change no form. `AlgorithmHooks` follows them.
            roles = {spec.names: spec.role for spec in self.own.tensors if spec.role != "buffer"}
            now = tuple(
                spec
                if spec.role == "buffer"
                else spec._replace(role=roles.get(spec.names, spec.role))
                for spec in _describe(state)
            )
            self._defect = None
            if now != self.own.tensors:
                places = "after training", "in the global"
                self._defect = Manifest(now).difference(self.own, *places)
                if any(not spec.size and spec not in now for spec in self.own.tensors):
                    self._defect = f"{self._defect}; pass one batch through the model at the start"
        return self._defect

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._state[name]
        return tensor

    def trainable(self) -> list[nn.Parameter]:
        """The parameters that the job may train, in the model's order, even if frozen for now."""
        fixed = {id(self[name]) for spec in self.manifest.frozen.tensors for name in spec.names}
        return [each for each in parameters_of(self.model) if id(each) not in fixed]

    def pack(self, packing: Packing) -> Iterator[Bytes]:
        """Each tensor's bytes, with no copy of a parameter that is contiguous and on the CPU."""
        for spec, memory in zip(packing.tensors, self._memory_of(packing), strict=True):
            yield memory or as_bytes(self[spec.name].detach().to("cpu", copy=True))

    @torch.no_grad()
    def load(self, packing: Packing, data: memoryview) -> None:
        if self._has_derived_state:  # only the model's own hooks know where it belongs
            tensors = unpack(packing, data)
            named = {name: tensors[spec.name] for spec in packing.tensors for name in spec.names}
            self.model.load_state_dict(self._state | named)
            return
        elsewhere = []
        places = zip(packing.tensors, packing.offsets, self._memory_of(packing), strict=True)
        for spec, offset, memory in places:
            if memory:
                memory[:] = data[offset : offset + len(memory)]
            else:
                elsewhere.append(spec.name)
        tensors = unpack(packing, data) if elsewhere else {}
        for name in elsewhere:
            own, tensor = self[name], tensors[name]
            if own.shape == tensor.shape and own.dtype == tensor.dtype:
                own.copy_(tensor)
            else:  # an earlier round's training spoiled it, and that update was rejected
                own.data = tensor.to(own.device, copy=True)

    def save(self, path: Path) -> None:
        """Writes a safetensors file."""
        tensors = {each.name: self[each.name].detach().clone() for each in self.own.tensors}
        write_model(path, self.own, {name: as_bytes(each) for name, each in tensors.items()})

    def _memory_of(self, packing: Packing) -> list[memoryview | None]:
        """Each parameter's own bytes, where they lie just as in the packing.

        Buffers are copied, since a tensor that has lent its bytes can never be resized.
        """

        def is_plain(spec: TensorSpec, tensor: Tensor) -> bool:
            as_described = tensor.shape == spec.shape and _dtype(tensor) == spec.dtype
            is_flat = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj()
            return as_described and is_flat and isinstance(tensor, nn.Parameter)

        if packing not in self._memory:
            self._memory[packing] = [
                as_bytes(self[spec.name]) if is_plain(spec, self[spec.name]) else None
                for spec in packing.tensors
            ]
        return self._memory[packing]


def parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """`model.parameters()`, without the hashing in Python that takes most of its time."""
    kind, plain = type(model), nn.Module
    if (kind.parameters, kind.named_parameters) != (plain.parameters, plain.named_parameters):
        return list(model.parameters())
    found = (each for module in model.modules() for each in module._parameters.values())
    return list({id(each): each for each in found if each is not None}.values())


def move(model: nn.Module, device: torch.device) -> nn.Module:
    """`model.to(device)`, which by itself would untie a buffer that modules share."""
    places = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    model.to(device)
    moved: dict[int, Tensor] = {}
    for module, name, buffer in places:
        setattr(module, name, moved.setdefault(id(buffer), getattr(module, name)))
    return model


def unpack(packing: Packing, data: memoryview) -> dict[str, Tensor]:
    """Views of `data`, by each tensor's first name."""
    tensors = {}
    for span, specs in zip(packing.spans, packing.groups, strict=True):
        dtype, piece = getattr(torch, span.dtype), data[span.start : span.stop]
        flat = torch.frombuffer(piece, dtype=dtype) if piece else torch.empty(0, dtype=dtype)
        parts = flat.split([math.prod(spec.shape) for spec in specs])
        for spec, part in zip(specs, parts, strict=True):
            tensors[spec.name] = part if len(spec.shape) == 1 else part.view(spec.shape)
    return tensors


def as_bytes(tensor: Tensor) -> memoryview:
    """Its own memory, if it is contiguous and on the CPU."""
    contiguous = tensor.cpu().resolve_conj().contiguous()
    # A tensor of one element counts as contiguous whatever its stride.
    flat = contiguous.detach().as_strided((contiguous.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _footprint(state: dict[str, Tensor]) -> list[object]:
    return [
        (name, id(each), each.data_ptr(), each.shape, each.stride(), each.dtype)
        for name, each in state.items()
    ]


def _describe(state: dict[str, Tensor]) -> tuple[TensorSpec, ...]:
    tied: dict[object, list[str]] = {}
    for name, tensor in sorted(state.items()):
        _check(name, tensor)
        place = tensor.data_ptr() if tensor.numel() else id(tensor)
        tied.setdefault((place, tensor.dtype, tensor.shape, tensor.stride()), []).append(name)
    specs = []
    for names in tied.values():
        first, role = state[names[0]], _role([state[name] for name in names])
        specs.append(TensorSpec(tuple(names), _dtype(first), tuple(first.shape), role))
    return tuple(specs)


def _role(tied: list[Tensor]) -> Role:
    if any(tensor.requires_grad and isinstance(tensor, nn.Parameter) for tensor in tied):
        return "trainable"
    return "frozen" if all(isinstance(tensor, nn.Parameter) for tensor in tied) else "buffer"


def _check(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        problem = f"is a {type(tensor).__name__}, and only tensors travel. Keep it in a buffer"
    elif nn.parameter.is_lazy(tensor):
        problem = "has no shape yet. Pass one batch through the model in model()"
    elif tensor.layout != torch.strided:
        problem = "is sparse. Make it dense, or register it with persistent=False"
    else:
        return
    raise FedstrideError(f"The model's state-dict entry {name} {problem}.")


@torch.no_grad()
def size_observers(model: nn.Module) -> None:
    """Shows each empty observer its layer's weight, as the first forward pass would.

    An observer with a range for each channel is empty until then, and a manifest's shapes are
    fixed before any site trains.
    """
    layer: Any
    for layer in model.modules():
        quantiser: Any = dict(layer.named_children()).get("weight_fake_quant")
        observer = getattr(quantiser, "activation_post_process", None)
        if (lowest := getattr(observer, "min_val", None)) is None or lowest.numel():
            continue
        weight = layer.weight
        if norm := dict(layer.named_children()).get("bn"):  # a fused layer folds it into the weight
            factor = norm.weight / (norm.running_var + norm.eps).sqrt()
            weight = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
        observes, quantises = bool(quantiser.observer_enabled), bool(quantiser.fake_quant_enabled)
        quantiser.enable_observer()
        quantiser.enable_fake_quant()
        quantiser(weight)
        quantiser.enable_observer(observes)
        quantiser.enable_fake_quant(quantises)


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32 or wider."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def is_masked(tensor: Tensor) -> bool:
    """Whether it holds an infinity or a NaN, as an attention mask does."""
    return not widened(tensor).isfinite().all()


def zero_infinities_(move: Tensor, masked: bool) -> Tensor:
    """Sets a masked tensor's move to 0, in place, where it is not finite."""
    return move.nan_to_num_(0.0, 0.0, 0.0) if masked else move


def minus(left: Sequence[Tensor], right: Sequence[Tensor], masked: Sequence[bool]) -> list[Tensor]:
    moves = torch._foreach_sub([widened(each) for each in left], list(right))
    return [zero_infinities_(*pair) for pair in zip(moves, masked, strict=True)]
