"""The six design tasks. `split` is "validation" for tuning, and "test" for what is reported."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import fedstride
from examples.fashion.task import FOLDER, dataset, read
from fedstride import partition

TRAINING_IMAGES, SCORED_IMAGES = 55_000, 5_000
CONTEXT, WIDTH, ALPHABET = 32, 32, 128
SHAKESPEARE = "SHAKESPEARE"  # the variable that names Tiny Shakespeare's input.txt


def in_large_batches(*columns: Tensor) -> DataLoader:
    return DataLoader(list(zip(*(each.split(500) for each in columns), strict=True)), None)


@cache
def images(part: str) -> TensorDataset:
    """At half their size, 14 by 14, which makes every run twice as quick."""
    pixels, labels = dataset(*read(FOLDER, part)).tensors
    return TensorDataset(nn.functional.avg_pool2d(pixels.view(-1, 28, 28), 2).flatten(1), labels)


def scored_images(split: str, count: int = SCORED_IMAGES) -> tuple[Tensor, ...]:
    return images("t10k" if split == "test" else "train")[-count:]


@cache
def image_rows(skew: str, sites: int, seed: int) -> list[np.ndarray]:
    return site_rows(images("train").tensors[1][:TRAINING_IMAGES], skew, sites, seed)


def site_rows(labels: Tensor, skew: str, sites: int, seed: int) -> list[np.ndarray]:
    kind, _, amount = skew.partition(" ")
    if kind == "iid":
        return partition.iid(labels, sites, seed=seed)
    if kind == "shards":
        return partition.shards(labels, sites, int(amount), seed=seed)
    rows = partition.dirichlet(labels, sites, float(amount), seed=seed)
    if kind == "unequal":
        random, sizes = np.random.default_rng(seed), np.geomspace(32, 3200, sites).astype(int)
        rows = [random.permutation(each)[:size] for each, size in zip(rows, sizes, strict=True)]
    return rows


class Clothes(fedstride.Task):
    def __init__(self, skew: str, split: str, seed: int) -> None:
        self.skew, self.split, self.seed = skew, split, seed

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
        )

    def train_data(self, site: fedstride.Site) -> Subset:
        return Subset(images("train"), image_rows(self.skew, site.count, self.seed)[site.index])

    def holdout_data(self) -> DataLoader:
        return in_large_batches(*scored_images(self.split))


class ConvolvedClothes(Clothes):
    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Unflatten(1, (1, 14, 14)),
            *(nn.Conv2d(1, 8, 4, stride=2), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
            nn.Flatten(),
            nn.Linear(256, 10),
        )


@cache
def roles() -> list[Tensor]:
    """Each role's speeches as rows of CONTEXT + 1 characters, the longest role first."""
    speeches: dict[str, list[str]] = {}
    for speech in Path(os.environ[SHAKESPEARE]).read_text().split("\n\n"):
        role, _, words = speech.partition(":\n")
        speeches.setdefault(role, []).append(words)
    texts = sorted(("\n".join(each).encode() for each in speeches.values()), key=len, reverse=True)
    return [torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT) for text in texts[:64]]


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters = nn.Embedding(ALPHABET, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.think = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.guess = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, ALPHABET))

    def forward(self, text: Tensor) -> Tensor:
        state = self.letters(text) + self.places
        heads = self.attend(state).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        state = state + self.mix(attended.transpose(1, 2).flatten(2))
        return self.guess(state + self.think(state))


class UnderAdamW(fedstride.Task):
    first_beta = 0.9

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, lr, (self.first_beta, 0.999), fused=True)


class Plays(UnderAdamW):
    """Each site is a role. Its last tenth is for the test, and the tenth before for validation."""

    def __init__(self, split: str, sites: int) -> None:
        self.split, self.sites = split, sites

    def model(self) -> nn.Module:
        return Transformer()

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        [text] = batch
        logits = model(text[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        return TensorDataset(torch.cat(roles()[site.index].tensor_split(10)[:8]))

    def holdout_data(self) -> DataLoader:
        tenth = 9 if self.split == "test" else 8
        rows = [role.tensor_split(10)[tenth] for role in roles()[: self.sites]]
        return in_large_batches(torch.cat(rows))


class WithMomentum:
    """Gives a task's local optimiser ordinary momentum, or sets AdamW's own."""

    def __init__(self, local_momentum: float, **options: object) -> None:
        super().__init__(**options)
        self.momentum = self.first_beta = local_momentum

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        if isinstance(self, UnderAdamW):
            return super().optimizer(parameters, lr)
        # Scaled so that the rate means the same at any momentum, and the two tune apart.
        return torch.optim.SGD(parameters, lr * (1 - self.momentum), self.momentum, fused=True)


class ClothesWithMomentum(WithMomentum, Clothes): ...


class ConvolvedClothesWithMomentum(WithMomentum, ConvolvedClothes): ...


class PlaysWithMomentum(WithMomentum, Plays): ...
