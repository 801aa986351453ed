"""Accuracy against epsilon: `python -m benchmarks.privacy`."""

from itertools import product
from typing import Any

from benchmarks.convergence.trials import SEEDS, TUNING_SEED, Setting, on_every_core, trial
from benchmarks.report import spread, table

METHODS = "fedavg", "stride", "stride-plus"
EPSILONS = 1, 3, 8
SETTINGS = {
    "per_site": Setting(
        "Per site",
        "Clothes",
        {"skew": "dirichlet 1"},
        {"count": 1000, "per_round": 100},
        {"steps": 3, "batch_size": 16},
        40,
        0.2,
    ),
    "per_example": Setting(
        "Per example",
        "Clothes",
        {"skew": "dirichlet 1"},
        {"count": 4},
        {"steps": 5, "batch_size": 256},
        30,
        0.5,
    ),
}


def accuracy(kind: str, method: str, epsilon: float, scale: float, seed: int) -> float:
    """`scale` multiplies what sizes a step: the clip per site, and the rate per example."""
    setting, guarantee = SETTINGS[kind], {"epsilon": epsilon, "delta": 1e-5}
    keys: dict[str, Any] = {"algorithm.name": method, "local.lr": setting.rate}
    if kind == "per_site":
        guarantee["clip"] = 0.25 * scale
    else:
        keys["local.lr"] *= scale
    split = "validation" if seed == TUNING_SEED else "test"
    job = setting.job(keys | {f"privacy.{kind}": guarantee}, seed, split)
    return 100 * trial(job, "accuracy").final()


def cell(*case: Any) -> str:
    """Doubles or halves the scale while that helps, and then runs the reported seeds."""
    scale = 1.0
    for factor in (2, 0.5):
        while accuracy(*case, scale * factor, TUNING_SEED) > accuracy(*case, scale, TUNING_SEED):
            scale *= factor
    return spread([accuracy(*case, scale, seed) for seed in SEEDS], ".1f") + f", at {scale:g}"


def main() -> None:
    found = on_every_core(cell, product(SETTINGS, METHODS, EPSILONS))
    rows = [
        [f"{setting.title}, `{method}`", *(found[kind, method, each] for each in EPSILONS)]
        for (kind, setting), method in product(SETTINGS.items(), METHODS)
    ]
    print(table(["Accuracy, %", *(f"ε = {each}" for each in EPSILONS)], rows))


if __name__ == "__main__":
    main()
