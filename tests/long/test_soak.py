"""`make soak`: 2,000 rounds of one job, and 200 jobs, with nothing growing but the records.

ROUNDS and JOBS in the environment change the sizes.
"""

import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

from tests.long.standing import Standing, children
from tests.support.federation import free_port

ROUNDS, JOBS = int(os.environ.get("ROUNDS", 2000)), int(os.environ.get("JOBS", 200))
# How far a measure's median may rise: a round in flight holds a few files and threads more.
SLACK = {"memory MB": 10, "descriptors": 4, "threads": 3, "disk MB": 1.0}
SLACK_AT_A_SITE = {"memory MB": 2, "descriptors": 0, "threads": 0, "disk MB": 0.25}
RECORDS = {"metrics.jsonl", "sites.jsonl", "audit.jsonl", "jobs.json", "runs"}
"""These grow by design."""
LONGEST_GAP = 5  # seconds between jobs


def size(path, without=()):
    if not path.is_dir():
        return path.stat().st_size
    return sum(size(each, without) for each in path.iterdir() if each.name not in without)


def usage(pid, state):
    status = Path(f"/proc/{pid}/status").read_text()
    return {
        "memory MB": int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1000,
        "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
        "threads": int(re.search(r"Threads:\s+(\d+)", status)[1]),
        "disk MB": size(state, RECORDS) / 1e6,
    }


def window_of(finished, planned, early, late):
    """The samples of 15% to 30% of the way are compared with those of the last 15%."""
    share = finished / planned
    return early if 0.15 <= share < 0.3 else late if 0.85 <= share < 1 else None


def rises(name, early, late, slack):
    """Print a process's medians, and return those that have risen by more than their slack."""
    found = []
    for measure, most in slack.items():
        before, after = (median(each[measure] for each in w[name]) for w in (early, late))
        print(line := f"{name} {measure}: {before:.2f} -> {after:.2f}")
        if after > before + most:
            found.append(line)
    return found


def test_one_job(fed):
    fed.job("Net", ROUNDS, 4, options={"ballast": 50_000}, workers={"per_round": 3})
    processes = {"state": fed.coordinator()} | {
        f"site-{i}": fed.worker(f"site-{i}") for i in range(4)
    }
    early, late = defaultdict(list), defaultdict(list)
    while processes["state"].status is None:
        number = fed.status().round
        window = window_of(number, ROUNDS, early, late)
        for name, process in processes.items() if window is not None else ():
            with suppress(OSError, TypeError):  # a file or process went while we looked
                window[name].append(usage(process.pid, fed.folder / name))
        time.sleep(0.1)  # the sampling interval
    for process in processes.values():
        process.succeeds()
    assert [line["round"] for line in fed.lines()] == list(range(1, ROUNDS + 1))
    print(f"\naudit.jsonl: {size(fed.folder / 'site-0/audit.jsonl') / ROUNDS:.0f} bytes a round")
    assert not [line for name in processes for line in rises(name, early, late, SLACK)]


def test_a_queue_of_jobs(tmp_path):
    with Standing(tmp_path, f"{Path(__file__).with_name('tasks.py')}:Timed", 2) as fed:
        (tmp_path / "began").mkdir()
        server = fed.serve("--prometheus", f"127.0.0.1:{free_port()}")
        workers = {name: fed.site(name) for name in fed.sites}
        sweep = {"options.number": range(JOBS)}
        fed.submit("job", rounds=2, workers={"count": 2, "quorum": 2}, sweep=sweep)
        fed.until(lambda: fed.jobs("done"))
        (fork_server,) = children(server.pid)
        watched = {"serve": (server.pid, fed.state), "fork server": (fork_server, fed.state)}
        watched |= {name: (worker.pid, tmp_path / name) for name, worker in workers.items()}
        early, late = defaultdict(list), defaultdict(list)
        while (finished := len(fed.jobs("done"))) < JOBS:
            assert not fed.jobs("failed")
            assert [each.status for each in (server, *workers.values())] == [None] * 3
            window = window_of(finished, JOBS, early, late)
            for name, (pid, state) in watched.items() if window is not None else ():
                with suppress(OSError):  # a file went while we looked
                    window[name].append(usage(pid, state))
            time.sleep(0.1)  # the sampling interval
        # All that is left is the fork server, and each worker's one child.
        fed.until(lambda: [len(each.group()) for each in (server, *workers.values())] == [2] * 3)
        assert [len(fed.audit(name)["jobs"]) for name in fed.sites] == [JOBS] * 2
        assert not [each.stderr for each in fed.processes if "Traceback" in each.stderr]

    # From one job's model on the coordinator's disk, to the next's first batch at the later site.
    ends = [fed.state / "runs" / job.name / "model.safetensors" for job in fed.jobs("done")]
    gaps = [
        max(path.stat().st_mtime for path in tmp_path.glob(f"began/{number}-*"))
        - end.stat().st_mtime
        for number, end in enumerate(ends[:-1], 1)
    ]
    print(f"\nbetween jobs: a median of {median(gaps):.2f} s, and at most {max(gaps):.2f} s")
    for record in ("site-0/audit.jsonl", "state/jobs.json", "state/runs"):
        print(f"{record}: {size(tmp_path / record) / JOBS:.0f} bytes a job")
    slacks = {name: SLACK_AT_A_SITE if name in workers else SLACK for name in watched}
    assert not [line for name, slack in slacks.items() for line in rises(name, early, late, slack)]
    assert max(gaps) < LONGEST_GAP
