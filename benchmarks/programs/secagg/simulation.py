"""Runs the two apps in Flower's simulation."""

from pathlib import Path

from benchmarks.programs.flower_engine import simulate
from benchmarks.programs.secagg import coordinator, worker
from benchmarks.work import Work

if __name__ == "__main__":
    work = Work.from_argument(Path("work").read_text())
    simulate(coordinator.coordinate, worker.app, work.workers)
