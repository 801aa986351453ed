"""Flower through `start_server`, its fastest way to run: in plaintext, and saving nothing."""

import json
from pathlib import Path

from benchmarks import environments
from benchmarks.measurement import Measurement, UnsupportedError
from benchmarks.processes import Run, free_port
from benchmarks.work import Work

MOST_MEGABYTES_A_ROUND = 1000  # its coordinator holds several copies of every worker's model


def measure(work: Work, folder: Path) -> Measurement:
    if work.megabytes * work.workers > MOST_MEGABYTES_A_ROUND:
        raise UnsupportedError("it needs over 20 GB of memory at 500 MB x 4")
    python = environments.python("flower", folder)
    arguments = work.to_argument(), free_port()
    with Run(folder) as run:
        coordinator = run.start(
            "coordinator", python, "-m", "benchmarks.programs.flower_coordinator", *arguments
        )
        workers = [
            run.start(f"worker-{n}", python, "-m", "benchmarks.programs.flower_worker", *arguments)
            for n in range(work.workers)
        ]
        run.wait_until(coordinator.has_finished)
        round_ends = json.loads((run.folder / "round_ends.json").read_text())
        return Measurement.of_run(work, run.started, round_ends, coordinator, workers)
