"""Further tasks for the check that the default is never worse: other optimisers, and tables."""

from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fedstride
from benchmarks.convergence.tasks import Clothes, in_large_batches

OPTIMIZERS = {
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": partial(torch.optim.AdamW, weight_decay=0.1),
}
NUMBERS, CATEGORIES, SITE_ROWS = 12, 6, 1000


class ClothesUnder(Clothes):
    def __init__(self, optimizer: str, skew: str, split: str, seed: int) -> None:
        super().__init__(skew, split, seed)
        self.kind = optimizer

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return OPTIMIZERS[self.kind](parameters, lr, fused=True)


def _generator(site: int, part: str) -> torch.Generator:
    seed = 1000 * (1 + ("train", "validation", "test").index(part)) + site
    return torch.Generator().manual_seed(seed)


@cache
def population(site: int, part: str) -> tuple[Tensor, Tensor]:
    """A site's synthetic rows, and a noisy outcome whose variance is about 0.6.

    The numbers are correlated, and a category follows them as one-hot columns. Sites differ in
    the numbers' means and in their mix of categories, but not in how the outcome follows from them.
    """
    law, place = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + site)
    draw = _generator(site, part)
    causes = torch.randn(SITE_ROWS, NUMBERS, generator=draw)
    causes += 0.5 * torch.randn(NUMBERS, generator=place)
    numbers = causes @ torch.randn(NUMBERS, NUMBERS, generator=law) / NUMBERS**0.5
    shares = torch.randn(CATEGORIES, generator=place).exp()
    category = torch.multinomial(shares, SITE_ROWS, replacement=True, generator=draw)
    rows = torch.cat([numbers, nn.functional.one_hot(category, CATEGORIES)], 1)
    linear = rows @ torch.randn(NUMBERS + CATEGORIES, generator=law) / NUMBERS**0.5
    curved = numbers[:, 0] * numbers[:, 1] + (2 * numbers[:, 2]).sin()
    return rows, 0.6 * linear + 0.5 * curved + 0.3 * torch.randn(SITE_ROWS, generator=draw)


class Regression(fedstride.Task):
    outputs = 1

    def __init__(self, split: str, sites: int) -> None:
        self.split, self.sites = split, sites

    def examples(self, site: int, part: str) -> tuple[Tensor, Tensor]:
        return population(site, part)

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(NUMBERS + CATEGORIES, 32), nn.ReLU(), nn.Linear(32, self.outputs)
        )

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        rows, outcome = batch
        return nn.functional.mse_loss(model(rows).squeeze(1), outcome)

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        return TensorDataset(*self.examples(site.index, "train"))

    def holdout_data(self) -> DataLoader:
        parts = (self.examples(site, self.split) for site in range(self.sites))
        return in_large_batches(*map(torch.cat, zip(*parts, strict=True)))


class Table(Regression):
    """Whether the outcome is above 0, from numbers whose scales run from 0.1 to 10, off centre."""

    outputs, loss = 2, fedstride.Task.loss

    def examples(self, site: int, part: str) -> tuple[Tensor, Tensor]:
        rows, outcome = population(site, part)
        numbers = (rows[:, :NUMBERS] + 1) * torch.logspace(-1, 1, NUMBERS).roll(NUMBERS // 2)
        return torch.cat([numbers, rows[:, NUMBERS:]], 1), (outcome > 0).long()


class Factor(Table):
    """A hundred columns that share one factor, which alone decides the label. Sites are alike."""

    def examples(self, site: int, part: str) -> tuple[Tensor, Tensor]:
        draw = _generator(site, part)
        factor = torch.randn(SITE_ROWS, 1, generator=draw)
        rows = 0.8 * factor + 0.6 * torch.randn(SITE_ROWS, 100, generator=draw)
        return rows, (factor[:, 0] + 0.3 * torch.randn(SITE_ROWS, generator=draw) > 0).long()

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(100, 32), nn.ReLU(), nn.Linear(32, 2))


class FactorUnderAdam(Factor):
    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr, fused=True)


class FactorUnderDecay(Factor):
    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, lr, weight_decay=0.1, fused=True)


class Words(Table):
    """Bags of ten words. The model is one embedding, so nothing is preconditioned."""

    def examples(self, site: int, part: str) -> tuple[Tensor, Tensor]:
        meanings = torch.randn(2000, generator=torch.Generator().manual_seed(0))
        bags = torch.randint(2000, (SITE_ROWS, 10), generator=_generator(site, part))
        return bags, (meanings[bags].sum(1) > 0).long()

    def model(self) -> nn.Module:
        return nn.EmbeddingBag.from_pretrained(torch.zeros(2000, 2), freeze=False, mode="sum")


class Line(Regression):
    """A linear model of three columns, whose scales run from 0.3 to 10, off centre."""

    def examples(self, site: int, part: str) -> tuple[Tensor, Tensor]:
        causes = torch.randn(SITE_ROWS, 4, generator=_generator(site, part))
        causes[:, 0] += (site - 2.5) / 5
        return (causes[:, :3] + 1) * torch.tensor([10, 1, 0.3]), causes.sum(1) / 2

    def model(self) -> nn.Module:
        return nn.Linear(3, 1)
