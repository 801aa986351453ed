"""A model is a manifest and bytes. The manifest lists its tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.storage.blobs import Blob
from fedstride.common.tensors.packing import ITEM_SIZES, Packing, Role, TensorSpec
from fedstride.proto import federation_pb2 as pb

_ROLES: dict[Role, pb.Tensor.Role.ValueType] = {
    "trainable": pb.Tensor.TRAINABLE,
    "buffer": pb.Tensor.BUFFER,
    "frozen": pb.Tensor.FROZEN,
    "personal": pb.Tensor.PERSONAL,
}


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
        return _aligned(spec for spec in self.tensors if spec.role in ("trainable", "buffer"))

    @cached_property
    def frozen(self) -> Packing:
        return _aligned(spec for spec in self.tensors if spec.role == "frozen")

    @cached_property
    def personal(self) -> Packing:
        """What each site trains for itself. Only the initial values travel."""
        return _aligned(spec for spec in self.tensors if spec.role == "personal")

    @cached_property
    def by_name(self) -> dict[str, TensorSpec]:
        return {name: spec for spec in self.tensors for name in spec.names}

    @cached_property
    def encoded(self) -> bytes:
        return self.to_proto().SerializeToString()

    @cached_property
    def digest(self) -> str:
        return Blob.of([self.encoded]).digest

    def with_personal(self, patterns: Iterable[str]) -> Manifest:
        """The same, but each tensor with a name that matches is personal, unless it is frozen."""
        chosen = set[str]()
        for pattern in patterns:
            if not (names := [name for name in self.by_name if fnmatchcase(name, pattern)]):
                nearest = get_close_matches(pattern, self.by_name, cutoff=0)
                raise FedstrideError(
                    f"local.personal has {pattern!r}, which matches no name in the model's state "
                    f"dict. It must match a whole name, such as {' or '.join(nearest)}."
                )
            chosen.update(names)
        return Manifest(
            tuple(
                spec._replace(role="personal")
                if spec.role != "frozen" and chosen.intersection(spec.names)
                else spec
                for spec in self.tensors
            )
        )

    def difference(self, other: Manifest, here: str, there: str) -> str | None:
        """Names the first tensor that differs; `here` and `there` say where each model is."""
        ours, theirs = self.by_name, other.by_name
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                return (
                    f"tensor {name} is {ours.get(name, 'absent')} {here}, "
                    f"but {theirs.get(name, 'absent')} {there}"
                )
        return None

    def to_proto(self) -> pb.Manifest:
        tensors = [
            pb.Tensor(names=names, dtype=dtype, shape=shape, role=_ROLES[role])
            for names, dtype, shape, role in self.tensors
        ]
        return pb.Manifest(tensors=tensors)

    @classmethod
    def from_proto(cls, message: pb.Manifest) -> Manifest:
        _check_count(len(message.tensors))
        return cls(tuple(map(_read_spec, message.tensors)))


def _aligned(tensors: Iterable[TensorSpec]) -> Packing:
    """Packs wider dtypes first, so that each is aligned with no padding."""
    ordered = sorted(tensors, key=lambda x: (-ITEM_SIZES[x.dtype], x.dtype, x.role, x.name))
    return Packing(ordered)


def _check_count(count: int) -> None:
    if count > limits.TENSORS:
        raise FedstrideError(f"The model has {count} tensors; the limit is {limits.TENSORS}.")


def _read_spec(tensor: pb.Tensor) -> TensorSpec:
    for role, number in _ROLES.items():
        if number == tensor.role:
            return TensorSpec(tuple(tensor.names), tensor.dtype, tuple(tensor.shape), role)
    raise FedstrideError("The manifest has a tensor with an unknown role.")
