"""NVFlare's POC deployment, with mutual TLS and a checkpoint each round.

Each side is several processes, whose peaks are summed: the coordinator is the server and its job
process; a worker is the client, its job process and, where there is one, the external trainer.
The time to round 1 includes provisioning and submitting the job, as it does for a user.
"""

import os
import re
from datetime import datetime
from pathlib import Path

from benchmarks import environments
from benchmarks.measurement import Measurement
from benchmarks.processes import Process, Run, require_loopback_only
from benchmarks.work import Work

# Rounds count from 0 here, and each starts as soon as the last one's checkpoint is written.
ROUND_END = re.compile(
    r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}) - (?:(?!^\d{4}-).)*?"
    r"(?:Round [1-9]\d* started|Finished FedAvg)",
    re.MULTILINE | re.DOTALL,
)


def measure(work: Work, folder: Path) -> Measurement:
    require_loopback_only()
    python = environments.python("nvflare", folder)
    with Run(folder) as run:
        # The startup kits call plain `python3`.
        run.environment["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
        run.environment["NVFLARE_POC_WORKSPACE"] = str(run.folder / "poc")
        prepare = run.start("prepare", "nvflare", "poc", "prepare", "-n", work.workers)
        run.wait_until(prepare.has_finished)
        kits = run.folder / "poc" / "example_project" / "prod_00"

        coordinator = _start_kit(run, kits / "server")
        workers = [_start_kit(run, kits / f"site-{n + 1}") for n in range(work.workers)]
        job = run.start(
            "job", python, "-m", "benchmarks.programs.nvflare_job", work.to_argument(), kits
        )
        run.wait_until(job.has_finished)

        times = ROUND_END.findall(coordinator.log.read_text(errors="replace"))
        round_ends = [datetime.fromisoformat(time).timestamp() for time in times]
        return Measurement.of_run(work, run.started, round_ends, coordinator, workers)


def _start_kit(run: Run, kit: Path) -> Process:
    # `nvflare poc start` runs the same script as a daemon, which first sleeps for 5 seconds.
    return run.start(kit.name, kit / "startup" / "sub_start.sh", "--once")
