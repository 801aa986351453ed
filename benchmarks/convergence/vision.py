"""The held-out tasks on images: feature shift, a ResNet, and segmentation."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import fedstride
from benchmarks.convergence.tasks import (
    Clothes,
    ConvolvedClothes,
    UnderAdamW,
    WithMomentum,
    in_large_batches,
    scored_images,
)

SCANNERS = [  # contrast, brightness, the share of blur, and the deviation of noise
    (1.0, 0.0, 0.0, 0.05),
    (0.7, 0.3, 0.0, 0.1),
    (1.4, -0.2, 0.3, 0.2),
    (0.9, 0.1, 1.0, 0.05),
    (1.2, -0.3, 0.0, 0.5),
    (0.8, 0.4, 0.6, 0.2),
]
SITE_SCENES = 3000


def _own_images(task: Clothes, site: fedstride.Site) -> tuple[Tensor, ...]:
    subset = Clothes.train_data(task, site)
    return subset.dataset[subset.indices]


def scanned(pixels: Tensor, scanners: Tensor, seed: int) -> Tensor:
    """Each image as its own scanner shows it."""
    contrast, brightness, blur, noise = torch.tensor(SCANNERS)[scanners].T.unsqueeze(2)
    blurred = functional.avg_pool2d(pixels.view(-1, 14, 14), 3, 1, 1, count_include_pad=False)
    grain = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed))
    return contrast * pixels.lerp(blurred.flatten(1), blur) + brightness + noise * grain


class Scanners(ConvolvedClothes):
    """Each site has its own scanner, and the holdout has all of them in equal parts."""

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        pixels, labels = _own_images(self, site)
        return TensorDataset(scanned(pixels, torch.tensor([site.index]), site.index), labels)

    def holdout_data(self) -> DataLoader:
        pixels, labels = scored_images(self.split, 3000)
        scanners = torch.arange(len(labels)) % len(SCANNERS)
        return in_large_batches(scanned(pixels, scanners, len(SCANNERS)), labels)


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs)
        )
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, state: Tensor) -> Tensor:
        return (self.branch(state) + self.shortcut(state)).relu()


class ResNet(Clothes):
    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Unflatten(1, (1, 14, 14)),
            *(_convolution(1, 8, stride=2), nn.ReLU()),
            *(Residual(8, 8, 1), Residual(8, 16, 2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
        )

    def holdout_data(self) -> DataLoader:
        return in_large_batches(*scored_images(self.split, 1500))


@cache
def _windows() -> Tensor:
    """Each placing of a 14 by 14 image on a 16 by 16 canvas, as indices into its padded pixels."""
    places = functional.pad(torch.arange(1, 197).view(14, 14), [9] * 4)
    return places.unfold(0, 16, 1).unfold(1, 16, 1).flatten(2)


def scenes(pixels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Each item near the middle of a canvas, among pieces of three others and noise; its mask."""
    random, count = torch.Generator().manual_seed(seed), len(pixels)
    padded = functional.pad(pixels - pixels.min(), (1, 0))

    def placed(items: Tensor, reach: int) -> Tensor:
        rows, columns = torch.randint(8 - reach, 9 + reach, (2, count), generator=random)
        return items.gather(1, _windows()[rows, columns])

    item = placed(padded, 2)
    others = [placed(padded[torch.randperm(count, generator=random)], 8) for _ in range(3)]
    mask = item > 0.3
    canvas = torch.where(mask, item, 0.6 * torch.stack(others).amax(0))
    canvas += 0.2 * torch.randn(canvas.shape, generator=random) - 1
    return canvas.view(-1, 1, 16, 16), mask.view(-1, 1, 16, 16).float()


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(_convolution(1, 8), nn.ReLU())
        self.coarse = nn.Sequential(
            *(_convolution(8, 16, stride=2), nn.ReLU(), _convolution(16, 16), nn.ReLU()),
            nn.ConvTranspose2d(16, 8, 2, stride=2),
        )
        self.decode = nn.Sequential(_convolution(16, 8), nn.ReLU(), nn.Conv2d(8, 1, 1))

    def forward(self, canvas: Tensor) -> Tensor:
        fine = self.encode(canvas)
        return self.decode(torch.cat([fine, self.coarse(fine)], 1))


class Outlines(UnderAdamW, Clothes):
    def model(self) -> nn.Module:
        return UNet()

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        canvas, mask = batch
        return functional.binary_cross_entropy_with_logits(model(canvas), mask)

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        canvas, mask = batch
        logits = model(canvas)
        found = (logits > 0).float()
        dice = 2 * (found * mask).sum((1, 2, 3)) / (found + mask).sum((1, 2, 3)).clamp(min=1)
        loss = functional.binary_cross_entropy_with_logits(logits, mask)
        return {"loss": loss, "dice": dice.mean()}

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        pixels, _ = _own_images(self, site)
        return TensorDataset(*scenes(pixels[:SITE_SCENES], 1 + site.index))

    def holdout_data(self) -> DataLoader:
        pixels, _ = scored_images(self.split, 300)
        return in_large_batches(*scenes(pixels, 0))


class ScannersWithMomentum(WithMomentum, Scanners): ...


class ResNetWithMomentum(WithMomentum, ResNet): ...


class OutlinesWithMomentum(WithMomentum, Outlines): ...
