"""The audit log's CPU time in a worker, as a share of a round: `python -m benchmarks.audit`."""

import json
from itertools import pairwise
from statistics import median

from benchmarks.contenders import fedstride
from benchmarks.environments import DEFAULT_FOLDER
from benchmarks.processes import Run, free_port
from benchmarks.report import table
from benchmarks.work import Work

CASES = Work(0.8, workers=4, rounds=200), Work(45, workers=4, rounds=15)
TASK = "benchmarks.programs.audited:Audited"


def measure(work: Work) -> list[object]:
    with Run(DEFAULT_FOLDER) as run:
        fedstride.write_job(run, work)
        coordinator = fedstride.start_coordinator(run, free_port(), f"--set=task={TASK}")
        for index in range(work.workers):
            fedstride.start_worker(run, index, TASK)
        run.wait_until(coordinator.has_finished)
        round_ = median(end - start for start, end in pairwise(fedstride.round_ends(run)))
        lines = (run.folder / "audit-seconds.jsonl").read_text().splitlines()
        size = (run.folder / "site-0/audit.jsonl").stat().st_size
    uploads = [json.loads(line) for line in lines]
    # The wire needs the tensors' digest with or without a log, so it is shown apart.
    own = median(x["record"] - x["hash"] + x["sync"] + x["close"] for x in uploads)
    digest = median(x["hash"] for x in uploads)
    times = [f"{1000 * each:.2f}" for each in (round_, own, digest)]
    shares = [f"{each / round_:.2%}" for each in (own, own + digest)]
    return [work.name, *times, *shares, size // work.rounds]


if __name__ == "__main__":
    titles = "Work", "Round ms", "Audit ms", "Digest ms", "Share", "With the digest", "Log bytes"
    print(table(titles, [measure(work) for work in CASES]))
