"""The six tasks, and an IID one for the check on learning rates."""

from benchmarks.convergence.trials import Setting

_TEN, _STEPS = {"count": 10}, {"steps": 20, "batch_size": 32}

SETTINGS = {
    "dirichlet": Setting(
        "Dirichlet 0.1", "Clothes", {"skew": "dirichlet 0.1"}, _TEN, _STEPS, 80, 0.1
    ),
    "shards": Setting("2 shards", "Clothes", {"skew": "shards 2"}, _TEN, _STEPS, 80, 0.1),
    "sampled": Setting(
        "10 of 100",
        "Clothes",
        {"skew": "dirichlet 0.3"},
        {"count": 100, "per_round": 10},
        _STEPS,
        80,
        0.1,
    ),
    "cnn": Setting(
        "BatchNorm CNN",
        "ConvolvedClothes",
        {"skew": "dirichlet 0.3"},
        {"count": 6},
        {"steps": 10, "batch_size": 32},
        80,
        0.2,
    ),
    "transformer": Setting(
        "Transformer",
        "Plays",
        {"sites": 6},
        {"count": 6},
        {"steps": 8, "batch_size": 8},
        80,
        0.0125,
        "loss",
    ),
    "unequal": Setting(
        "Unequal sizes",
        "Clothes",
        {"skew": "unequal 0.3"},
        _TEN,
        {"epochs": 1, "batch_size": 32},
        80,
        0.1,
    ),
}
IID = Setting("IID", "Clothes", {"skew": "iid"}, _TEN, _STEPS, 80, 0.1)
