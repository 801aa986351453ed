"""`make soak`: 2,000 rounds, with nothing growing but the metrics file."""

import re
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

ROUNDS, EARLY, LATE = 2000, range(300, 600), range(1700, 2000)
# How far a measure's median may rise: a round in flight holds a few files and threads more.
SLACK = {"memory MB": 10, "descriptors": 4, "threads": 3, "disk MB": 1.0}


def usage(process, state):
    status = Path(f"/proc/{process.pid}/status").read_text()
    files = [path for path in state.rglob("*") if path.name != "metrics.jsonl"]
    return {
        "memory MB": int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1000,
        "descriptors": len(list(Path(f"/proc/{process.pid}/fd").iterdir())),
        "threads": int(re.search(r"Threads:\s+(\d+)", status)[1]),
        "disk MB": sum(path.stat().st_size for path in files) / 1e6,
    }


def test_soak(fed):
    fed.job("Net", ROUNDS, 4, options={"ballast": 50_000}, workers={"per_round": 3})
    processes = {"state": fed.coordinator()} | {
        f"site-{i}": fed.worker(f"site-{i}") for i in range(4)
    }
    early, late = ({name: [] for name in processes} for _ in range(2))
    while processes["state"].status is None:
        number = fed.status().round
        window = early if number in EARLY else late if number in LATE else None
        for name, process in processes.items() if window else ():
            with suppress(OSError, TypeError):  # a file or process went while we looked
                window[name].append(usage(process, fed.folder / name))
        time.sleep(0.1)  # the sampling interval
    for process in processes.values():
        process.succeeds()
    assert [line["round"] for line in fed.lines()] == list(range(1, ROUNDS + 1))
    for name in processes:
        for measure, slack in SLACK.items():
            before, after = (median(each[measure] for each in w[name]) for w in (early, late))
            print(f"{name} {measure}: {before:.1f} -> {after:.1f}")
            assert after <= before + slack
