"""Loads a model together with the site's personal tensors, and packs those for the site's disk."""

import os

from fedstride.common.storage.blobs import Bytes, map_file
from fedstride.common.training.weights import Weights, widened
from fedstride.worker.training.hooks import Inputs


def load_inputs(weights: Weights, inputs: Inputs) -> None:
    weights.load(weights.manifest.moving, map_file(inputs.start))
    if personal := inputs.state.get("personal"):
        weights.load(weights.manifest.personal, map_file(personal))


def pack_personal(weights: Weights) -> list[Bytes]:
    """Their bytes, and a salt: the coordinator learns the digest, and could guess a few numbers."""
    packing = weights.manifest.personal
    return [*weights.pack(packing), os.urandom(16)] if packing.tensors else []


def personal_defect(weights: Weights) -> str:
    """Names a personal tensor that holds NaN. The coordinator cannot see one, and it would stay."""
    names = (spec.name for spec in weights.manifest.personal.tensors)
    spoilt = (name for name in names if widened(weights[name]).isnan().any())
    return next((f"the personal tensor {name} holds NaN" for name in spoilt), "")
