"""Rounds on models of other shapes, beside the floor: `python -m benchmarks.shapes [SHAPE...]`."""

import sys
from statistics import median

from benchmarks.contenders import fedstride, floor
from benchmarks.environments import DEFAULT_FOLDER
from benchmarks.report import table
from benchmarks.work import Work

CASES = {
    "5000-tiny": ("tiny", Work(5.12, workers=4, rounds=12)),
    "one-tensor": ("single", Work(45, workers=4, rounds=12)),
    "bf16": ("bf16", Work(45, workers=4, rounds=12)),
    "resnet18": ("resnet18", Work(46.8, workers=4, rounds=12)),
    "gpt2": ("gpt2", Work(497.8, workers=4, rounds=4)),
    "one-3GB-tensor": ("single", Work(3000, workers=2, rounds=3)),
}


def main() -> None:
    rows = []
    for name in sys.argv[1:] or CASES:
        shape, work = CASES[name]
        ours = fedstride.measure(work, DEFAULT_FOLDER, shape=shape)
        seconds = median(ours.round_seconds)
        floors = (floor.measure(work, DEFAULT_FOLDER, durable=each) for each in (True, False))
        ratios = [f"{seconds / median(each.round_seconds):.2f}x" for each in floors]
        memory = ours.coordinator_later_mb, ours.worker_peak_mb
        rows.append([name, work.name, seconds, *ratios, *memory])
    titles = "Model", "Work", "Seconds", "Over the durable floor", "Over the transfer alone"
    print(table([*titles, "Coordinator MB", "Worker MB"], rows))


if __name__ == "__main__":
    main()
