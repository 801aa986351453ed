"""State folders of made-up runs, with the figures that a test chooses."""

import json

from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.state import Checkpoint, ModelState, PrivacyState, RunState
from fedstride.coordinator.status import Status

USUAL = {
    "seconds": 2.0,
    "workers": ["a"],
    "rejected": {},
    "missing": [],
    "bytes_up": 1000,
    "bytes_down": 3000,
    "train_loss": None,
}


def line(number, **figures):
    return json.dumps({"round": number} | USUAL | figures) + "\n"


def record(folder, rounds, error="", **job):
    """Each round is what differs from USUAL, with its entries of sites.jsonl under "sites"."""
    state = CoordinatorFolder(folder)
    state.create()
    job = {
        "task": "task.py:Task",
        "rounds": len(rounds),
        "workers": {"count": 1},
        "privacy": {},
    } | job
    blob = Blob(size=0, digest="0" * 32)
    head = Checkpoint(round=len(rounds), blob=blob)
    model = ModelState(manifest=blob, frozen=blob, checkpoints=[head])
    privacy = PrivacyState(site_epsilon=rounds[-1].get("epsilon") if rounds else None)
    files.write_record(state.progress, RunState(run="", job=job, model=model, privacy=privacy))
    files.write_record(state.status, Status(state="failed" if error else "done", error=error))
    state.manifest.touch()
    numbered = list(enumerate(rounds, 1))
    state.metrics.write_text("".join(line(at, **without_sites(each)) for at, each in numbered))
    sites = [{"round": at, "sites": each["sites"]} for at, each in numbered if "sites" in each]
    if sites:
        state.site_metrics.write_text("".join(json.dumps(each) + "\n" for each in sites))
    return state


def without_sites(figures):
    return {key: value for key, value in figures.items() if key != "sites"}
