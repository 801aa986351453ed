"""The job of each task."""

from dataclasses import replace

from benchmarks.convergence.trials import Setting

_TEN, _STEPS = {"count": 10}, {"steps": 20, "batch_size": 32}

DESIGN = {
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
        has_optimizer_state=True,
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
"""The tasks that `stride-plus` was designed on."""

_ENCODER = Setting(
    "Pretrained encoder",
    "Definitions",
    {"skew": "dirichlet 0.5"},
    {"count": 3},
    {"steps": 3, "batch_size": 8},
    40,
    0.0008,
    "loss",
    module="language",
    has_optimizer_state=True,
)
HELD_OUT = {
    "scanners": Setting(
        "Feature shift",
        "Scanners",
        {"skew": "dirichlet 1"},
        {"count": 6},
        {"steps": 6, "batch_size": 32},
        50,
        0.2,
        module="vision",
    ),
    "resnet": Setting(
        "ResNet",
        "ResNet",
        {"skew": "dirichlet 0.5"},
        {"count": 4},
        {"steps": 6, "batch_size": 16},
        40,
        0.2,
        module="vision",
    ),
    "segmentation": Setting(
        "Segmentation",
        "Outlines",
        {"skew": "dirichlet 0.3"},
        {"count": 4},
        {"steps": 5, "batch_size": 8},
        40,
        0.0125,
        "dice",
        module="vision",
        has_optimizer_state=True,
    ),
    "encoder": _ENCODER,
    "lora": replace(_ENCODER, title="LoRA", task="AdaptedDefinitions", rate=0.00625),
}
"""The tasks that it first ran on when its design was fixed. Its back-off was added after that."""
SETTINGS = DESIGN | HELD_OUT


def _under(title: str, optimizer: str, rate: float) -> Setting:
    options = {**DESIGN["dirichlet"].options, "optimizer": optimizer}
    return Setting(title, "ClothesUnder", options, _TEN, _STEPS, 30, rate, module="untuned_tasks")


def _table(title: str, rate: float, task: str = "") -> Setting:
    sites, steps = {"count": 6}, {"steps": 10, "batch_size": 32}
    return Setting(
        title, task or title, {"sites": 6}, sites, steps, 30, rate, "loss", "untuned_tasks"
    )


UNTUNED = {
    "dirichlet": (replace(DESIGN["dirichlet"], title="SGD"), 0.2),
    "momentum": (_under("SGD with momentum", "momentum", 0.05), 0.2),
    "adam": (_under("Adam", "adam", 0.00625), 0.2),
    "adamw": (_under("AdamW", "adamw", 0.00625), 0.2),
    "iid": (Setting("IID", "Clothes", {"skew": "iid"}, _TEN, _STEPS, 30, 0.4), 0.2),
    "cnn": (DESIGN["cnn"], 0.2),
    "transformer": (DESIGN["transformer"], -3.1),
    "regression": (_table("Regression", 0.1), -0.55),
    "table": (_table("Table", 0.05), -0.67),
    "factor": (_table("One factor", 0.1, "Factor"), -0.67),
    "factor-adam": (_table("One factor, Adam", 0.003, "FactorUnderAdam"), -0.67),
    "factor-decay": (_table("One factor, weight decay", 0.1, "FactorUnderDecay"), -0.67),
    "words": (_table("Embedding", 1.6, "Words"), -0.685),
    "line": (_table("Linear model", 0.002, "Line"), -0.9),
}
"""The tasks of the never-worse study, each with a score a little above any constant guess's."""
