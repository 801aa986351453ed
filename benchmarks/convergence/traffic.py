"""The bytes that sketches add to a round of a large model."""

from benchmarks.convergence.trials import trial
from benchmarks.convergence.tuning import OURS, YARDSTICK
from benchmarks.report import table
from fedstride.common.job.schema import Job

MODELS = {"ResNet-18": "ResNet18", "GPT-2": "GPT2"}


def study() -> str:
    rows = []
    for title, task in MODELS.items():
        theirs, ours = (_bytes_a_round(task, name) for name in (YARDSTICK, OURS))
        rows.append([title, f"{theirs:,}", f"{ours:,}", f"{ours / theirs - 1:+.2%}"])
    return table(["A site's bytes a round", YARDSTICK, OURS, "Added"], rows)


def _bytes_a_round(task: str, algorithm: str) -> int:
    """Of round 2, the first in which a sketch travels both ways."""
    sections = {"workers": {"count": 1}, "local": {"lr": 1e-4}, "algorithm": {"name": algorithm}}
    job = Job(task=f"benchmarks.large_models:{task}", rounds=2, **sections)
    return trial(job, "loss").traffic[1]
