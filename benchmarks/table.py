"""Describing, a run and predict, at 1,000 and a million rows: `python -m benchmarks.table`."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.csv

from benchmarks.report import table

SIZES = (1000, 1_000_000)
flats = runpy.run_path(str(Path(__file__).parent.parent / "examples/table/make_tables.py"))["flats"]


def timed(folder: Path, *arguments: str) -> str:
    """A whole command, from the start of Python."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "fedstride", *arguments]
    process = subprocess.Popen(
        command, cwd=folder, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL
    )
    assert process.stderr
    log = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(log)
    seconds, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} s ({cpu:.1f} CPU s, {usage.ru_maxrss / 1e3:.0f} MB)"


def measure(rows: int, folder: Path) -> list[object]:
    rents = pyarrow.Table.from_pandas(flats(rows, seed=0).astype({"listed": "date32[pyarrow]"}))
    pyarrow.csv.write_csv(rents, folder / "rents.csv")
    data = 'workers.data=["rents.csv"]'
    timed(folder, "init", ".", "--label", "rent")
    times = [
        timed(folder, "run", "job.toml", "--state", "only", "--set", data, "--set", "rounds=0"),
        timed(folder, "run", "job.toml", "--state", "state", "--set", data),
        timed(folder, "predict", "state", "rents.csv", "--out", "predicted.csv"),
    ]
    last = json.loads((folder / "state/metrics.jsonl").read_text().splitlines()[-1])
    return [f"{rows:,}", *times, last["test"]["mae"]]


def main() -> None:
    results = []
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(rows, Path(folder)))
    print(
        table(("Rows of 8 columns", "describe", "run", "predict", "Test MAE (noise: 80)"), results)
    )


if __name__ == "__main__":
    main()
