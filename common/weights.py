"""Moves a model's tensors to and from their packed bytes."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedstride.common.blobs import Bytes
from fedstride.common.errors import FedstrideError
from fedstride.common.manifest import ITEM_SIZES, Manifest, Packing, Role, TensorSpec


class Weights:
    """A model's state, as its manifest describes it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._state = model.state_dict(keep_vars=True)
        self.manifest = Manifest(_describe(self._state))
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._has_derived_state = not all(id(tensor) in own for tensor in self._state.values())

    def refresh(self) -> str | None:
        """Find the tensors again, since a forward pass may replace them. Says what changed form."""
        state = self.model.state_dict(keep_vars=True)
        self._state.update(state)
        described = _describe(state)
        if described == self.manifest.tensors:
            return None
        # A parameter that was frozen along the way can still travel.
        trainable = {spec.names for spec in self.manifest.tensors if spec.role == "trainable"}
        now = (s._replace(role="trainable") if s.names in trainable else s for s in described)
        return Manifest(tuple(now)).difference(self.manifest, "after training", "in the global")

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._state[name]
        return tensor

    def pack(self, packing: Packing) -> Iterator[Bytes]:
        """Each tensor's bytes, with no copy where it is contiguous and on the CPU."""
        for spec in packing.tensors:
            tensor = self._state[spec.name].detach().cpu().resolve_conj().contiguous()
            # A tensor of one element counts as contiguous whatever its stride.
            flat = tensor.as_strided((tensor.numel(),), (1,))
            yield flat.view(torch.uint8).numpy().data

    @torch.no_grad()
    def load(self, packing: Packing, data: memoryview) -> None:
        tensors = unpack(packing, data)
        if self._has_derived_state:  # only the model's own hooks know where it belongs
            named = {name: tensors[spec.name] for spec in packing.tensors for name in spec.names}
            self.model.load_state_dict(self._state | named)
            return
        for name, tensor in tensors.items():
            own = self._state[name]
            if own.shape == tensor.shape and own.dtype == tensor.dtype:
                own.copy_(tensor)
            else:  # an earlier round's training spoiled it, and that update was rejected
                own.data = tensor.to(own.device, copy=True)


def unpack(packing: Packing, data: memoryview) -> dict[str, Tensor]:
    """Views of `data`, by each tensor's first name."""
    tensors = {}
    for spec, offset in zip(packing.tensors, packing.offsets, strict=True):
        dtype = getattr(torch, spec.dtype)
        if count := spec.size // ITEM_SIZES[spec.dtype]:
            flat = torch.frombuffer(data, dtype=dtype, count=count, offset=offset)
            tensors[spec.name] = flat.view(spec.shape)
        else:
            tensors[spec.name] = torch.empty(spec.shape, dtype=dtype)
    return tensors


def _describe(state: dict[str, Tensor]) -> tuple[TensorSpec, ...]:
    tied: dict[object, list[str]] = {}
    for name, tensor in sorted(state.items()):
        _check(name, tensor)
        place = tensor.data_ptr() if tensor.numel() else id(tensor)
        tied.setdefault((place, tensor.dtype, tensor.shape, tensor.stride()), []).append(name)
    return tuple(
        TensorSpec(
            tuple(names),
            str(state[names[0]].dtype).removeprefix("torch."),
            tuple(state[names[0]].shape),
            _role([state[name] for name in names]),
        )
        for names in tied.values()
    )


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
