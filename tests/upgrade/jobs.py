"""Jobs that between them use every algorithm, and each way to send and to combine updates."""

import hashlib

from safetensors.numpy import load_file

FIGURES = ["round", "workers", "rejected", "missing", "train_loss", "test", "holdout"]
SAMPLED = {"workers": {"per_round": 2}}
INT8, INT4 = ({"transport": {"compression": kind}} for kind in ("int8", "int4"))
MASKS = {"privacy": {"secure_aggregation": True}}


def algorithm(name, **keys):
    return {"algorithm": {"name": name, **keys}}


JOBS = {
    "stride": algorithm("stride"),
    "stride, int4, sampled": algorithm("stride") | INT4 | SAMPLED,
    "stride, masks": algorithm("stride") | MASKS,
    "stride, beta, steps": algorithm("stride", beta=0.05) | {"local": {"steps": 5}},
    "fedavg, median": algorithm("fedavg", aggregate="median"),
    "fedavgm, int8": algorithm("fedavgm", momentum=0.5, nesterov=True, worker_momentum=0.2) | INT8,
    "fedprox, trimmed": algorithm("fedprox", aggregate="trimmed-mean", trim=0.34),
    "fedadam, bounded": algorithm("fedadam", norm_bound="median"),
    "fedyogi, capped, averaged": algorithm("fedyogi", max_share=0.4, average=True),
    "scaffold, sampled": algorithm("scaffold") | SAMPLED,
    "fedacg": algorithm("fedacg"),
}
# These train differently than under the release, so only what they stored can be compared.
CHANGED_JOBS = {
    "default": {},
    "stride-plus": algorithm("stride-plus"),
    "stride-plus, masks, sampled": algorithm("stride-plus") | MASKS | SAMPLED,
}


def named_job(fed, name):
    """Its model is two chunks long."""
    return fed.job("Net", 5, 3, options={"ballast": 300_000}, **(JOBS | CHANGED_JOBS)[name])


def tensors(path):
    """A model file without its metadata, of which the release wrote less."""
    return {
        name: (each.dtype, each.shape, hashlib.sha256(each).hexdigest())
        for name, each in load_file(path).items()
    }


def outcome(fed):
    """The model, and those of the release's metrics that do not depend on faults."""
    lines = [{key: line.get(key) for key in FIGURES} for line in fed.lines()]
    return tensors(fed.state / "model.safetensors"), lines
