"""Accuracy when 2 of 10 sites send bad updates: `python -m benchmarks.robust`."""

from itertools import product
from typing import Any

from torch import Tensor, nn

from benchmarks.convergence.ablations import StridePlus
from benchmarks.convergence.tasks import Clothes
from benchmarks.convergence.trials import SEEDS, Setting, on_every_core, trial
from benchmarks.report import spread, table
from fedstride import Site
from fedstride.common.algorithm import Algorithm, LocalRound
from fedstride.worker.stride import Stride

BAD_SITES = 2
SETTING = Setting(
    "Dirichlet 1", "Clothes", {"skew": "dirichlet 1"}, {"count": 10}, {"steps": 20}, 60, 0.1
)
METHODS = {  # each one's class, momentum and learning rate
    "stride-plus": ("AttackOnStridePlus", 0.85, 0.4),
    "stride": ("AttackOnStride", 0.8, 0.1),
    "fedavg": ("AttackOnStride", 0.0, 0.2),
}
CASES = ("dirichlet 5", "stride"), *(("dirichlet 1", name) for name in METHODS)
ATTACKS = {"No bad site": 1, "Flipped": -1, "100x": 100, "Flipped and 100x": -100}
DEFENCES = {
    "mean": {},
    "median": {"algorithm.aggregate": "median"},
    "trimmed-mean": {"algorithm.aggregate": "trimmed-mean"},
    'norm_bound = "median"': {"algorithm.norm_bound": "median"},
}


class Infiltrated(Clothes):
    is_bad = False
    """Of the site that trained last, which is the one that the algorithm is finishing."""

    def train_data(self, site: Site) -> object:
        self.index = site.index
        return super().train_data(site)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        Infiltrated.is_bad = self.index < BAD_SITES
        return super().loss(model, batch)

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        return {"accuracy": (model(images).argmax(1) == labels).float().mean()}


class Attack(Algorithm):
    """A bad site multiplies its move, and sends the longest sketch that is not refused."""

    def __init__(self, factor: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._factor = factor

    def finish(self, local: LocalRound) -> None:
        super().finish(local)
        if Infiltrated.is_bad and self._factor != 1:
            for parameter, start in zip(local.parameters, local.start, strict=True):
                parameter.lerp_(start, 1 - self._factor)
            for sketch in local.sums.values():
                sketch.sign_()


class AttackOnStride(Attack, Stride):
    pass


class AttackOnStridePlus(Attack, StridePlus):
    def __init__(self, momentum: float, factor: float) -> None:
        super().__init__(factor, momentum=momentum, precondition=True)


def accuracy(skew: str, method: str, defence: str, attack: str, seed: int) -> float:
    name, momentum, rate = METHODS[method]
    keys = {"algorithm.name": f"benchmarks.robust:{name}", "local.lr": rate, **DEFENCES[defence]}
    keys |= {"algorithm.momentum": momentum, "algorithm.options": {"factor": ATTACKS[attack]}}
    job = SETTING.job(keys | {"options.skew": skew}, seed, "test")
    job = job.model_copy(update={"task": "benchmarks.robust:Infiltrated"})
    return 100 * trial(job, "accuracy").final()


def main() -> None:
    found = on_every_core(
        accuracy, ((*case, *rest) for case, *rest in product(CASES, DEFENCES, ATTACKS, SEEDS))
    )

    def cell(*case: str) -> str:
        scores = [found[(*case, seed)] for seed in SEEDS]
        return spread(scores, ".1f") if min(scores) > 0 else "diverges"

    rows = [
        [skew.title(), method, defence, *(cell(skew, method, defence, each) for each in ATTACKS)]
        for (skew, method), defence in product(CASES, DEFENCES)
    ]
    print(table(["Skew", "Algorithm", "Aggregate", *ATTACKS], rows))


if __name__ == "__main__":
    main()
