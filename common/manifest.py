"""A model is a manifest and bytes. The manifest says where each tensor lies in those bytes."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from fedstride.common import limits
from fedstride.common.blobs import Blob
from fedstride.common.errors import FedstrideError
from fedstride.proto import federation_pb2 as pb

Role: TypeAlias = Literal["trainable", "buffer", "frozen"]

# What safetensors can store, in bytes per element.
ITEM_SIZES = {
    **dict.fromkeys(("float64", "complex64", "int64", "uint64"), 8),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "int8", "uint8", "bool"), 1),
}
_ROLES: dict[Role, pb.Tensor.Role.ValueType] = {
    "trainable": pb.Tensor.TRAINABLE,
    "buffer": pb.Tensor.BUFFER,
    "frozen": pb.Tensor.FROZEN,
}


class TensorSpec(NamedTuple):
    names: tuple[str, ...]
    """More than one when tied."""
    dtype: str
    shape: tuple[int, ...]
    role: Role

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    def __str__(self) -> str:
        tie = f", tied as {' = '.join(self.names)}" if len(self.names) > 1 else ""
        return f"{self.dtype} {list(self.shape)} ({self.role}{tie})"


class Span(NamedTuple):
    """Bytes that all hold one dtype and role, whichever tensors they belong to."""

    dtype: str
    role: Role
    start: int
    stop: int


class Packing:
    """Tensors end to end. Wider dtypes come first, so each is aligned with no padding."""

    def __init__(self, tensors: Iterable[TensorSpec]) -> None:
        self.tensors = sorted(
            tensors, key=lambda spec: (-ITEM_SIZES[spec.dtype], spec.dtype, spec.role, spec.name)
        )
        *self.offsets, self.size = itertools.accumulate(
            (spec.size for spec in self.tensors), initial=0
        )
        kinds = itertools.groupby(self.tensors, lambda spec: (spec.dtype, spec.role))
        self.groups = [list(group) for _, group in kinds]
        self.spans: list[Span] = []
        start = 0
        for group in self.groups:
            stop = start + sum(spec.size for spec in group)
            self.spans.append(Span(group[0].dtype, group[0].role, start, stop))
            start = stop

    def spans_within(self, start: int, stop: int) -> Iterator[Span]:
        for span in self.spans:
            if max(span.start, start) < min(span.stop, stop):
                yield span._replace(start=max(span.start, start), stop=min(span.stop, stop))

    def name_at(self, offset: int) -> str:
        placed = zip(self.tensors, self.offsets, strict=True)
        return next(spec.name for spec, start in placed if offset < start + spec.size)


@dataclass(frozen=True)
class Manifest:
    tensors: tuple[TensorSpec, ...]

    def __post_init__(self) -> None:
        _check_count(len(self.tensors))
        names = [name for spec in self.tensors for name in spec.names]
        if len(set(names)) < len(names) or not all(spec.names for spec in self.tensors):
            raise FedstrideError("The manifest has a tensor with no name, or repeats a name.")
        if len(longest := max(names, key=len, default="")) > limits.TENSOR_NAME_LENGTH:
            raise FedstrideError(
                f"The tensor name {longest:.60}... is over {limits.TENSOR_NAME_LENGTH} characters."
            )
        for spec in self.tensors:
            if spec.dtype not in ITEM_SIZES:
                raise FedstrideError(
                    f"Tensor {spec.name} is {spec.dtype:.30}, which model.safetensors cannot "
                    f"hold. Use one of: {', '.join(ITEM_SIZES)}."
                )
        if len(self.encoded) > limits.MANIFEST_BYTES:
            raise FedstrideError(
                f"The model's tensor names and shapes take over {limits.MANIFEST_BYTES >> 20} MiB."
            )

    @cached_property
    def moving(self) -> Packing:
        """What training changes, and so what travels in every round."""
        return Packing(spec for spec in self.tensors if spec.role != "frozen")

    @cached_property
    def frozen(self) -> Packing:
        return Packing(spec for spec in self.tensors if spec.role == "frozen")

    @cached_property
    def encoded(self) -> bytes:
        return self.to_proto().SerializeToString()

    @cached_property
    def digest(self) -> str:
        return Blob.of([self.encoded]).digest

    def difference(self, other: "Manifest", here: str, there: str) -> str | None:
        """Names the first tensor that differs; `here` and `there` say where each model is."""
        ours, theirs = (
            {name: spec for spec in manifest.tensors for name in spec.names}
            for manifest in (self, other)
        )
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                return (
                    f"tensor {name} is {ours.get(name, 'absent')} {here}, "
                    f"but {theirs.get(name, 'absent')} {there}"
                )
        return None

    def to_proto(self) -> pb.Manifest:
        return pb.Manifest(
            tensors=[
                pb.Tensor(names=names, dtype=dtype, shape=shape, role=_ROLES[role])
                for names, dtype, shape, role in self.tensors
            ]
        )

    @classmethod
    def from_proto(cls, message: pb.Manifest) -> "Manifest":
        _check_count(len(message.tensors))
        return cls(tuple(map(_read_spec, message.tensors)))


def _check_count(count: int) -> None:
    if count > limits.TENSORS:
        raise FedstrideError(f"The model has {count} tensors; the limit is {limits.TENSORS}.")


def _read_spec(tensor: pb.Tensor) -> TensorSpec:
    for role, number in _ROLES.items():
        if number == tensor.role:
            return TensorSpec(tuple(tensor.names), tensor.dtype, tuple(tensor.shape), role)
    raise FedstrideError("The manifest has a tensor with an unknown role.")
