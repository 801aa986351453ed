"""Writes a checkpoint as a safetensors file, under the task's own state-dict names."""

import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from fedstride.common import files
from fedstride.common.blobs import map_file
from fedstride.common.errors import FedstrideError
from fedstride.common.weights import unpack
from fedstride.coordinator.progress import Checkpoint, Progress
from fedstride.coordinator.store import RunStore


def publish(store: RunStore, progress: Progress, checkpoint: Checkpoint, path: Path) -> None:
    manifest = store.read_manifest()
    moving = store.verified(checkpoint.model, f"the checkpoint of round {checkpoint.round}")
    frozen = store.verified(progress.frozen, "the frozen tensors")
    tensors = unpack(manifest.moving, map_file(moving)) | unpack(manifest.frozen, map_file(frozen))
    for spec in manifest.tensors:
        # A strict load wants every name of a tied tensor, and safetensors refuses shared memory.
        tensors |= {alias: tensors[spec.name].clone() for alias in spec.names[1:]}
    # safetensors writes under a random name first, which a kill would leave behind for good.
    scratch = path.with_name(f".{path.name}.scratch")
    scratch.mkdir(0o700, exist_ok=True)
    try:
        with files.replacing(path) as draft:
            save_file(tensors, scratch / path.name, metadata={"format": "pt"})
            (scratch / path.name).replace(draft).chmod(0o600)
    except SafetensorError as error:
        raise FedstrideError(f"Cannot write {path}: {error}.") from None
    finally:
        shutil.rmtree(scratch)
