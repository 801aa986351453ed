"""Times `fedstride report` on made-up runs, small and large: `python -m benchmarks.page`."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import table
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.state import Checkpoint, ModelState, RunState

CASES = [(40, 4, 4), (5000, 10_000, 100), (50, 10_000, 10_000)]
"""Rounds, sites, and sites chosen in each round."""


def make_up(folder: Path, rounds: int, sites: int, per_round: int) -> None:
    state, draw = CoordinatorFolder(folder), random.Random(0)
    state.create()
    job = {"task": "task.py:Task", "rounds": rounds, "workers": {"count": sites}, "privacy": {}}
    blob = Blob(digest="0" * 32, size=0)
    head = Checkpoint(round=rounds, blob=blob)
    files.write_record(
        state.progress,
        RunState(run="", job=job, model=ModelState(manifest=blob, frozen=blob, checkpoints=[head])),
    )
    with state.metrics.open("w") as metrics, state.site_metrics.open("w") as site_metrics:
        for number in range(1, rounds + 1):
            names = [f"site-{index}" for index in draw.sample(range(sites), per_round)]
            loss = 0.1 + 2 / number**0.5
            # Written as text, since making the files would otherwise take longer than the report.
            answers = [_answer(loss, draw) for _ in range(min(per_round, 30))]
            entries = ",".join(f'"{name}":{draw.choice(answers)}' for name in names)
            site_metrics.write(f'{{"round":{number},"sites":{{{entries}}}}}\n')
            line = {
                "round": number,
                "seconds": draw.uniform(2, 3),
                "workers": names[1:],
                "rejected": {names[0]: "its update holds NaN"} if number % 10 == 0 else {},
                "missing": names[:1] if number % 10 else [],
                "bytes_up": per_round << 20,
                "bytes_down": per_round << 20,
                "train_loss": loss,
                "test": _scores(loss * draw.uniform(1, 1.05)),
            }
            metrics.write(json.dumps(line) + "\n")


def _answer(loss: float, draw: random.Random) -> str:
    trained = {"examples": 120, "seconds": draw.lognormvariate(0, 0.4), "train_loss": loss}
    tested = {"test_examples": 30, "test": _scores(loss * draw.lognormvariate(0, 0.5))}
    return json.dumps(trained | tested, separators=(",", ":"))


def _scores(loss: float) -> dict[str, float]:
    return {"loss": loss, "accuracy": 1 / (1 + loss)}


def measure(folder: Path) -> list[float]:
    out = folder / "report.html"
    began = time.monotonic()
    command = [sys.executable, "-m", "fedstride", "report", str(folder), "--out", str(out)]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    seconds, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    assert status == 0, f"{command} failed"
    read = sum(path.stat().st_size for path in folder.glob("*.jsonl"))
    return [read / 1e6, seconds, cpu, usage.ru_maxrss / 1e3, out.stat().st_size / 1e3]


def main() -> None:
    rows = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            make_up(Path(folder), *case)
            rows.append([*map("{:,}".format, case), *measure(Path(folder))])
    sizes = "Rounds", "Sites", "Each round", "MB read"
    print(table([*sizes, "Seconds", "CPU seconds", "Peak MB", "Page kB"], rows))


if __name__ == "__main__":
    main()
