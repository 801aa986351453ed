"""Learning curves on the Fashion-MNIST example: `python -m benchmarks.fashion`.

It tunes each algorithm's learning rate, and measures what compression costs in accuracy.
Curves are deterministic, so finished ones are kept and not run again.
"""

import json
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.contenders.fedstride import FEDSTRIDE, lines
from benchmarks.environments import DEFAULT_FOLDER
from benchmarks.processes import Run
from benchmarks.report import table

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "fashion"
OURS = "stride"  # it sends no sketch, so the bytes show compression alone
TARGET, SMOOTHING = 0.84, 3
RATES = 0.025, 0.05, 0.1, 0.2
TUNING_SEED, SEEDS = 9, (0, 1, 2)


def settings(**keys: object) -> list[str]:
    return [f"--set={key.replace('__', '.')}={value}" for key, value in keys.items()]


def curve(**keys: object) -> list[dict[str, Any]]:
    kept = DEFAULT_FOLDER / "curves" / "-".join(map(str, keys.values()))
    if not kept.exists():
        with Run(DEFAULT_FOLDER) as run:
            job = EXAMPLE / "job.toml"
            run.start("run", FEDSTRIDE, "run", job, "--state", "state", *settings(**keys)).wait()
            kept.parent.mkdir(exist_ok=True)
            kept.write_text(json.dumps(lines(run)))
    return json.loads(kept.read_text())


def rounds_to_target(history: list[dict[str, Any]]) -> float:
    accuracies = [line["holdout"]["accuracy"] for line in history]
    for number in range(SMOOTHING, len(history) + 1):
        if mean(accuracies[number - SMOOTHING : number]) >= TARGET:
            return number
    return float("inf")


def tuning(name: str) -> dict[float, float]:
    keys = {"algorithm__name": name, "seed": TUNING_SEED, "rounds": 100 if name == "fedavg" else 60}
    return {lr: rounds_to_target(curve(local__lr=lr, **keys)) for lr in RATES}


def tuned_rate(name: str) -> float:
    return min(RATES, key=tuning(name).__getitem__)


def main() -> None:
    rows = [[name, *tuning(name).values()] for name in ("fedavg", OURS)]
    print(table([f"Rounds to {TARGET:.0%} at lr", *map(str, RATES)], rows), end="\n\n")
    rows = []
    for compression in ("none", "int8", "int4"):
        keys = {"local__lr": tuned_rate(OURS), "transport__compression": compression}
        curves = [curve(seed=seed, rounds=60, algorithm__name=OURS, **keys) for seed in SEEDS]
        finals = [100 * mean(line["holdout"]["accuracy"] for line in c[-10:]) for c in curves]
        each = ", ".join(f"{final:.2f}" for final in finals)
        traffic = curves[0][-1]["bytes_up"] + curves[0][-1]["bytes_down"]
        ratio = (rows[0][1] if rows else traffic) / traffic
        reached = ", ".join(str(rounds_to_target(c)) for c in curves)
        rows.append(
            [compression, traffic, f"{ratio:.2f}x", f"{mean(finals):.2f} ({each})", reached]
        )
    titles = "Compression", "Bytes a round", "Fewer", "Accuracy %, rounds 51-60", "Rounds to target"
    print(table(titles, rows))


if __name__ == "__main__":
    main()
