"""Tunes both sides of the race alike: `python -m benchmarks.race_tuning`.

Each gets the same learning rates, on a seed that the race does not use. The trials are simulated,
which gives the same models as real workers do. The race reads what was found.
"""

import json
import math
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from benchmarks.contenders.fedstride import DEFAULT, FEDSTRIDE, lines
from benchmarks.environments import DEFAULT_FOLDER
from benchmarks.fashion import EXAMPLE, TUNING_SEED, rounds_to_target, settings
from benchmarks.processes import Run
from benchmarks.report import table

RATES = 0.1, 0.2, 0.05, 0.4, 0.025  # the likeliest first, since the best so far ends a trial early
MOST_ROUNDS = 100
RECORD = DEFAULT_FOLDER / "race-tuning.json"
# Each entry's algorithm, and the compressions that it may choose from. Flower's FedAvg has none.
ENTRIES = {
    "flower": ("fedavg", ["none"]),
    "loopback": (DEFAULT, ["none"]),
    "links": (DEFAULT, ["int4", "int8"]),
}


class Trial(NamedTuple):
    megabytes: float
    """To the target. It is infinite if the trial was ended before that."""
    rounds: float
    lr: float
    compression: str


def history_of(run: Run) -> list[dict[str, Any]]:
    with suppress(FileNotFoundError, ValueError):  # no line yet, or half of one
        return lines(run)
    return []


def _megabytes(history: list[dict[str, Any]]) -> float:
    return float(sum(line["bytes_up"] + line["bytes_down"] for line in history)) / 1e6


def _trial(algorithm: str, lr: float, compression: str, best: float) -> Trial:
    """Simulate until the target, or until more than the `best` megabytes have been sent."""
    keys = {"algorithm__name": algorithm, "local__lr": lr, "transport__compression": compression}
    job = EXAMPLE / "job.toml", *settings(seed=TUNING_SEED, rounds=MOST_ROUNDS, **keys)
    with Run(DEFAULT_FOLDER) as run:
        process = run.start("simulate", FEDSTRIDE, "simulate", *job, "--state", "state")

        def is_over() -> bool:
            so_far = history_of(run)
            is_decided = rounds_to_target(so_far) < math.inf or _megabytes(so_far) > best
            return is_decided or process.has_finished()

        try:
            run.wait_until(is_over)
        except RuntimeError as failure:
            if "The run stopped" not in str(failure):  # as when it diverges
                raise
        process.kill()
        rounds = rounds_to_target(history := history_of(run))
    megabytes = _megabytes(history[: int(rounds)]) if rounds < math.inf else math.inf
    return Trial(megabytes, rounds, lr, compression)


def tune() -> None:
    chosen = {}
    for entry, (algorithm, compressions) in ENTRIES.items():
        trials: list[Trial] = []
        for compression, lr in product(compressions, RATES):
            best = min(trials).megabytes if trials else math.inf
            trials.append(_trial(algorithm, lr, compression, best))
        chosen[entry] = min(trials)
        print(table([f"{entry}: MB", "Rounds", "Rate", "Compression"], trials), end="\n\n")
    RECORD.write_text(json.dumps(chosen))


def tuned() -> dict[str, Trial]:
    """Each entry's best trial. It tunes first, if that was never done."""
    if not RECORD.exists():
        tune()
    return {entry: Trial(*best) for entry, best in json.loads(RECORD.read_text()).items()}


if __name__ == "__main__":
    tune()
