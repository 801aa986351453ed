"""Writes a model as a safetensors file that also records its round and its tensors' roles.

The library's own writer needs torch, and orders the metadata at random, so that the same model
would not give the same bytes.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from fedstride.common.storage import files
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import ITEM_SIZES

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


def write_model(
    path: Path, manifest: Manifest, tensors: Mapping[str, Bytes], round_: int | None = None
) -> None:
    """`tensors` has each one's bytes, by its first name. A tied one is written under each name."""
    roles = json.dumps([(spec.names, spec.role) for spec in manifest.tensors])
    metadata = {"format": "pt", ROLES: roles} | ({} if round_ is None else {ROUND: str(round_)})
    header: dict[str, object] = {"__metadata__": metadata}
    # Wider dtypes come first, so each is aligned with no padding.
    ordered = sorted(manifest.by_name.items(), key=lambda item: -ITEM_SIZES[item[1].dtype])
    stop = 0
    for name, spec in ordered:
        place = [stop, stop := stop + spec.size]
        header[name] = {"dtype": CODES[spec.dtype], "shape": spec.shape, "data_offsets": place}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with files.replacing(path) as draft, files.open_private(draft, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensors[spec.name] for _, spec in ordered)
