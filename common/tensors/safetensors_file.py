"""Reads and writes safetensors files that also record a model's round and its tensors' roles.

Without torch the library lacks bfloat16 and float8. Its writer also orders the metadata at random,
so that the same model would not give the same bytes.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Bytes, map_file
from fedstride.common.tensors.dtypes import is_floating
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import ITEM_SIZES, Packing, Role, TensorSpec

ROLES, ROUND = "fedstride.tensors", "fedstride.round"
"""Keys of the metadata. The first holds each tensor's names, and its role."""
CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_Roles = list[tuple[list[str], Role]]


def write_model(
    path: Path, manifest: Manifest, tensors: Mapping[str, Bytes], notes: Mapping[str, str] = {}
) -> None:
    """Writes the tensors, given by their first names. A tied one is written under each name."""
    roles = json.dumps([(spec.names, spec.role) for spec in manifest.tensors])
    metadata = {"format": "pt", ROLES: roles, **notes}
    with files.replacing(path) as draft, files.open_private(draft, "wb") as file:
        file.writelines(encode(manifest.by_name, tensors, metadata))


def write_parts(
    path: Path,
    manifest: Manifest,
    moving: Path,
    personal: Path | None,
    frozen: Mapping[str, Bytes],
    round_: int,
    notes: Mapping[str, str],
) -> None:
    """Writes a model from the blobs of its moving and personal tensors, and its frozen ones."""
    tensors = {**manifest.moving.cut(map_file(moving)), **frozen}
    tensors |= manifest.personal.cut(map_file(personal)) if personal else {}
    write_model(path, manifest, tensors, {ROUND: str(round_), **notes})


def encode(
    specs: Mapping[str, TensorSpec], tensors: Mapping[str, Bytes], metadata: Mapping[str, str]
) -> list[Bytes]:
    """The pieces of a safetensors file, with no copy of the tensors."""
    header: dict[str, object] = {"__metadata__": metadata}
    # Wider dtypes come first, so each is aligned with no padding.
    ordered = sorted(specs.items(), key=lambda item: -ITEM_SIZES[item[1].dtype])
    stop = 0
    for name, spec in ordered:
        place = [stop, stop := stop + spec.size]
        header[name] = {"dtype": CODES[spec.dtype], "shape": spec.shape, "data_offsets": place}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(tensors[spec.name] for _, spec in ordered)]


class WeightsFile:
    """A job's initial weights. Roles and ties that the file does not record are guessed."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FedstrideError(f"The weights file {path} does not exist.")
        try:
            self._read(path)
        except (SafetensorError, ValidationError, LookupError) as error:
            raise FedstrideError(
                f"{path} is not a safetensors file of weights ({error!s:.100}). Write it with "
                "fedstride.save_weights(model, path)."
            ) from None

    def pack(self, packing: Packing) -> Iterator[Bytes]:
        """Each tensor's bytes."""
        return (self._tensors[spec.name] for spec in packing.tensors)

    def _read(self, path: Path) -> None:
        with safe_open(path, "numpy") as file:  # which checks the header against the file
            metadata, keys, data = file.metadata() or {}, file.keys(), map_file(path)
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(bytes(data[8:start]))
        dtypes = {key: _DTYPES.get(header[key]["dtype"], header[key]["dtype"]) for key in keys}
        specs, self._tensors = [], dict[str, Bytes]()
        for given, role in _roles(dtypes, metadata):
            names = tuple(sorted({name.replace("_orig_mod.", "") for name in given}))
            entry, dtype = header[given[0]], dtypes[given[0]]
            if role == "trainable" and not is_floating(dtype):
                raise LookupError(f"{given[0]} is {dtype}, which cannot be trained")
            specs.append(TensorSpec(names, dtype, tuple(entry["shape"]), role))
            self._tensors[names[0]] = data[start:][slice(*entry["data_offsets"])]
        self.manifest, self.guesses_roles = Manifest(tuple(sorted(specs))), ROLES not in metadata


def _roles(dtypes: Mapping[str, str], metadata: Mapping[str, str]) -> _Roles:
    """Each tensor's names and role. Workers check a guess against their own models."""

    def guess(name: str) -> Role:
        is_statistic = name.endswith(("running_mean", "running_var"))
        return "trainable" if is_floating(dtypes[name]) and not is_statistic else "buffer"

    if ROLES in metadata:  # what is personal is for each job to say
        recorded = TypeAdapter(_Roles).validate_json(metadata[ROLES])
        return [(x, guess(x[0]) if role == "personal" else role) for x, role in recorded]
    ties = {name: [name] for name in dtypes}
    for dropped, kept in metadata.items():  # as safetensors' save_model notes them
        if kept in dtypes and dropped not in dtypes and dropped != "format":
            ties[kept].append(dropped)
    return [(names, guess(name)) for name, names in ties.items()]
